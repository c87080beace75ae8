// Flash attention with mma.sync. The values of a step are copied while its scores are computed, and
// the keys of the next while the values are added up. Besides the lambdas of flash.cuh it takes:
//
//   drop(weight, batch, query, key)    applies dropout
//   fetch(chunk, batch, index, term)   starts to fill one chunk of the queries, keys or values

template <Factor F, Major Q, Major K, Major V, u32 QUERIES, u32 KEYS, u32 DEPTH, u32 WIDTH,
          u32 ROUNDS, bool DROPS, class Locate, class Look, class Cap, class Terms, class Finish,
          class Drop, class FetchQueries, class FetchKeys, class FetchValues>
OAR_DEVICE void mma_flash(u32 items, float scale, Locate locate, Look look, Cap cap,
                          Terms apply_terms, Finish finish, Drop drop, FetchQueries fetch_queries,
                          FetchKeys fetch_keys, FetchValues fetch_values) {
  constexpr u32 WARPS = QUERIES / PATCH_ROWS, THREADS = 32 * WARPS;
  constexpr u32 DEPTH_PANELS = (DEPTH + 63) / 64, WIDTH_PANELS = (WIDTH + 63) / 64;
  constexpr u32 QUERY_PANEL = QUERIES * LINE_BYTES, PANEL = KEYS * LINE_BYTES;
  static_assert(KEYS == TILE && WIDTH % PATCH_COLUMNS == 0, "a step is one tile");
  static_assert(WARPS * PATCH_BYTES <= QUERY_PANEL + 2 * PANEL, "memory is reused");
  u8 *const queries = first_tile(), *const keys = queries + DEPTH_PANELS * QUERY_PANEL;
  u8 *const values = keys + DEPTH_PANELS * PANEL;
  u32 *const votes = (u32 *)(values + WIDTH_PANELS * PANEL);
  const u32 warp = thread_index() / 32, lane = thread_index() % 32;
  const u32 row = warp * PATCH_ROWS;

  for (u32 item = block_index(); item < items; item += block_count()) {
    Work work;
    locate((u8 *)&work, item);
    Softmax softmax(work, row);
    float sums[WIDTH / 2] = {};

    OAR_ROLLED
    for (u32 panel = 0; panel < DEPTH_PANELS; ++panel)
      fetch_tile<F, Q, QUERIES, THREADS>(queries + panel * QUERY_PANEL, work.batch,
                                         work.first_query, panel, fetch_queries);

    OAR_ROLLED
    for (u32 round = 0; round < ROUNDS; ++round) {
      if (round > 0) {
        const bool wants_more = softmax.wants_hidden_tiles(work);
        if (lane == 0)
          store(votes + warp, (u32)wants_more);
        block_barrier();
        if (!warp_ballot(load(votes + lane % WARPS)))
          break;
      }

      // A turn starts to fetch the keys of one step, ends the step before, and then scores its own.
      Walk<QUERIES, KEYS> walk(work);
      u32 weights[KEYS / 16][4] = {};
      OAR_ROLLED
      for (bool has_weights = false;; has_weights = true) {
        const u32 matrix = afresh(lane) / 8;
        const bool has_step = walk.next(work, round, row, look);
        copy_async_commit();
        copy_async_wait<0>();
        block_barrier(); // The values have come, and the keys have been read.
        if (has_step) {
          OAR_ROLLED
          for (u32 panel = 0; panel < DEPTH_PANELS; ++panel)
            fetch_tile<F, K, KEYS, THREADS>(keys + panel * PANEL, work.batch, walk.key, panel,
                                            fetch_keys);
        }
        if (has_weights) {
          OAR_UNROLL
          for (u32 slice = 0; slice < KEYS / 16; ++slice)
            multiply_slice<F, V>(sums, weights[slice], values, slice, matrix);
        }
        if (!has_step)
          break;

        copy_async_commit();
        copy_async_wait<0>();
        block_barrier(); // The keys have come, and the values have been read.
        OAR_ROLLED
        for (u32 panel = 0; panel < WIDTH_PANELS; ++panel)
          fetch_tile<F, V, 64, THREADS>(values + panel * PANEL, work.batch, 64 * panel,
                                        walk.key / KEYS, fetch_values);
        float scores[KEYS / 2] = {};
        OAR_UNROLL
        for (u32 slice = 0; slice < (DEPTH + 15) / 16; ++slice) {
          const u32 panel = slice / SLICES_IN_A_STEP, within = slice % SLICES_IN_A_STEP;
          u32 left[4];
          load_fragment<Q>(left, queries + panel * QUERY_PANEL, row, within, matrix % 2,
                           matrix / 2);
          multiply_slice<F, K>(scores, left, keys + panel * PANEL, within, matrix);
        }
        softmax.weigh(scores, work, walk, scale, cap, apply_terms);
        if constexpr (DROPS)
          softmax.mask(scores, work, walk.key, drop, 0);
        softmax.rescale(sums);
        narrow_weights<F>(weights, scores);
      }
    }

    block_barrier(); // The tiles become the staging.
    softmax.hand_on(sums, queries + warp * PATCH_BYTES, work, row, finish);
    block_barrier();
  }
}
