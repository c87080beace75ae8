// A sweep for attention's gradients with mma.sync. A block owns a tile of queries or of keys, 16
// for each warp, and the other side's tiles pass through two stages. Each side has a factor along
// the depth and one along the width. In a Work and a Walk, "query" means own and "key" means other.
//
// Besides `locate` and `look` of flash.cuh it takes:
//   describe(row, batch, query)                            gives a query's peak, share and baseline
//   pull_back(pair, batch, own, other, peak, share, baseline)
//                                      turns the two products of a score into its weight and slope
//   finish(sums, batch, unused, own, column)               takes eight adjacent sums
//   fetch(chunk, batch, row, column)                       starts to fill one chunk of a factor

constexpr u32 SWEEP_THREADS = TILE / PATCH_ROWS * 32, SWEEP_PANEL = TILE * LINE_BYTES;

template <Factor F, u32 COLUMNS, class Fetch>
OAR_DEVICE void fetch_rows(u8 *tile, u32 batch, u32 first, Fetch fetch) {
  OAR_ROLLED
  for (u32 panel = 0; panel < (COLUMNS + 63) / 64; ++panel)
    fetch_tile<F, Major::k, TILE, SWEEP_THREADS>(tile + panel * SWEEP_PANEL, afresh(batch), first,
                                                 panel, fetch);
}

// The warp's own rows, times the first 2N of the others.
template <Factor F, u32 COLUMNS, int N>
OAR_DEVICE void multiply_rows(float (&sums)[N], const u8 *own, const u8 *others) {
  const u32 thread = afresh(thread_index()), matrix = thread % 32 / 8;
  OAR_UNROLL
  for (u32 slice = 0; slice < (COLUMNS + 15) / 16; ++slice) {
    const u32 panel = slice / SLICES_IN_A_STEP * SWEEP_PANEL, within = slice % SLICES_IN_A_STEP;
    u32 left[4];
    load_fragment<Major::k>(left, own + panel, thread / 32 * PATCH_ROWS, within, matrix % 2,
                            matrix / 2);
    multiply_slice<F, Major::k>(sums, left, others + panel, within, matrix);
  }
}

// A tile whose lines are the other side's rows is also one whose lines are the terms of this sum.
template <Factor F, int M, int N>
OAR_DEVICE void add_weighted_rows(float (&sums)[M], const u32 (&weights)[N][4], const u8 *others) {
  const u32 matrix = afresh(thread_index()) % 32 / 8;
  OAR_UNROLL
  for (u32 slice = 0; slice < N; ++slice)
    multiply_slice<F, Major::mn>(sums, weights[slice], others, slice, matrix);
}

template <Factor F, bool OWNS_KEYS, bool BY_SLOPES, bool BY_WEIGHTS, bool DROPS, u32 DEPTH,
          u32 WIDTH, class Locate, class Look, class Describe, class Plain, class Mixed,
          class FinishSlopes, class FinishWeights, class OwnDeep, class OwnWide, class OtherDeep,
          class OtherWide>
OAR_DEVICE void mma_flash_gradient(u32 items, Locate locate, Look look, Describe describe,
                                   Plain pull_back_plain, Mixed pull_back_mixed,
                                   FinishSlopes finish_slopes, FinishWeights finish_weights,
                                   OwnDeep fetch_own_deep, OwnWide fetch_own_wide,
                                   OtherDeep fetch_other_deep, OtherWide fetch_other_wide) {
  constexpr u32 DEEP_PATCHES = (DEPTH + 31) / 32, WIDE_PATCHES = (WIDTH + 31) / 32;
  constexpr u32 WIDE = (DEPTH + 63) / 64 * SWEEP_PANEL;
  constexpr u32 SIDE = WIDE + (WIDTH + 63) / 64 * SWEEP_PANEL;
  // The more registers the sums and the random numbers take, the fewer scores are held at a time.
  constexpr u32 PIECE =
      (BY_SLOPES * DEEP_PATCHES + BY_WEIGHTS * WIDE_PATCHES > 4 ? 32 : 64) >> DROPS;
  u8 *const own = first_tile(), *const stages = own + SIDE;
  float *const described = (float *)(stages + 2 * SIDE);

  for (u32 item = block_index(); item < items; item += block_count()) {
    Work work;
    locate((u8 *)&work, item);
    const auto own_row = [&](u32 half) {
      const u32 thread = afresh(thread_index());
      return smaller(work.first_query + thread / 32 * PATCH_ROWS + thread % 32 / 4 + 8 * half,
                     work.last_query);
    };
    float by_slopes[16 * DEEP_PATCHES] = {}, by_weights[16 * WIDE_PATCHES] = {}, rows[2][4] = {};
    fetch_rows<F, DEPTH>(own, work.batch, work.first_query, fetch_own_deep);
    if constexpr (BY_SLOPES)
      fetch_rows<F, WIDTH>(own + WIDE, work.batch, work.first_query, fetch_own_wide);
    if constexpr (!OWNS_KEYS) {
      describe((u8 *)rows[0], work.batch, own_row(0));
      describe((u8 *)rows[1], work.batch, own_row(1));
    }

    // Some of a stage's rows, from the one at `line`, which is the other side's row `first`.
    const auto add_piece = [&](u32 stage, u32 line, u32 first, bool is_plain) {
      const u8 *const others = stages + stage * SIDE + line * LINE_BYTES;
      float scores[PIECE / 2] = {}, slopes[PIECE / 2] = {};
      multiply_rows<F, DEPTH>(scores, own, others);
      if constexpr (BY_SLOPES)
        multiply_rows<F, WIDTH>(slopes, own + WIDE, others + WIDE);

      const u32 batch = afresh(work.batch), last = smaller(work.stop_key - first, PIECE) - 1;
      const u32 owned[2] = {own_row(0), own_row(1)}, left = afresh(thread_index()) % 4 * 2;
      // Eight columns. A row past the end takes the place of the last, so no term needs a branch.
      const auto pull_back = [&](u32 block, bool is_mixed) {
        OAR_UNROLL
        for (u32 across = 0; across < 2; ++across) {
          const u32 column = left + 8 * block + across;
          if constexpr (OWNS_KEYS)
            load_vector(rows[0], described + 4 * (stage * TILE + line + column));
          OAR_UNROLL
          for (u32 half = 0; half < 2; ++half) {
            const u32 n = 4 * block + 2 * half + across;
            const float *const row = rows[OWNS_KEYS ? 0 : half];
            float pair[2] = {scores[n], slopes[n]};
            if (is_mixed)
              pull_back_mixed((u8 *)pair, batch, owned[half], first + smaller(column, last), row[0],
                              row[1], row[2]);
            else
              pull_back_plain((u8 *)pair, batch, owned[half], first + column, row[0], row[1],
                              row[2]);
            scores[n] = is_mixed && column > last ? 0 : pair[0];
            slopes[n] = is_mixed && column > last ? 0 : pair[1];
          }
        }
      };
      // Each kind of tile gets code of its own. The inner branch keeps ptxas from starting more
      // loads than it has registers for, and the products that it passes over are zeros.
      OAR_UNROLL
      for (u32 is_mixed = 0; is_mixed < 2; ++is_mixed)
        if (is_mixed != is_plain) {
          OAR_UNROLL
          for (u32 block = 0; block < PIECE / 8; ++block)
            if (!is_mixed || 8 * block <= last)
              pull_back(block, is_mixed);
        }

      u32 narrow[2][PIECE / 16][4];
      narrow_weights<F>(narrow[0], slopes);
      narrow_weights<F>(narrow[1], scores);
      if constexpr (BY_SLOPES)
        add_weighted_rows<F>(by_slopes, narrow[0], others);
      if constexpr (BY_WEIGHTS)
        add_weighted_rows<F>(by_weights, narrow[1], others + WIDE);
    };

    // A turn starts to fetch one tile, and then adds up the one before.
    Walk<TILE, TILE> walk(work);
    u32 first = work.stop_key;
    bool is_plain = false;
    OAR_ROLLED
    for (u32 stage = 0;; stage ^= 1) {
      const bool has_next = walk.next(work, 0, 0, look);
      if (first < work.stop_key || !has_next) {
        copy_async_commit();
        copy_async_wait<0>();
        block_barrier(); // One stage has come, and the other has been read.
      }
      float next[4] = {};
      const bool describes = OWNS_KEYS && has_next && thread_index() < TILE;
      if (has_next) {
        fetch_rows<F, DEPTH>(stages + stage * SIDE, work.batch, walk.key, fetch_other_deep);
        fetch_rows<F, WIDTH>(stages + stage * SIDE + WIDE, work.batch, walk.key, fetch_other_wide);
      }
      if (describes)
        describe((u8 *)next, afresh(work.batch),
                 smaller(walk.key + thread_index(), work.stop_key - 1));
      OAR_ROLLED
      for (u32 line = 0; line < TILE && first + line < work.stop_key; line += PIECE)
        add_piece(stage ^ 1, line, first + line, is_plain);
      if (!has_next)
        break;
      if (describes)
        store_vector(described + 4 * (stage * TILE + thread_index()), next);
      first = walk.key;
      is_plain = walk.is_plain;
    }

    // A warp's staging is its own rows, which no other reads.
    warp_barrier();
    const u32 warp = thread_index() / 32;
    const Place<u32> place = {work.batch, work.first_query};
    if constexpr (BY_SLOPES)
      finish_patches<1, DEEP_PATCHES>(by_slopes, own + warp * PATCH_BYTES, place, warp * PATCH_ROWS,
                                      0, finish_slopes);
    if constexpr (BY_WEIGHTS)
      finish_patches<1, WIDE_PATCHES>(by_weights, own + warp * PATCH_BYTES, place,
                                      warp * PATCH_ROWS, 0, finish_weights);
    block_barrier();
  }
}
