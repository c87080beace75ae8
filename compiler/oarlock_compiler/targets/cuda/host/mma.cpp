// ldmatrix and mma.sync.

#include "products.h"

namespace emulator {

void load_matrices(Running &state, u32 *words, const void *row, bool transposed) {
  Block &block = block_of(state);
  require_narrow_warps(block, "ldmatrix");
  const u32 offset = shared_offset(block, row, CHUNK, CHUNK, "an ldmatrix row");
  if (block.chunks[offset / CHUNK].is_in_flight)
    violation("ldmatrix reads shared byte %u, to which a copy is still in flight", offset);
  struct Operands {
    u32 *words;
    const void *row;
  } mine = {words, row};
  as_warp(block, transposed ? "ldmatrix.trans" : "ldmatrix", &mine, [&](Warp &warp) {
    u16 matrices[4][8][8];
    for (u32 lane = 0; lane < 32; ++lane)
      memcpy(matrices[lane / 8][lane % 8], ((Operands *)warp.lanes[lane].operands)->row, CHUNK);
    for (u32 lane = 0; lane < 32; ++lane) {
      u32 *results = ((Operands *)warp.lanes[lane].operands)->words;
      const u32 line = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 4
      for (u32 index = 0; index < 4; ++index) {
        const auto &matrix = matrices[index];
        results[index] = transposed ? matrix[pair][line] | (u32)matrix[pair + 1][line] << 16
                                    : matrix[line][pair] | (u32)matrix[line][pair + 1] << 16;
      }
    }
  });
}

namespace {

struct MmaOperands {
  float *sums;
  const u32 *a;
  u32 b[2], a_scales, b_scales;
};

const MmaOperands &mma_operands(Warp &warp, u32 lane) {
  return *(MmaOperands *)warp.lanes[lane].operands;
}

void scale_terms(Terms &terms, Words scales, Factor factor) {
  const Words power = scales & 0xff;
  const Words e8m0 = power == 0 ? power + 0x400000 : power == 0xff ? ~power : power << 23;
  for (u32 term = 0; term < term_count(factor); ++term)
    terms[term] *= factor == Factor::e4m3
                       ? (Floats)e8m0
                       : widen_code(scales >> term / 16 * 8 & 0x7f, Factor::e4m3);
}

void multiply(Warp &warp, Factor factor, Factor right, bool has_scales) {
  PackedTerms packed_a[2], packed_b;
  TileSums tile;
  for (u32 lane = 0; lane < 32; ++lane) {
    const MmaOperands &operands = mma_operands(warp, lane);
    const u32 row = lane / 4, word = lane % 4;
#pragma GCC unroll 4
    for (u32 index = 0; index < 4; ++index)
      set_word(packed_a[index % 2], word + index / 2 * 4, row, operands.a[index]);
    set_word(packed_b, word, row, operands.b[0]);
    set_word(packed_b, word + 4, row, operands.b[1]);
    take_sums(tile, lane, operands.sums);
  }
  Terms a_terms[2], b_terms;
  unpack(a_terms[0], packed_a[0], factor);
  unpack(a_terms[1], packed_a[1], factor);
  unpack(b_terms, packed_b, right);
  if (has_scales) {
    Words upper, lower, columns;
    for (u32 line = 0; line < 8; ++line) {
      upper[line] = mma_operands(warp, 4 * line).a_scales;
      lower[line] = mma_operands(warp, 4 * line + 1).a_scales;
      columns[line] = mma_operands(warp, 4 * line).b_scales;
    }
    scale_terms(a_terms[0], upper, factor);
    scale_terms(a_terms[1], lower, factor);
    scale_terms(b_terms, columns, factor);
  }
  add_products(tile, a_terms, b_terms, factor);
  for (u32 lane = 0; lane < 32; ++lane)
    give_sums(tile, lane, mma_operands(warp, lane).sums);
}

} // namespace

void mma(Running &state, Factor factor, Factor right, float *sums, const u32 *a, u32 b0, u32 b1) {
  Block &block = block_of(state);
  require_narrow_warps(block, "mma.sync");
  MmaOperands mine = {sums, a, {b0, b1}};
  static const char *const names[] = {"mma.sync.bf16", "mma.sync.f16",  "mma.sync.tf32",
                                      "mma.sync.e4m3", "mma.sync.e5m2", "mma.sync.s8"};
  as_warp(block, names[(int)factor], &mine,
          [&](Warp &warp) { multiply(warp, factor, right, false); });
}

void mma_with_scales(Running &state, Factor factor, float *sums, const u32 *a, u32 b0, u32 b1,
                     u32 a_scales, u32 b_scales) {
  Block &block = block_of(state);
  require_narrow_warps(block, "mma.sync");
  MmaOperands mine = {sums, a, {b0, b1}, a_scales, b_scales};
  const char *name = factor == Factor::e4m3 ? "mma.sync.mxf8f6f4" : "mma.sync.mxf4nvf4";
  as_warp(block, name, &mine, [&](Warp &warp) { multiply(warp, factor, factor, true); });
}

} // namespace emulator
