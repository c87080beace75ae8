// A matmul with mma.sync, fed by a pipeline of asynchronous copies.
//
//   locate(place, item)                     fills in a Place
//   finish(sums, batch, split, row, column) takes eight adjacent sums
//   fetch(chunk, batch, index, term)        starts to fill one chunk of a factor's tile

template <Factor F, Major A, Major B, u32 ROWS, u32 COLUMNS, u32 STAGES, class Index, class Locate,
          class Finish, class FetchLeft, class FetchRight>
OAR_DEVICE void mma_gemm(Index items, Locate locate, Finish finish, FetchLeft fetch_left,
                         FetchRight fetch_right) {
  // Warps stand in two rows, and each has a column of patches.
  constexpr u32 WARPS = 2 * COLUMNS / PATCH_COLUMNS, PATCHES = ROWS / 2 / PATCH_ROWS;
  constexpr u32 LEFT_BYTES = ROWS * LINE_BYTES, STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES;
  static_assert(STAGES >= 2 && WARPS * PATCH_BYTES <= STAGES * STAGE_BYTES, "memory is reused");
  u8 *const tiles = first_tile();
  const u32 warp = thread_index() / 32, matrix = thread_index() % 32 / 8;
  const u32 row = warp % 2 * (ROWS / 2), column = warp / 2 * PATCH_COLUMNS;

  for (Index item = block_index(); item < items; item += block_count()) {
    Place<Index> place;
    locate((u8 *)&place, item);
    const Index steps = place.stop_step - place.first_step;
    Sum<F> sums[PATCHES][4][4] = {};

    // A step is fetched STAGES - 1 turns before it is multiplied, into the stage just freed.
    u32 stage = 0;
    OAR_ROLLED
    for (Index turn = 0; turn < steps + (STAGES - 1); ++turn) {
      copy_async_wait<STAGES - 2>();
      block_barrier();
      if (turn < steps) {
        u8 *left = tiles + stage * STAGE_BYTES;
        const Index step = place.first_step + turn;
        fetch_tile<F, A, ROWS, 32 * WARPS>(left, place.batch, place.row, step, fetch_left);
        fetch_tile<F, B, COLUMNS, 32 * WARPS>(left + LEFT_BYTES, place.batch, place.column, step,
                                              fetch_right);
      }
      copy_async_commit();
      stage = stage == STAGES - 1 ? 0 : stage + 1;
      if (turn < STAGES - 1)
        continue;

      const u8 *left = tiles + stage * STAGE_BYTES, *right = left + LEFT_BYTES;
      OAR_UNROLL
      for (u32 slice = 0; slice < SLICES_IN_A_STEP; ++slice) {
        u32 a[4], b[2][4];
        load_fragment<B>(b[0], right, column, slice, matrix / 2, matrix % 2);
        load_fragment<B>(b[1], right, column + 16, slice, matrix / 2, matrix % 2);
        OAR_UNROLL
        for (u32 patch = 0; patch < PATCHES; ++patch) {
          load_fragment<A>(a, left, row + patch * PATCH_ROWS, slice, matrix % 2, matrix / 2);
          OAR_UNROLL
          for (u32 block = 0; block < 4; ++block)
            mma<F>(sums[patch][block], a, b[block / 2][block % 2 * 2],
                   b[block / 2][block % 2 * 2 + 1]);
        }
      }
    }

    // The stages become the patches' staging, once every warp has read them.
    copy_async_wait<0>();
    block_barrier();
    finish_patches<PATCHES, 1>((const Sum<F> *)sums, tiles + warp * PATCH_BYTES, place, row, column,
                               finish);
  }
}
