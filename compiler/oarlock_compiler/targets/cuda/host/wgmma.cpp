// wgmma. Each warp computes its own 16 rows, and does so only at the wait that covers them.

#include "products.h"

namespace emulator {
namespace {

// A matrix descriptor, as the PTX ISA defines it.
struct SharedMatrix {
  u32 start, leading, stride, span;
  Major major;

  SharedMatrix(u64 descriptor, Major major) : major(major) {
    static constexpr u32 spans[] = {CHUNK, 128, 64, 32};
    start = (descriptor & 0x3fff) << 4;
    leading = (descriptor >> 16 & 0x3fff) << 4;
    stride = (descriptor >> 32 & 0x3fff) << 4;
    span = spans[descriptor >> 62];
  }

  // The address of a core matrix, which is eight chunks, a span apart. It covers the rows or
  // columns [8*group, 8*group + 8), and the first or second half of their terms.
  u32 core_matrix(u32 group, u32 half) const {
    if (span == CHUNK)
      return start + group * stride + half * leading;
    if (major == Major::k)
      return start + group * stride + half * CHUNK;
    return start + group * CHUNK % span + group * CHUNK / span * leading + half * stride;
  }

  // Calls visit(address, half, line) for the chunks of a group.
  template <class Visit> void for_chunks(u32 group, Visit visit) const {
    for (u32 half = 0; half < 2; ++half) {
      const u32 core = core_matrix(group, half);
      for (u32 line = 0; line < 8; ++line)
        visit(swizzled(core + line * span, span), half, line);
    }
  }
};

constexpr u64 DESCRIPTOR_FIELDS = 0xc0003fff3fff3fff;

// The first of the two groups of rows of A that the running warp multiplies.
u32 first_row_group(const Block &block) { return block.thread_index % WARPGROUP_THREADS / 32 * 2; }

void begin_reading(Block &block, const SharedMatrix &matrix, u32 group) {
  matrix.for_chunks(group, [&](u32 address, u32, u32) {
    const u32 offset = address - FIRST_SHARED_ADDRESS;
    if (offset / CHUNK >= block.shared_bytes / CHUNK)
      violation("a wgmma operand is outside shared memory: at byte %d of %u", offset,
                block.shared_bytes);
    ChunkState &chunk = block.chunks[offset / CHUNK];
    if (chunk.is_in_flight)
      violation("wgmma reads shared byte %u, to which a copy is still in flight", offset);
    if (chunk.write.time)
      check_fenced(block, chunk.write, address, "wgmma");
    ++chunk.wgmma_readers;
  });
}

void finish_reading(Block &block, const SharedMatrix &matrix, u32 group, Factor factor,
                    Terms &terms) {
  PackedTerms packed;
  matrix.for_chunks(group, [&](u32 address, u32 half, u32 line) {
    --block.chunks[(address - FIRST_SHARED_ADDRESS) / CHUNK].wgmma_readers;
    const u8 *chunk = at_shared_address(block, address);
    if (matrix.major == Major::k) {
#pragma GCC unroll 4
      for (u32 word = 0; word < 4; ++word)
        set_word(packed, half * 4 + word, line, ((const u32 *)chunk)[word]);
    } else {
      typedef u16 Halves __attribute__((vector_size(16)));
      const Words term = __builtin_convertvector(*(const Halves *)chunk, Words);
      Words &pair = packed[half * 4 + line / 2];
      pair = line % 2 ? pair | term << 16 : term;
    }
  });
  unpack(terms, packed, factor);
}

struct WgmmaOperands {
  const WgmmaForm *form;
  float *sums;
  u64 a, b;
  bool accumulates;
  // Null if `a` describes shared memory.
  const u32 *a_registers;
};

const WgmmaOperands &wgmma_operands(Warp &warp, u32 lane) {
  return *(const WgmmaOperands *)warp.lanes[lane].operands;
}

// Returns the index of the warp's sums, taking them from its threads unless it has already.
u32 borrow_sums(Warp &warp, u32 columns) {
  u32 unused = warp.sums.size;
  for (u32 index = 0; index < warp.sums.size; ++index) {
    const BorrowedSums &sums = warp.sums[index];
    if (!sums.pending)
      unused = index;
    else if (sums.lanes[0] == wgmma_operands(warp, 0).sums && sums.columns == columns)
      return index;
  }
  if (!warp.has_wgmma_fence)
    violation("a wgmma fence is missing before the first wgmma on these sums");
  BorrowedSums &sums = unused < warp.sums.size ? warp.sums[unused] : warp.sums.add();
  sums.columns = columns;
  sums.pending = 0;
  for (u32 lane = 0; lane < 32; ++lane) {
    float *registers = sums.lanes[lane] = wgmma_operands(warp, lane).sums;
    for (u32 tile = 0; tile < columns / 8; ++tile)
      take_sums(sums.tiles[tile], lane, registers + 4 * tile);
    memset(registers, POISON, columns / 2 * sizeof(float));
  }
  return unused;
}

void return_sums(Block &block, Warp &warp, BorrowedSums &sums) {
  for (u32 lane = 0; lane < 32; ++lane)
    for (u32 tile = 0; tile < sums.columns / 8; ++tile) {
      float *registers = sums.lanes[lane] + 4 * tile;
      if (~(((const u64 *)registers)[0] & ((const u64 *)registers)[1])) {
        blame(block, warp.lanes[lane]);
        violation("it wrote to the sums of a pending wgmma");
      }
      give_sums(sums.tiles[tile], lane, registers);
    }
  warp.has_wgmma_fence = false;
}

void issue(Block &block, Warp &warp) {
  const WgmmaOperands &first = wgmma_operands(warp, 0);
  for (u32 lane = 1; lane < 32; ++lane) {
    const WgmmaOperands &other = wgmma_operands(warp, lane);
    if (other.form != first.form || other.a != first.a || other.b != first.b ||
        other.accumulates != first.accumulates) {
      blame(block, warp.lanes[lane]);
      violation("its wgmma differs from that of the first lane of its warp");
    }
  }
  note_warpgroup_instruction(block, "wgmma", first.a * 3 + first.b * 0x10001 + first.accumulates);
  const WgmmaForm &form = *first.form;
  if (form.factor >= Factor::tf32 && (form.a != Major::k || form.b != Major::k))
    violation("wgmma cannot transpose %s factors", form.factor == Factor::tf32 ? "TF32" : "8-bit");
  if ((first.a | first.b) & ~DESCRIPTOR_FIELDS)
    violation("a wgmma descriptor sets reserved bits, or a base offset, which the emulator lacks");

  const u32 sums = borrow_sums(warp, form.columns);
  ++warp.sums[sums].pending;
  const SharedMatrix a(first.a, form.a), b(first.b, form.b);
  for (u32 half = 0; half < 2 && !first.a_registers; ++half)
    begin_reading(block, a, first_row_group(block) + half);
  for (u32 group = 0; group < form.columns / 8; ++group)
    begin_reading(block, b, group);
  PendingWgmma &pending = warp.wgmmas.add();
  pending = {form, first.a, first.b, first.accumulates, sums, warp.wgmma_groups};
  for (u32 lane = 0; lane < 32 && first.a_registers; ++lane) {
    pending.a_registers[lane] = wgmma_operands(warp, lane).a_registers;
    memcpy(pending.a_words[lane], pending.a_registers[lane], sizeof pending.a_words[lane]);
  }
}

void read_registers(Block &block, Warp &warp, const PendingWgmma &wgmma, Terms (&terms)[2]) {
  PackedTerms packed[2];
  for (u32 lane = 0; lane < 32; ++lane) {
    if (memcmp(wgmma.a_words[lane], wgmma.a_registers[lane], sizeof wgmma.a_words[lane])) {
      blame(block, warp.lanes[lane]);
      violation("it wrote to the factors of a pending wgmma");
    }
    for (u32 index = 0; index < 4; ++index)
      set_word(packed[index % 2], lane % 4 + index / 2 * 4, lane / 4, wgmma.a_words[lane][index]);
  }
  for (u32 half = 0; half < 2; ++half)
    unpack(terms[half], packed[half], wgmma.form.factor);
}

void complete(Block &block, Warp &warp, const PendingWgmma &wgmma) {
  const WgmmaForm &form = wgmma.form;
  const SharedMatrix a(wgmma.a, form.a), b(wgmma.b, form.b);
  BorrowedSums &sums = warp.sums[wgmma.sums];
  if (!wgmma.accumulates)
    memset(sums.tiles, 0, form.columns / 8 * sizeof(TileSums));
  Terms a_terms[2], b_terms;
  if (wgmma.a_registers[0])
    read_registers(block, warp, wgmma, a_terms);
  for (u32 half = 0; half < 2 && !wgmma.a_registers[0]; ++half)
    finish_reading(block, a, first_row_group(block) + half, form.factor, a_terms[half]);
  for (u32 group = 0; group < form.columns / 8; ++group) {
    finish_reading(block, b, group, form.right_factor, b_terms);
    add_products(sums.tiles[group], a_terms, b_terms, form.factor);
    if (form.factor == Factor::e4m3 || form.factor == Factor::e5m2)
      truncate_sums(sums.tiles[group]);
  }
  if (!--sums.pending)
    return_sums(block, warp, sums);
}

template <class Work> void as_warpgroup(Block &block, const char *name, u64 operand, Work work) {
  as_warp(block, name, nullptr, [&](Warp &warp) {
    note_warpgroup_instruction(block, name, operand);
    work(warp);
  });
}

} // namespace

void wgmma_fence(Running &state) {
  as_warpgroup(block_of(state), "wgmma.fence", 0, [](Warp &warp) { warp.has_wgmma_fence = true; });
}

void wgmma(Running &state, const WgmmaForm &form, float *sums, u64 a, u64 b, bool accumulates) {
  Block &block = block_of(state);
  require_narrow_warps(block, "wgmma");
  WgmmaOperands mine = {&form, sums, a, b, accumulates};
  as_warp(block, "wgmma", &mine, [&](Warp &warp) { issue(block, warp); });
}

void wgmma_from_registers(Running &state, const WgmmaForm &form, float *sums, const u32 *a, u64 b,
                          bool accumulates) {
  Block &block = block_of(state);
  require_narrow_warps(block, "wgmma");
  WgmmaOperands mine = {&form, sums, 0, b, accumulates, a};
  as_warp(block, "wgmma", &mine, [&](Warp &warp) { issue(block, warp); });
}

void wgmma_commit(Running &state) {
  as_warpgroup(block_of(state), "wgmma.commit_group", 0, [](Warp &warp) { ++warp.wgmma_groups; });
}

void wgmma_wait(Running &state, u32 pending) {
  Block &block = block_of(state);
  as_warpgroup(block, "wgmma.wait_group", pending, [&](Warp &warp) {
    u32 done = 0;
    while (done < warp.wgmmas.size && warp.wgmma_groups - warp.wgmmas[done].group > pending)
      complete(block, warp, warp.wgmmas[done++]);
    warp.wgmmas.remove(0, done);
  });
}

} // namespace emulator
