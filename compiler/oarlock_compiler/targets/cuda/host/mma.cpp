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

void mma(Running &state, Factor factor, float *sums, const u32 *a, u32 b0, u32 b1) {
  Block &block = block_of(state);
  require_narrow_warps(block, "mma.sync");
  struct Operands {
    float *sums;
    const u32 *a;
    u32 b[2];
  } mine = {sums, a, {b0, b1}};
  static const char *const names[] = {"mma.sync.bf16", "mma.sync.f16", "mma.sync.tf32"};
  as_warp(block, names[(int)factor], &mine, [&](Warp &warp) {
    PackedTerms packed_a[2], packed_b;
    TileSums tile;
    for (u32 lane = 0; lane < 32; ++lane) {
      const Operands &operands = *(Operands *)warp.lanes[lane].operands;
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
    unpack(b_terms, packed_b, factor);
    add_products(tile, a_terms, b_terms, term_count(factor));
    for (u32 lane = 0; lane < 32; ++lane)
      give_sums(tile, lane, ((Operands *)warp.lanes[lane].operands)->sums);
  });
}

} // namespace emulator
