/* Changes one part of an artifact and then mends its offsets and checksums, so that the loader
 * reads the change. It follows docs/artifact-format.md, and shares no parsing with the loader. */

#include <stdlib.h>
#include <string.h>

#include "checksum.h"
#include "fuzzing.h"

enum { WORD = 8, ALIGNMENT = 64, MOST_REGIONS = 256, MOST_GROWTH = 1024 };
/* Offsets in the directory. */
enum { BODY_SIZE = 16, BODY_CHECKSUM = 24, BODY = 32, FILE_SIZE = 32, ENTRIES = 48 };

typedef struct layout {
  uint8_t *directory;
  size_t start;
  size_t body_end;
  /* Where each region's offset, size and checksum are in the directory. */
  uint8_t *extents[MOST_REGIONS];
  size_t count;
} layout;

static uint64_t get(const uint8_t *place) {
  uint64_t word;
  memcpy(&word, place, WORD);
  return word;
}

static void set(uint8_t *place, uint64_t word) { memcpy(place, &word, WORD); }

static size_t aligned(size_t size) { return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

/* A region is any three words that give some bytes' offset, size and checksum. */
static bool find_layout(uint8_t *data, size_t size, layout *found) {
  if (size < WORD + ENTRIES || get(data) > size - WORD - ENTRIES)
    return false;
  *found = (layout){.directory = data + WORD + get(data), .start = WORD + get(data)};
  size_t left = size - found->start, body_size = get(found->directory + BODY_SIZE);
  if (body_size == 0 || body_size > left - BODY)
    return false;
  size_t end = found->body_end = BODY + body_size;
  for (size_t at = ENTRIES; at + 3 * WORD <= found->body_end && found->count < MOST_REGIONS;
       at += WORD) {
    uint8_t *extent = found->directory + at;
    size_t offset = get(extent), length = get(extent + WORD);
    if (offset >= end && offset % ALIGNMENT == 0 && offset <= left && length <= left - offset &&
        oar_checksum(found->directory + offset, length) == get(extent + 2 * WORD)) {
      found->extents[found->count++] = extent;
      end = offset + length;
    }
  }
  return true;
}

/* The formats are in words, which the fuzzer's own changes seldom keep whole. */
static size_t mutate_words(uint8_t *data, size_t size, size_t capacity, unsigned *seed) {
  static const uint64_t EDGES[] = {0,         1,          2,          16,         17,
                                   1 << 16,   INT32_MAX,  1ull << 32, 1ull << 56, 1ull << 62,
                                   INT64_MAX, 1ull << 63, UINT64_MAX};
  size_t words = size / WORD, choice = (size_t)rand_r(seed) % 8;
  if (words == 0 || choice == 0)
    return LLVMFuzzerMutate(data, size, capacity);
  size_t at = (size_t)rand_r(seed) % words * WORD, other = (size_t)rand_r(seed) % words * WORD;
  size_t run = ((size_t)rand_r(seed) % 24 + 1) * WORD;
  run = run < size - at ? run : size - at;
  if (choice == 1 && run <= capacity - size) {
    memmove(data + at + run, data + at, size - at);
    return size + run;
  }
  if (choice == 2) {
    memmove(data + at, data + at + run, size - at - run);
    return size - run;
  }
  if (choice == 3)
    set(data + at, EDGES[(size_t)rand_r(seed) % (sizeof EDGES / sizeof *EDGES)]);
  else if (choice == 4)
    set(data + at, get(data + at) + (uint64_t)rand_r(seed) % 9 - 4);
  else if (choice == 5)
    memmove(data + at, data + other, run < size - other ? run : size - other);
  else
    LLVMFuzzerMutate(data + at, run, run);
  return size;
}

/* Returns the new size of the file, whose later regions move to make room. */
static size_t mutate_region(const layout *file, size_t number, size_t size, size_t capacity,
                            unsigned *seed) {
  uint8_t *extent = file->extents[number];
  size_t offset = get(extent), length = get(extent + WORD);
  bool is_last = number + 1 == file->count;
  size_t old_next = is_last ? offset + length : get(file->extents[number + 1]);
  size_t rest = size - file->start - old_next;

  uint8_t *copy = memcpy(malloc(length + MOST_GROWTH), file->directory + offset, length);
  length = mutate_words(copy, length, length + MOST_GROWTH, seed);
  size_t next = offset + (is_last ? length : aligned(length));
  if (file->start + next + rest <= capacity) {
    memmove(file->directory + next, file->directory + old_next, rest);
    memset(file->directory + offset, 0, next - offset);
    memcpy(file->directory + offset, copy, length);
    set(extent + WORD, length);
    set(extent + 2 * WORD, oar_checksum(copy, length));
    for (size_t i = number + 1; i < file->count; ++i)
      set(file->extents[i], get(file->extents[i]) + next - old_next);
    set(file->directory + FILE_SIZE, size = file->start + next + rest);
  }
  free(copy);
  return size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
  layout file;
  size_t choice = (size_t)rand_r(&seed) % 32;
  if (choice == 0 || !find_layout(data, size, &file))
    return LLVMFuzzerMutate(data, size, capacity);
  if (choice <= 4 || file.count == 0) {
    /* The directory has no room to grow. */
    size_t body_size = file.body_end - BODY;
    size_t shorter = mutate_words(file.directory + BODY, body_size, body_size, &seed);
    memset(file.directory + BODY + shorter, 0, body_size - shorter);
    set(file.directory + BODY_SIZE, shorter);
  } else {
    /* The plan comes first, then the code and the sections. No one parses the weights. */
    size_t early = file.count < 6 ? file.count : 6;
    size_t number = choice < 16 ? 0 : (size_t)rand_r(&seed) % (choice < 31 ? early : file.count);
    size = mutate_region(&file, number, size, capacity, &seed);
  }
  set(file.directory + BODY_CHECKSUM,
      oar_checksum(file.directory + BODY, get(file.directory + BODY_SIZE)));
  return size;
}
