// What the flash kernels for sm_90 share: their rings, their vote, and their two products.

// Its number among those after the first warpgroup.
OAR_DEVICE u32 multiplying_warp() { return afresh(thread_index()) / 32 - 4; }

// Stages of shared memory that TMA fills and warps free. Each thread keeps its own place.
template <u32 STAGES, u32 BYTES> struct Channel {
  u8 *tiles;
  u64 *full;
  Ring<STAGES> ring;

  OAR_METHOD u64 *empty() const { return full + STAGES; }
  OAR_METHOD u8 *stage() const { return tiles + ring.stage * BYTES; }
  OAR_METHOD u8 *end() const { return tiles + STAGES * BYTES; }

  OAR_METHOD void initialize(u32 warps, u32 filling_threads = 1) const {
    for (u32 stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(full + stage, filling_threads);
      mbarrier_init(empty() + stage, warps);
    }
  }

  // With as many steps of a factor's sum as fit, from a term on.
  template <Factor F, Major M, u32 COUNT>
  OAR_METHOD void fill(const TensorMap *map, i32 origin, i32 term, const u32 (&batch)[2]) {
    if (thread_index() == 0) {
      mbarrier_wait(empty() + ring.stage, ring.lap ^ 1);
      mbarrier_arrive_expecting(full + ring.stage, BYTES);
      OAR_UNROLL
      for (u32 panel = 0; panel < BYTES / (COUNT * LINE_BYTES); ++panel)
        load_tile<M, COUNT>(stage() + panel * COUNT * LINE_BYTES, map, full + ring.stage, origin,
                            term + 8 * LINE_BYTES / FACTOR_BITS<F> * panel, batch);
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

template <Factor F, Major Q, Major K, u32 QUERIES, u32 DEPTH, int N>
OAR_DEVICE void start_scores(float (&scores)[N], u32 queries, u32 keys) {
  const u64 left = tile_descriptor<Q>(queries, 0), right = tile_descriptor<K>(keys, 0);
  pin_registers(scores);
  wgmma_fence();
  OAR_UNROLL
  for (u32 slice = 0; slice < (DEPTH * FACTOR_BITS<F> + 255) / 256; ++slice)
    wgmma<F, Q, K>(scores, later_slice<Q, QUERIES>(left, slice),
                   later_slice<K, 2 * N>(right, slice), slice > 0);
  wgmma_commit();
}

template <Factor F, Major V, int N, int SLICES>
OAR_DEVICE void start_sums(float (&sums)[N], u32 (&weights)[SLICES][4], u32 values,
                           bool accumulates = true) {
  const u64 right = tile_descriptor<V>(values, 0);
  pin_registers(sums);
  OAR_UNROLL
  for (u32 slice = 0; slice < SLICES; ++slice)
    pin_registers(weights[slice]);
  wgmma_fence();
  OAR_UNROLL
  for (u32 slice = 0; slice < SLICES; ++slice)
    wgmma_from_registers<F, V>(sums, weights[slice], later_slice<V, 2 * N>(right, slice),
                               accumulates || slice > 0);
  wgmma_commit();
}
