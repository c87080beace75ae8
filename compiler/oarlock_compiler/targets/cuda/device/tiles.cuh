// How the tensor-core kernels keep their factors in shared memory, and hand on their sums.

// A tile of a factor is made of lines of 128 bytes, each in eight chunks of 16.
//  - Major::k: line r is one step of the sum, for row or column r.
//  - Major::mn: line 64*p + k is term k of the step, for the rows or columns [64*p, 64*p + 64).
constexpr u32 LINE_BYTES = 128, CHUNK_BYTES = 16, PANEL_LINES = 64;
// The swizzle repeats every eight lines, and counts from address 0.
constexpr u32 SWIZZLE_PERIOD = 8 * LINE_BYTES;
// One instruction takes 32 bytes of each row's terms.
constexpr u32 SLICES_IN_A_STEP = LINE_BYTES / 32;

template <Factor F> constexpr u32 CHUNK_TERMS = 8 * CHUNK_BYTES / FACTOR_BITS<F>;
template <Factor F> constexpr u32 STEP_TERMS = 8 * CHUNK_TERMS<F>;

// The 128-byte swizzle, which spreads a column of chunks over all banks.
OAR_DEVICE u32 chunk_offset(u32 line, u32 chunk) {
  return line * LINE_BYTES + (chunk ^ line % 8) * CHUNK_BYTES;
}

OAR_DEVICE u8 *first_tile() {
  u8 *start = shared_memory();
  return start + (-shared_address(start)) % SWIZZLE_PERIOD;
}

// wgmma's name for one slice of the tile at a shared address. Its fields count 16 bytes.
template <Major M> OAR_DEVICE u64 tile_descriptor(u32 address, u32 slice) {
  const u32 start = (address & 0x3ffff) / 16 + slice * (M == Major::k ? 2 : LINE_BYTES);
  // The stride between panels, which Major::k ignores, and that between groups of eight lines.
  const u64 leading = M == Major::k ? 16 : PANEL_LINES * LINE_BYTES, stride = SWIZZLE_PERIOD;
  const u64 swizzle_128 = 1;
  return start + (leading / 16 << 16) + (stride / 16 << 32) + (swizzle_128 << 62);
}

// A work item, as `locate` fills it in. Only a tensor map needs the batch's coordinates.
template <class Index> struct Place {
  Index batch, row, column, split, first_step, stop_step;
  Index left_batch[2], right_batch[2];
};

// A warp's sums come in patches of 16x32. Each thread has 16 of a patch: in each of four blocks of
// eight columns, two adjacent sums of row lane/4, and two of the row eight below.
constexpr u32 PATCH_ROWS = 16, PATCH_COLUMNS = 32, PATCH_BYTES = PATCH_ROWS * LINE_BYTES;

// Passes each patch through the warp's own shared memory, so that a thread finishes eight adjacent
// sums at a time. The loop stays rolled, so that the epilogue has only a copy for each of two rows.
template <u32 DOWN, u32 ACROSS, class T, class Index, class Finish>
OAR_DEVICE void finish_patches(const T *sums, u8 *staging, const Place<Index> &place, u32 row,
                               u32 column, Finish finish) {
  const u32 lane = afresh(thread_index()) % 32, down = lane / 4;
  // The stores of four rows then meet no bank twice, nor do the loads of two.
  const u32 twist = (down % 4 * 2 + down % 2) * CHUNK_BYTES;
  const auto staged = [&](u32 half, u32 sum) {
    return (T *)(staging + (8 * half + down) * LINE_BYTES + (sum * (u32)sizeof(T) ^ twist));
  };
  OAR_ROLLED
  for (u32 patch = 0; patch < DOWN * ACROSS; ++patch) {
    // Registers have no addresses, so each patch has a branch of its own.
    OAR_UNROLL
    for (u32 known = 0; known < DOWN * ACROSS; ++known)
      if (known == patch) {
        OAR_UNROLL
        for (u32 pair = 0; pair < 8; ++pair) {
          const T both[2] = {sums[16 * known + 2 * pair], sums[16 * known + 2 * pair + 1]};
          store_vector(staged(pair % 2, pair / 2 * 8 + lane % 4 * 2), both);
        }
      }
    warp_barrier();
    T own[2][8];
    OAR_UNROLL
    for (u32 n = 0; n < 16; n += 4)
      load_vector(*(T(*)[4])(own[n / 8] + n % 8), staged(n / 8, lane % 4 * 8 + n % 8));
    warp_barrier();
    OAR_UNROLL
    for (u32 half = 0; half < 2; ++half)
      finish((u8 *)own[half], place.batch, place.split,
             place.row + (row + patch / ACROSS * PATCH_ROWS + 8 * half + down),
             place.column + (column + patch % ACROSS * PATCH_COLUMNS + lane % 4 * 8));
  }
}
