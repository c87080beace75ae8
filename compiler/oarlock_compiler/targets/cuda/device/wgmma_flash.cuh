// Persistent flash attention for sm_90, with the lambdas of flash.cuh. The first warp fills rings
// of queries, keys and values through TMA, and runs on into the next item. Each other warpgroup has
// 64 queries. It starts one step's scores and the step before's weighted values together, and does
// the softmax while the second product runs. Two warpgroups take turns to start theirs, so that
// each one's softmax also overlaps the other's products.

template <Factor F, Major Q, Major K, Major V, u32 QUERIES, u32 KEYS, u32 DEPTH, u32 WIDTH,
          u32 ROUNDS, u32 QUERY_STAGES, class Locate, class Look, class Cap, class Terms,
          class Finish>
OAR_DEVICE void wgmma_flash(u32 items, float scale, const TensorMap *query_map,
                            const TensorMap *key_map, const TensorMap *value_map, Locate locate,
                            Look look, Cap cap, Terms apply_terms, Finish finish) {
  constexpr u32 WARPS = QUERIES / PATCH_ROWS, ROW_BYTES = (DEPTH + 63) / 64 * LINE_BYTES;
  constexpr bool HAS_TWO = QUERIES == 128;
  u8 *const staging =
      first_tile() + QUERY_STAGES * QUERIES * ROW_BYTES + 2 * KEYS * (ROW_BYTES + 2 * WIDTH);
  u64 *const barriers = (u64 *)(staging + WARPS * PATCH_BYTES), *const turns = barriers + 12;
  Channel<QUERY_STAGES, QUERIES * ROW_BYTES> queries = {first_tile(), barriers};
  Channel<2, KEYS * ROW_BYTES> keys = {queries.end(), barriers + 4};
  Channel<2, KEYS * 2 * WIDTH> values = {keys.end(), barriers + 8};
  Election<WARPS> election = {barriers + 14, (u32 *)(barriers + 16)};

  if (thread_index() == 0) {
    queries.initialize(WARPS);
    keys.initialize(WARPS);
    values.initialize(WARPS);
    mbarrier_init(turns, 4);
    mbarrier_init(turns + 1, 4);
    mbarrier_init(election.is_over, 32 * WARPS);
    async_proxy_fence();
  }
  block_barrier();

  Work work;
  // A ballot shows the compiler that all lanes agree, so that it can use uniform registers.
  if (warp_ballot(thread_index() < 128)) {
    if constexpr (HAS_TWO)
      release_registers<40>();
    if (warp_ballot(thread_index() >= 32))
      return;
    for (u32 item = block_index(); item < items; item += block_count()) {
      locate((u8 *)&work, item);
      queries.template fill<F, Q, QUERIES>(query_map, work.first_query, 0, work.coordinates[0]);
      OAR_ROLLED
      for (u32 round = 0; round < ROUNDS && (round == 0 || election.result()); ++round) {
        Walk<QUERIES, KEYS> walk(work);
        while (walk.next(work, round, 0, look)) {
          keys.template fill<F, K, KEYS>(key_map, walk.key, 0, work.coordinates[1]);
          values.template fill<F, V, WIDTH>(value_map, 0, walk.key, work.coordinates[2]);
        }
      }
    }
  } else {
    if constexpr (HAS_TWO)
      claim_registers<232>();
    const u32 group = HAS_TWO ? warp_ballot(thread_index() >= 256) & 1 : 0;
    const u32 row = group * TILE;
    u32 turn = group ^ 1;
    for (u32 item = block_index(); item < items; item += block_count()) {
      locate((u8 *)&work, item);
      Softmax softmax(work, multiplying_warp() * PATCH_ROWS);
      float sums[WIDTH / 2] = {};
      const u32 own_queries = queries.await() + row * LINE_BYTES;
      bool has_voted = ROUNDS == 1;
      OAR_ROLLED
      for (u32 round = 0; round < ROUNDS && (round == 0 || election.result()); ++round) {
        Walk<QUERIES, KEYS> walk(work);
        if (walk.next(work, round, row, look)) {
          float scores[KEYS / 2] = {};
          u32 weights[KEYS / 16][4];
          start_scores<F, Q, K, QUERIES, DEPTH>(scores, own_queries, keys.await());
          wgmma_wait<0>();
          pin_registers(scores);
          keys.release();
          softmax.weigh(scores, work, walk, scale, cap, apply_terms);
          if (round > 0)
            softmax.rescale(sums);
          narrow_weights<F>(weights, scores);
          if (!has_voted && !softmax.wants_hidden_tiles(work)) {
            election.vote(false);
            has_voted = true;
          }

          while (walk.next(work, round, row, look)) {
            const u32 next_keys = keys.await(), last_values = values.await();
            if constexpr (HAS_TWO)
              mbarrier_wait(turns + group, turn);
            start_scores<F, Q, K, QUERIES, DEPTH>(scores, own_queries, next_keys);
            start_sums<F, V>(sums, weights, last_values);
            if (HAS_TWO && thread_index() % 32 == 0)
              mbarrier_arrive(turns + (group ^ 1));
            turn ^= 1;
            // The widest sums leave no registers to keep the weights in through a mask. Their
            // products are long enough for the other warpgroup's to hide the softmax.
            wgmma_wait<(HAS_TWO && WIDTH == 256 ? 0 : 1)>();
            pin_registers(scores);
            keys.release();
            softmax.weigh(scores, work, walk, scale, cap, apply_terms);
            pin_registers(scores);
            // This loop ends at once. Without it ptxas moves the wait ahead of the exponentials.
            values.await();
            wgmma_wait<0>(); // The values have been added up.
            pin_registers(sums);
            values.release();
            softmax.rescale(sums);
            narrow_weights<F>(weights, scores);
          }

          start_sums<F, V>(sums, weights, values.await());
          wgmma_wait<0>();
          pin_registers(sums);
          values.release();
        }
        if (!has_voted)
          election.vote(softmax.wants_hidden_tiles(work));
        has_voted = true;
      }
      queries.release();
      const u32 warp = multiplying_warp();
      softmax.hand_on(sums, staging + warp * PATCH_BYTES, work, warp * PATCH_ROWS, finish);
    }
  }
}
