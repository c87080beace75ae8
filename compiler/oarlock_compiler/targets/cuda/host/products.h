// The arithmetic of mma.sync and wgmma. The products are exact, and are added one by one in f32;
// a tensor core rounds its sums in another way. Integer sums are kept as the bits of floats.
#pragma once

#include "block.h"

namespace emulator {

typedef u32 Words __attribute__((vector_size(32)));
typedef i32 Integers __attribute__((vector_size(32)));

// Eight rows of A or columns of B, with 32 bytes of terms each: [word][row].
typedef Words PackedTerms[8];
// The same as numbers: [term][row].
typedef Floats Terms[64];

// A compiler may rewrite the whole vector for `packed[word][row] = bits`.
inline void set_word(PackedTerms &packed, u32 word, u32 row, u32 bits) {
  ((u32 *)&packed[word])[row] = bits;
}

inline u32 term_count(Factor factor) {
  return factor == Factor::tf32 ? 8 : factor < Factor::tf32 ? 16 : factor == Factor::e2m1 ? 64 : 32;
}

inline Floats widen_f16(Words bits) {
  const Words exponent = bits & 0x7c00, rebased = ((bits & 0x7fff) << 13) + (112 << 23);
  const Words subnormal = (Words)((Floats)(rebased + (1 << 23)) - 0x1p-14f);
  const Words magnitude = exponent == 0        ? subnormal
                          : exponent == 0x7c00 ? rebased | 0x7f800000
                                               : rebased;
  return (Floats)(magnitude | (bits & 0x8000) << 16);
}

// Of the low byte or nibble.
inline Floats widen_code(Words bits, Factor factor) {
  if (factor == Factor::s8)
    return __builtin_convertvector((Integers)(bits << 24) >> 24, Floats);
  if (factor == Factor::e5m2)
    return widen_f16(bits << 8);
  if (factor == Factor::e2m1)
    return widen_f16((bits & 8) << 12 | (bits & 7) << 9) * 0x1p14f;
  const Words size = bits & 0x7f;
  return widen_f16((bits & 0x80) << 8 | (size == 0x7f ? size << 8 : size << 7)) * 0x1p8f;
}

inline void unpack(Terms &terms, const PackedTerms &packed, Factor factor) {
  for (u32 word = 0; word < 8; ++word) {
    const Words bits = packed[word];
    if (factor == Factor::tf32) {
      terms[word] = (Floats)(bits & 0xffffe000);
    } else if (factor == Factor::bf16) {
      terms[2 * word] = (Floats)(bits << 16);
      terms[2 * word + 1] = (Floats)(bits & 0xffff0000);
    } else if (factor == Factor::f16) {
      terms[2 * word] = widen_f16(bits);
      terms[2 * word + 1] = widen_f16(bits >> 16);
    } else {
      const u32 count = term_count(factor) / 8;
      for (u32 code = 0; code < count; ++code)
        terms[count * word + code] = widen_code(bits >> 32 / count * code, factor);
    }
  }
}

inline void add_products(TileSums &sums, const Terms (&a)[2], const Terms &b, Factor factor) {
  // One instruction's products of integers add up to less than 2**24, so floats hold them.
  const bool are_integers = factor == Factor::s8;
  const u32 terms = term_count(factor);
  for (u32 half = 0; half < 2; ++half) {
    Floats columns[8];
#pragma GCC unroll 8
    for (u32 column = 0; column < 8; ++column)
      columns[column] = are_integers ? Floats{} : sums[half][column];
    for (u32 term = 0; term < terms; ++term)
#pragma GCC unroll 8
      for (u32 column = 0; column < 8; ++column)
        columns[column] += a[half][term] * ((const float *)&b[term])[column];
#pragma GCC unroll 8
    for (u32 column = 0; column < 8; ++column)
      sums[half][column] =
          are_integers ? (Floats)((Words)sums[half][column] +
                                  (Words) __builtin_convertvector(columns[column], Integers))
                       : columns[column];
  }
}

// Hopper's FP8 wgmma keeps about 14 bits of a sum, and drops the rest without rounding.
inline void truncate_sums(TileSums &sums) {
  for (auto &half : sums)
    for (Floats &column : half)
      column = (Floats)((Words)column & ~0u << 10);
}

// Where one of a lane's four sums is in a 16x8 tile.
inline float &sum_of_lane(TileSums &sums, u32 lane, u32 index) {
  return ((float *)&sums[index / 2][lane % 4 * 2 + index % 2])[lane / 4];
}

inline void take_sums(TileSums &sums, u32 lane, const float *registers) {
#pragma GCC unroll 4
  for (u32 index = 0; index < 4; ++index)
    sum_of_lane(sums, lane, index) = registers[index];
}

inline void give_sums(TileSums &sums, u32 lane, float *registers) {
#pragma GCC unroll 4
  for (u32 index = 0; index < 4; ++index)
    registers[index] = sum_of_lane(sums, lane, index);
}

} // namespace emulator
