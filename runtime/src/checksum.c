#include "checksum.h"

#include <string.h>

static const uint64_t PRIME_1 = 0x9E3779B185EBCA87u;
static const uint64_t PRIME_2 = 0xC2B2AE3D27D4EB4Fu;
static const uint64_t PRIME_3 = 0x165667B19E3779F9u;
static const uint64_t PRIME_4 = 0x85EBCA77C2B2AE63u;
static const uint64_t PRIME_5 = 0x27D4EB2F165667C5u;

static uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }

static uint64_t load(const unsigned char *bytes, size_t size) {
  uint64_t value = 0;
  memcpy(&value, bytes, size);
  return value;
}

static uint64_t absorb(uint64_t lane, uint64_t word) {
  return rotate(lane + word * PRIME_2, 31) * PRIME_1;
}

static uint64_t merge(uint64_t hash, uint64_t lane) {
  return (hash ^ absorb(0, lane)) * PRIME_1 + PRIME_4;
}

uint64_t oar_checksum(const void *data, size_t size) {
  const unsigned char *next = data;
  size_t left = size;
  uint64_t hash = PRIME_5;
  if (left >= 32) {
    uint64_t a = PRIME_1 + PRIME_2, b = PRIME_2, c = 0, d = -PRIME_1;
    for (; left >= 32; next += 32, left -= 32) {
      a = absorb(a, load(next, 8));
      b = absorb(b, load(next + 8, 8));
      c = absorb(c, load(next + 16, 8));
      d = absorb(d, load(next + 24, 8));
    }
    hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
    hash = merge(merge(merge(merge(hash, a), b), c), d);
  }
  hash += size;
  for (; left >= 8; next += 8, left -= 8)
    hash = rotate(hash ^ absorb(0, load(next, 8)), 27) * PRIME_1 + PRIME_4;
  for (; left >= 4; next += 4, left -= 4)
    hash = rotate(hash ^ load(next, 4) * PRIME_1, 23) * PRIME_2 + PRIME_3;
  for (; left >= 1; next += 1, left -= 1)
    hash = rotate(hash ^ load(next, 1) * PRIME_5, 11) * PRIME_1;
  hash = (hash ^ hash >> 33) * PRIME_2;
  hash = (hash ^ hash >> 29) * PRIME_3;
  return hash ^ hash >> 32;
}
