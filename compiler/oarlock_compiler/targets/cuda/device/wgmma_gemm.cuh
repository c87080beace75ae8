// A persistent matmul for sm_90. One thread of the first warpgroup fills a ring of stages through
// TMA. Each other warpgroup multiplies 64 rows with wgmma.
//
//   locate(place, item)                     fills in a Place
//   finish(sums, batch, split, row, column) takes eight adjacent sums

template <Factor F, Major A, Major B, u32 ROWS, u32 COLUMNS, u32 STAGES, class Index, class Locate,
          class Finish>
OAR_DEVICE void wgmma_gemm(Index items, const TensorMap *left_map, const TensorMap *right_map,
                           Locate locate, Finish finish) {
  constexpr u32 WARPS = ROWS / PATCH_ROWS;
  constexpr u32 LEFT_BYTES = ROWS * LINE_BYTES, STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES;
  // Three warpgroups start with 168 registers each, which is too few for 128 sums.
  constexpr bool TRADES_REGISTERS = ROWS == 128 && COLUMNS == 256;
  static_assert(ROWS % 64 == 0 && STAGES >= 2, "a stage is freed while the next is multiplied");
  u8 *const tiles = first_tile(), *const staging = tiles + STAGES * STAGE_BYTES;
  u64 *const full = (u64 *)(staging + WARPS * PATCH_BYTES), *const empty = full + STAGES;
  start_ring<STAGES>(full, empty, 1, WARPS);

  // A ballot shows the compiler that all lanes agree, so that it can use uniform registers.
  const u32 group = warp_ballot(thread_index() >= 256) & 1;
  if (warp_ballot(thread_index() < 128)) {
    if constexpr (TRADES_REGISTERS)
      release_registers<56>();
    if (thread_index() == 0)
      fill_ring<F, A, B, ROWS, COLUMNS, STAGES>(tiles, full, empty, items, left_map, right_map,
                                                locate);
  } else {
    if constexpr (TRADES_REGISTERS)
      claim_registers<224>();
    Ring<STAGES> ring;
    Place<Index> place;
    const u32 warp = thread_index() / 32 - 4;
    const bool speaks_for_warp = thread_index() % 32 == 0;
    for (Index item = block_index(); item < items; item += block_count()) {
      locate((u8 *)&place, item);
      const u32 steps = place.stop_step - place.first_step;
      Sum<F> sums[COLUMNS / 2] = {};
      u32 previous = 0;
      pin_registers(sums);
      OAR_ROLLED
      for (u32 step = 0; step < steps; ++step, ring.advance()) {
        const u32 start = shared_address(tiles + ring.stage * STAGE_BYTES);
        const u32 left = start + group * 64 * LINE_BYTES, right = start + LEFT_BYTES;
        mbarrier_wait(full + ring.stage, ring.lap);
        wgmma_fence();
        OAR_UNROLL
        for (u32 slice = 0; slice < SLICES_IN_A_STEP; ++slice)
          wgmma<F, A, B>(sums, tile_descriptor<A>(left, slice), tile_descriptor<B>(right, slice),
                         true);
        wgmma_commit();
        // This step stays in flight. The one before has been read, so its stage is free.
        wgmma_wait<1>();
        if (step > 0 && speaks_for_warp)
          mbarrier_arrive(empty + previous);
        previous = ring.stage;
      }
      wgmma_wait<0>();
      pin_registers(sums);
      if (speaks_for_warp)
        mbarrier_arrive(empty + previous);
      finish_patches<1, COLUMNS / PATCH_COLUMNS>(sums, staging + warp * PATCH_BYTES, place,
                                                 warp * PATCH_ROWS, 0, finish);
    }
  }
}
