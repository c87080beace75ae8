// A persistent matmul of FP8 for sm_90, whose tensor cores keep only about 14 bits of a sum. Each
// step of 128 terms therefore starts from nothing, and is then scaled and added to sums in f32.
//
// In the first warpgroup, one thread fills the ring through TMA, and another warp adds each stage's
// scales. The other warpgroups take 64 rows each, and 128 columns at a time, so that a wide tile's
// sums and one panel's partial sums fit in registers. While one adds, the other multiplies.
//
//   locate(place, item)                     fills in a Place
//   finish(sums, batch, split, row, column) takes eight adjacent sums
//   read_scale(scale, batch, index, step)   gives that of a row, or of a column
//
// Unless `BY_COLUMN`, the columns of a panel share their scale.

template <Factor F, Factor G, u32 ROWS, u32 COLUMNS, u32 STAGES, bool HAS_SCALES, bool BY_COLUMN,
          class Index, class Locate, class Finish, class LeftScale, class RightScale>
OAR_DEVICE void wgmma_fp8_gemm(Index items, const TensorMap *left_map, const TensorMap *right_map,
                               Locate locate, Finish finish, LeftScale read_left_scale,
                               RightScale read_right_scale) {
  constexpr u32 WARPS = ROWS / PATCH_ROWS;
  constexpr u32 PANEL = COLUMNS < 128 ? COLUMNS : 128, PANELS = COLUMNS / PANEL;
  constexpr u32 LEFT_BYTES = ROWS * LINE_BYTES, STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES;
  // Those of the rows, and then of the columns or of up to two panels.
  constexpr u32 STAGE_SCALES = ROWS + (BY_COLUMN ? COLUMNS : 2);
  constexpr u32 COLUMN_TURNS = BY_COLUMN ? COLUMNS / 32 : 1;
  // Three warpgroups start with 168 registers each.
  constexpr bool TRADES_REGISTERS = ROWS == 128 && COLUMNS >= 128;
  static_assert(ROWS % 64 == 0 && PANELS <= 2 - BY_COLUMN && STAGES >= 2, "there is no such tile");
  u8 *const tiles = first_tile(), *const staging = tiles + STAGES * STAGE_BYTES;
  u64 *const full = (u64 *)(staging + WARPS * PATCH_BYTES), *const empty = full + STAGES;
  float *const scales = (float *)(empty + STAGES);
  start_ring<STAGES>(full, empty, HAS_SCALES ? 1 + 32 : 1, WARPS);

  Ring<STAGES> ring;
  Place<Index> place;
  const u32 lane = thread_index() % 32;
  // A ballot shows the compiler that all lanes agree, so that it can use uniform registers.
  const u32 group = warp_ballot(thread_index() >= 256) & 1;
  if (warp_ballot(thread_index() < 128)) {
    if constexpr (TRADES_REGISTERS)
      release_registers<40>();
    if (thread_index() == 0)
      fill_ring<F, Major::k, Major::k, ROWS, COLUMNS, STAGES>(tiles, full, empty, items, left_map,
                                                              right_map, locate);
    const bool brings_scales = HAS_SCALES && thread_index() / 32 == 1;
    for (Index item = block_index(); brings_scales && item < items; item += block_count()) {
      locate((u8 *)&place, item);
      OAR_ROLLED
      for (u32 step = place.first_step; step < (u32)place.stop_step; ++step, ring.advance()) {
        float of_rows[ROWS / 32], of_columns[COLUMN_TURNS];
        OAR_UNROLL
        for (u32 i = 0; i < ROWS / 32; ++i)
          read_left_scale((u8 *)&of_rows[i], place.batch, place.row + (32 * i + lane), step);
        OAR_UNROLL
        for (u32 i = 0; i < COLUMN_TURNS; ++i)
          read_right_scale((u8 *)&of_columns[i], place.batch,
                           place.column + (BY_COLUMN ? 32 * i + lane : lane % PANELS * PANEL),
                           step);
        mbarrier_wait(empty + ring.stage, ring.lap ^ 1);
        float *const own = scales + ring.stage * STAGE_SCALES + lane;
        OAR_UNROLL
        for (u32 i = 0; i < ROWS / 32; ++i)
          store(own + 32 * i, of_rows[i]);
        OAR_UNROLL
        for (u32 i = 0; i < COLUMN_TURNS; ++i)
          if (BY_COLUMN || lane < PANELS)
            store(own + ROWS + 32 * i, of_columns[i]);
        mbarrier_arrive(full + ring.stage);
      }
    }
  } else {
    if constexpr (TRADES_REGISTERS)
      claim_registers<232>();
    const u32 warp = thread_index() / 32 - 4, row = warp * PATCH_ROWS + lane / 4;
    for (Index item = block_index(); item < items; item += block_count()) {
      locate((u8 *)&place, item);
      const u32 steps = place.stop_step - place.first_step;
      float sums[COLUMNS / 2] = {}, partial[PANEL / 2] = {};
      OAR_ROLLED
      for (u32 step = 0; step < steps; ++step, ring.advance()) {
        const u32 start = shared_address(tiles + ring.stage * STAGE_BYTES);
        const u64 left = tile_descriptor<Major::k>(start + group * 64 * LINE_BYTES, 0);
        const u64 right = tile_descriptor<Major::k>(start + LEFT_BYTES, 0);
        const float *const given = scales + ring.stage * STAGE_SCALES;
        mbarrier_wait(full + ring.stage, ring.lap);
        OAR_UNROLL
        for (u32 panel = 0; panel < PANELS; ++panel) {
          pin_registers(partial);
          wgmma_fence();
          OAR_UNROLL
          for (u32 slice = 0; slice < SLICES_IN_A_STEP; ++slice)
            wgmma<F, Major::k, Major::k, G>(
                partial, later_slice<Major::k, ROWS>(left, slice),
                later_slice<Major::k, PANEL>(right, panel * SLICES_IN_A_STEP + slice), slice > 0);
          wgmma_commit();
          float scale[2] = {1, 1}, of_pairs[PANEL / 8][2];
          if constexpr (BY_COLUMN) {
            OAR_UNROLL
            for (u32 i = 0; i < PANEL / 8; ++i)
              load_vector(of_pairs[i], given + ROWS + 8 * i + lane % 4 * 2);
          }
          if constexpr (HAS_SCALES) {
            const float of_panel = BY_COLUMN ? 1 : load(given + ROWS + panel);
            scale[0] = load(given + row) * of_panel;
            scale[1] = load(given + row + 8) * of_panel;
          }
          wgmma_wait<0>();
          pin_registers(partial);
          // The wait has brought the warp together, so every lane has read its scales.
          if (panel == PANELS - 1 && lane == 0)
            mbarrier_arrive(empty + ring.stage);
          float *const own = sums + panel * PANEL / 2;
          OAR_UNROLL
          for (u32 i = 0; i < PANEL / 2; ++i) {
            const float of_column = BY_COLUMN ? of_pairs[i / 4][i % 2] : 1;
            own[i] = fmaf(partial[i], scale[i / 2 % 2] * of_column, own[i]);
          }
          // Or the next panel's products could start first, in registers that there are not.
          pin_registers(sums);
        }
      }
      finish_patches<1, COLUMNS / PATCH_COLUMNS>(sums, staging + warp * PATCH_BYTES, place,
                                                 warp * PATCH_ROWS, 0, finish);
    }
  }
}
