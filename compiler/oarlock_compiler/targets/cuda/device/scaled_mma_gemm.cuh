// A matmul of codes with mma.sync. Its pipeline and its warps are those of mma_gemm.cuh.
//
//   locate(place, item)                      fills in a Place
//   finish(sums, batch, split, row, column)  takes eight adjacent sums
//   fetch(chunk, batch, index, element)      starts to fill one chunk; 4-bit codes count in bytes
//   read_scales(scales, batch, index, step)  gives those of one line

template <class C, u32 COUNT, u32 THREADS, class Index, class Fetch>
OAR_DEVICE void fetch_codes(u8 *tile, Index batch, Index origin, Index step, Fetch fetch) {
  constexpr u32 CHUNKS = C::BYTES / CHUNK_BYTES, ELEMENT_BYTES = (FACTOR_BITS<C::STORED> + 7) / 8;
  const u32 byte = thread_index() % CHUNKS * CHUNK_BYTES;
  OAR_UNROLL
  for (u32 first = 0; first < COUNT; first += THREADS / CHUNKS) {
    const u32 line = first + thread_index() / CHUNKS;
    if (COUNT * CHUNKS % THREADS == 0 || line < COUNT)
      fetch(tile + code_offset<C>(line, byte), batch, origin + line,
            step * (C::BYTES / ELEMENT_BYTES) + byte / ELEMENT_BYTES);
  }
}

// Adds one step to a warp's column of patches. Narrow scales go into the instruction or into the
// widened codes. Wide ones multiply the step's sums.
template <class Left, class Right, u32 PATCHES>
OAR_DEVICE void multiply_codes(float (&sums)[PATCHES][4][4], const u8 *left, const u8 *right,
                               const u8 *left_scales, const u8 *right_scales, u32 row, u32 column) {
  constexpr Factor F = Left::MULTIPLIED;
  constexpr bool TAKES_SCALES = Left::HAS_NARROW_SCALES && Left::STORED == F;
  constexpr bool PROMOTES =
      Left::SCALE == Scale::f32 || Right::SCALE == Scale::f32 || (IS_FP8<F> && !TAKES_SCALES);
  const u32 line = thread_index() % 32 / 4, part = thread_index() % 4;

  u32 b[4][8], b_scales[4][4];
  OAR_UNROLL
  for (u32 block = 0; block < 4; ++block) {
    load_line<Right>(b[block], right, right_scales, column + 8 * block + line, part);
    if constexpr (TAKES_SCALES)
      load_scales<Right>(b_scales[block], right_scales, column + 8 * block + line);
  }
  const float column_scale = Right::HAS_COLUMN_SCALES ? 1 : wide_scale<Right>(right_scales, column);

  OAR_UNROLL
  for (u32 patch = 0; patch < PATCHES; ++patch) {
    const u32 first = row + patch * PATCH_ROWS + line;
    u32 upper[8], lower[8], a_scales[4];
    load_line<Left>(upper, left, left_scales, first, part);
    load_line<Left>(lower, left, left_scales, first + 8, part);
    if constexpr (TAKES_SCALES)
      load_scales<Left>(a_scales, left_scales, first + part % 2 * 8);

    float partial[4][4] = {};
    OAR_UNROLL
    for (u32 slice = 0; slice < SLICES_IN_A_STEP; ++slice) {
      const u32 low = 2 * slice, high = low + 1;
      const u32 a[4] = {upper[low], lower[low], upper[high], lower[high]};
      OAR_UNROLL
      for (u32 block = 0; block < 4; ++block)
        if constexpr (TAKES_SCALES)
          mma_with_scales<F>(sums[patch][block], a, b[block][low], b[block][high], a_scales[slice],
                             b_scales[block][slice]);
        else
          mma<F, Right::MULTIPLIED>(PROMOTES ? partial[block] : sums[patch][block], a,
                                    b[block][low], b[block][high]);
    }
    if constexpr (PROMOTES) {
      const float scales[2] = {wide_scale<Left>(left_scales, first) * column_scale,
                               wide_scale<Left>(left_scales, first + 8) * column_scale};
      OAR_UNROLL
      for (u32 i = 0; i < 16; ++i) {
        float scale = scales[i / 2 % 2];
        if constexpr (Right::HAS_COLUMN_SCALES)
          scale *= wide_scale<Right>(right_scales, column + i / 4 * 8 + 2 * part + i % 2);
        sums[patch][i / 4][i % 4] = fmaf(partial[i / 4][i % 4], scale, sums[patch][i / 4][i % 4]);
      }
    }
  }
}

template <class Left, class Right, u32 ROWS, u32 COLUMNS, u32 STAGES, class Index, class Locate,
          class Finish, class FetchLeft, class FetchRight, class LeftScales, class RightScales>
OAR_DEVICE void scaled_mma_gemm(Index items, Locate locate, Finish finish, FetchLeft fetch_left,
                                FetchRight fetch_right, LeftScales read_left_scales,
                                RightScales read_right_scales) {
  constexpr u32 THREADS = 64 * COLUMNS / PATCH_COLUMNS, PATCHES = ROWS / 2 / PATCH_ROWS;
  // Where each part of a stage starts. The left factor's codes come first.
  constexpr u32 RIGHT = ROWS * Left::BYTES, LEFT_SCALES = RIGHT + COLUMNS * Right::BYTES;
  constexpr u32 RIGHT_SCALES = LEFT_SCALES + ROWS * Left::SCALE_BYTES;
  constexpr u32 STAGE_BYTES = RIGHT_SCALES + COLUMNS * Right::SCALE_BYTES;
  static_assert(STAGES >= 2 && THREADS / 32 * PATCH_BYTES <= STAGES * STAGE_BYTES, "it is reused");
  static_assert(ROWS <= THREADS && COLUMNS <= THREADS, "a thread reads the scales of one line");
  u8 *const tiles = shared_memory();
  const u32 thread = thread_index(), warp = thread / 32;
  const u32 row = warp % 2 * (ROWS / 2), column = warp / 2 * PATCH_COLUMNS;
  const bool has_row = Left::SCALE_BYTES != 0 && thread < ROWS;
  const bool has_column = Right::SCALE_BYTES != 0 && thread < COLUMNS;

  for (Index item = block_index(); item < items; item += block_count()) {
    Place<Index> place;
    locate((u8 *)&place, item);
    const Index steps = place.stop_step - place.first_step;
    float sums[PATCHES][4][4] = {};

    u32 stage = 0;
    OAR_ROLLED
    for (Index turn = 0; turn < steps + (STAGES - 1); ++turn) {
      copy_async_wait<STAGES - 2>();
      block_barrier();
      // Scales are too few for an asynchronous copy. They wait in registers during the products.
      u8 *const filled = tiles + stage * STAGE_BYTES;
      typename Left::ScaleWord left_scales[Left::SCALE_WORDS] = {};
      typename Right::ScaleWord right_scales[Right::SCALE_WORDS] = {};
      if (turn < steps) {
        const Index step = place.first_step + turn;
        fetch_codes<Left, ROWS, THREADS>(filled, place.batch, place.row, step, fetch_left);
        fetch_codes<Right, COLUMNS, THREADS>(filled + RIGHT, place.batch, place.column, step,
                                             fetch_right);
        if (has_row)
          read_left_scales((u8 *)left_scales, place.batch, place.row + thread, step);
        if (has_column)
          read_right_scales((u8 *)right_scales, place.batch, place.column + thread, step);
      }
      copy_async_commit();
      stage = stage == STAGES - 1 ? 0 : stage + 1;

      const u8 *const ready = tiles + stage * STAGE_BYTES;
      if (turn >= STAGES - 1)
        multiply_codes<Left, Right>(sums, ready, ready + RIGHT, ready + LEFT_SCALES,
                                    ready + RIGHT_SCALES, row, column);
      u8 *const of_row = filled + LEFT_SCALES + thread * Left::SCALE_BYTES;
      u8 *const of_column = filled + RIGHT_SCALES + thread * Right::SCALE_BYTES;
      if (has_row)
        store_vector((typename Left::ScaleWord *)of_row, left_scales);
      if (has_column)
        store_vector((typename Right::ScaleWord *)of_column, right_scales);
    }

    copy_async_wait<0>();
    block_barrier();
    finish_patches<PATCHES, 1>((const float *)sums, tiles + warp * PATCH_BYTES, place, row, column,
                               finish);
  }
}
