// Persistent flash attention for sm_90, with the lambdas of flash.cuh. The first warp fills rings
// of queries, keys and values through TMA, and runs on into the next item. Each other warpgroup has
// 64 queries. It starts one step's scores and the step before's weighted values together, and does
// the softmax while the second product runs. Two warpgroups take turns to start theirs, so that
// each one's softmax also overlaps the other's products.

// Its number among those after the first warpgroup.
OAR_DEVICE u32 multiplying_warp() { return afresh(thread_index()) / 32 - 4; }

// Stages of shared memory that TMA fills and warps free. Each thread keeps its own place.
template <u32 STAGES, u32 BYTES> struct Channel {
  u8 *tiles;
  u64 *full;
  Ring<STAGES> ring;

  OAR_METHOD u64 *empty() const { return full + STAGES; }
  OAR_METHOD u8 *end() const { return tiles + STAGES * BYTES; }

  OAR_METHOD void initialize(u32 warps) const {
    for (u32 stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(full + stage, 1);
      mbarrier_init(empty() + stage, warps);
    }
  }

  // With as many steps of a factor's sum as fit, from a term on.
  template <Major M, u32 COUNT>
  OAR_METHOD void fill(const TensorMap *map, i32 origin, i32 term, const u32 (&batch)[2]) {
    if (thread_index() == 0) {
      mbarrier_wait(empty() + ring.stage, ring.lap ^ 1);
      mbarrier_arrive_expecting(full + ring.stage, BYTES);
      OAR_UNROLL
      for (u32 panel = 0; panel < BYTES / (COUNT * LINE_BYTES); ++panel)
        load_tile<M, COUNT>(tiles + ring.stage * BYTES + panel * COUNT * LINE_BYTES, map,
                            full + ring.stage, origin, term + 64 * panel, batch);
    }
    ring.advance();
  }

  // Gives the stage's shared address.
  OAR_METHOD u32 await() const {
    mbarrier_wait(full + ring.stage, ring.lap);
    return shared_address(tiles) + ring.stage * BYTES;
  }

  OAR_METHOD void release() {
    if (thread_index() % 32 == 0)
      mbarrier_arrive(empty() + ring.stage);
    ring.advance();
  }
};

// Settles whether an item has a second round. A warp whose queries have all seen something votes
// at once, so that the next item's loads need not wait for the end of this one.
template <u32 WARPS> struct Election {
  u64 *is_over;
  u32 *votes;
  u32 lap = 0;

  // Every lane arrives: after a branch, ptxas would doubt that the warp is still together.
  OAR_METHOD void vote(bool wants_more) const {
    if (thread_index() % 32 == 0)
      store(votes + lap * WARPS + multiplying_warp(), (u32)wants_more);
    mbarrier_arrive(is_over);
  }

  OAR_METHOD bool result() {
    mbarrier_wait(is_over, lap);
    const u32 vote = load(votes + lap * WARPS + thread_index() % WARPS);
    lap ^= 1;
    return warp_ballot(vote);
  }
};

// The descriptor of a slice of a factor that has COUNT lines for each step, from that of its first.
template <Major M, u32 COUNT> OAR_DEVICE u64 later_slice(u64 first, u32 slice) {
  const u32 step = slice / SLICES_IN_A_STEP * COUNT * LINE_BYTES;
  const u32 distance =
      tile_descriptor<M>(step, slice % SLICES_IN_A_STEP) - tile_descriptor<M>(0, 0);
  return first >> 32 << 32 | (u32)((u32)first + distance);
}

template <Factor F, Major Q, Major K, u32 QUERIES, u32 DEPTH, int N>
OAR_DEVICE void start_scores(float (&scores)[N], u32 queries, u32 keys) {
  const u64 left = tile_descriptor<Q>(queries, 0), right = tile_descriptor<K>(keys, 0);
  pin_registers(scores);
  wgmma_fence();
  OAR_UNROLL
  for (u32 slice = 0; slice < (DEPTH + 15) / 16; ++slice)
    wgmma<F, Q, K>(scores, later_slice<Q, QUERIES>(left, slice),
                   later_slice<K, 2 * N>(right, slice), slice > 0);
  wgmma_commit();
}

template <Factor F, Major V, int N, int SLICES>
OAR_DEVICE void start_sums(float (&sums)[N], u32 (&weights)[SLICES][4], u32 values) {
  const u64 right = tile_descriptor<V>(values, 0);
  pin_registers(sums);
  OAR_UNROLL
  for (u32 slice = 0; slice < SLICES; ++slice)
    pin_registers(weights[slice]);
  wgmma_fence();
  OAR_UNROLL
  for (u32 slice = 0; slice < SLICES; ++slice)
    wgmma_from_registers<F, V>(sums, weights[slice], later_slice<V, 2 * N>(right, slice));
  wgmma_commit();
}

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
      queries.template fill<Q, QUERIES>(query_map, work.first_query, 0, work.coordinates[0]);
      OAR_ROLLED
      for (u32 round = 0; round < ROUNDS && (round == 0 || election.result()); ++round) {
        Walk<QUERIES, KEYS> walk(work);
        while (walk.next(work, round, 0, look)) {
          keys.template fill<K, KEYS>(key_map, walk.key, 0, work.coordinates[1]);
          values.template fill<V, WIDTH>(value_map, 0, walk.key, work.coordinates[2]);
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
