// The ring of stages that feeds a persistent matmul. A stage has one step of both factors.

// A stage is full after so many arrivals and its bytes, and empty after one from each warp.
template <u32 STAGES> OAR_DEVICE void start_ring(u64 *full, u64 *empty, u32 fillers, u32 warps) {
  if (thread_index() == 0) {
    for (u32 stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(full + stage, fillers);
      mbarrier_init(empty + stage, warps);
    }
    async_proxy_fence();
  }
  block_barrier();
}

// One thread does this for all of the block's tiles, and so runs on into the next.
template <Factor F, Major A, Major B, u32 ROWS, u32 COLUMNS, u32 STAGES, class Index, class Locate>
OAR_DEVICE void fill_ring(u8 *tiles, u64 *full, u64 *empty, Index items, const TensorMap *left_map,
                          const TensorMap *right_map, Locate locate) {
  constexpr u32 LEFT_BYTES = ROWS * LINE_BYTES, STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES;
  Ring<STAGES> ring;
  Place<Index> place;
  for (Index item = block_index(); item < items; item += block_count()) {
    locate((u8 *)&place, item);
    OAR_ROLLED
    for (u32 step = place.first_step; step < (u32)place.stop_step; ++step, ring.advance()) {
      u8 *left = tiles + ring.stage * STAGE_BYTES;
      u64 *filled = full + ring.stage;
      const i32 term = step * STEP_TERMS<F>;
      mbarrier_wait(empty + ring.stage, ring.lap ^ 1);
      mbarrier_arrive_expecting(filled, STAGE_BYTES);
      load_tile<A, ROWS>(left, left_map, filled, place.row, term, place.left_batch);
      load_tile<B, COLUMNS>(left + LEFT_BYTES, right_map, filled, place.column, term,
                            place.right_batch);
    }
  }
}
