// What the flash kernels for tensor cores share. Each warp has 16 queries, and each thread two of
// them: its values 4*n and 4*n + 1 are of query lane/4, and the next two of the query eight below.
//
// A model gives them these:
//   locate(work, item)                                      fills in a Work
//   look(state, batch, query_tile, key_tile)                gives a TileState
//   cap(score)                                              scales a product, and caps it
//   apply_terms(score, batch, query, key)                   applies the mask and the bias
//   finish(sums, batch, part, query, column, peak, total)   takes eight adjacent sums

// As `oar.flash` defines them.
constexpr u32 TILE = 64;
enum TileState { HIDDEN, MIXED, PLAIN };
constexpr float VISIBLE_SCORE = -15000.0f, LOWEST_PEAK = -3.4028235e38f;

constexpr float LOG2_E = 1.44269504f;

// A block of queries, and one part of the keys. Only tensor maps need the batch's coordinates.
// Items, queries and keys number less than 2^31, and 32 bits for them save many registers.
struct Work {
  u32 batch, part, first_query, last_query, first_key, stop_key, coordinates[3][2];
};

template <class T> OAR_DEVICE T smaller(T a, T b) { return a < b ? a : b; }

// Goes through the steps of KEYS keys that a round visits, looking at 32 at a time. It starts from
// the last, because under most masks that is where every query sees something.
template <u32 QUERIES, u32 KEYS> struct Walk {
  // The steps below those that the bits stand for.
  u32 unseen, wanted = 0, plain = 0;
  u32 key;
  bool is_plain;

  OAR_METHOD Walk(const Work &work)
      : unseen((work.stop_key - work.first_key + (KEYS - 1)) / KEYS) {}

  // The whole warp takes part. `is_plain` is about the tile of queries at `row` of the block.
  template <class Look> OAR_METHOD bool next(const Work &work, u32 round, u32 row, Look look) {
    while (!wanted) {
      if (!unseen)
        return false;
      const u32 lane = afresh(thread_index()) % 32, count = smaller(unseen, 32u);
      const u32 batch = afresh(work.batch);
      unseen -= count;
      const u32 first = work.first_key + (unseen + smaller(lane, count - 1)) * KEYS;
      bool is_hidden = true, has_no_terms = first + KEYS <= work.stop_key;
      OAR_UNROLL
      for (u32 down = 0; down < QUERIES; down += TILE) {
        OAR_UNROLL
        for (u32 across = 0; across < KEYS; across += TILE) {
          u32 state;
          look((u8 *)&state, batch, smaller(work.first_query + down, work.last_query) / TILE,
               smaller(first + across, work.stop_key - 1) / TILE);
          is_hidden &= state == HIDDEN;
          has_no_terms &= state == PLAIN || down / TILE != row / TILE;
        }
      }
      wanted = warp_ballot(lane < count && is_hidden == (round > 0));
      plain = warp_ballot(has_no_terms);
    }
    const u32 bit = highest_bit(wanted);
    wanted ^= 1u << bit;
    key = work.first_key + (unseen + bit) * KEYS;
    is_plain = plain >> bit & 1;
    return true;
  }
};

// Over all the keys of a step, for the upper or the lower of a thread's queries.
template <int N> OAR_DEVICE float highest_of_row(const float (&scores)[N], u32 half) {
  float even = scores[2 * half], odd = scores[2 * half + 1];
  OAR_UNROLL
  for (u32 n = 4 + 2 * half; n < N; n += 4) {
    even = larger(even, scores[n]);
    odd = larger(odd, scores[n + 1]);
  }
  float highest = larger(even, odd);
  highest = larger(highest, shuffle_xor(highest, 1));
  return larger(highest, shuffle_xor(highest, 2));
}

// The online softmax of a thread's two queries. The totals are over its own keys.
struct Softmax {
  u32 query;
  float peak[2] = {LOWEST_PEAK, LOWEST_PEAK}, total[2] = {}, decay[2];
  // What each query's products are multiplied by first: its scale, if it is codes.
  float unit[2] = {1, 1};

  // For the warp whose queries start at `row` of the block.
  OAR_METHOD Softmax(const Work &work, u32 row)
      : query(work.first_query + (row + thread_index() % 32 / 4)) {}

  // Turns products into weights. `scale` is all that `cap` does, or else 0.
  template <int N, class Steps, class Cap, class Terms>
  OAR_METHOD void weigh(float (&scores)[N], const Work &work, const Steps &walk, float scale,
                        Cap cap, Terms apply_terms) {
    const float old_peak[2] = {peak[0], peak[1]};
    float factor[2] = {LOG2_E, LOG2_E}, offset[2] = {};
    if (walk.is_plain && scale > 0) {
      OAR_UNROLL
      for (u32 half = 0; half < 2; ++half) {
        peak[half] = larger(peak[half], highest_of_row(scores, half) * (scale * unit[half]));
        factor[half] = scale * unit[half] * LOG2_E;
        offset[half] = larger(peak[half], LOWEST_PEAK / 2) * -LOG2_E;
      }
    } else {
      OAR_UNROLL
      for (u32 n = 0; n < N; ++n) {
        scores[n] *= unit[n / 2 % 2];
        cap((u8 *)(scores + n));
      }
      if (!walk.is_plain)
        mask(scores, work, walk.key, apply_terms, bit_cast<float>(0xff800000u));
      OAR_UNROLL
      for (u32 half = 0; half < 2; ++half)
        peak[half] = larger(peak[half], highest_of_row(scores, half));
      // A finite fill would overflow if it met LOG2_E first.
      OAR_UNROLL
      for (u32 n = 0; n < N; ++n)
        scores[n] -= peak[n / 2 % 2];
    }
    OAR_UNROLL
    for (u32 half = 0; half < 2; ++half) {
      decay[half] = power_of_two((old_peak[half] - peak[half]) * LOG2_E);
      total[half] *= decay[half];
    }
    OAR_UNROLL
    for (u32 n = 0; n < N; ++n) {
      scores[n] = power_of_two(fmaf(scores[n], factor[n / 2 % 2], offset[n / 2 % 2]));
      total[n / 2 % 2] += scores[n];
    }
  }

  // A query or key past the end takes the place of the last, so that the terms need no branch.
  template <int N, class Terms>
  OAR_METHOD void mask(float (&scores)[N], const Work &work, u32 first_key, Terms apply_terms,
                       float outside) {
    const u32 column = afresh(thread_index()) % 4 * 2;
    const u32 batch = afresh(work.batch), upper = afresh(query);
    const u32 last = smaller<u32>(work.stop_key - first_key, 2 * N) - 1;
    constexpr u32 PIECE = N > 32 ? 32 : 8;
    // The branch also keeps ptxas from starting more loads than it has registers for.
    OAR_UNROLL
    for (u32 first = 0; first < N; first += PIECE)
      if (2 * first <= last) {
        OAR_UNROLL
        for (u32 n = first; n < first + PIECE; ++n)
          apply_terms((u8 *)(scores + n), batch, smaller(upper + n / 2 % 2 * 8, work.last_query),
                      first_key + smaller(column + n / 4 * 8 + n % 2, last));
      }
    if (last < 2 * N - 1) {
      OAR_UNROLL
      for (u32 n = 0; n < N; ++n)
        if (column + n / 4 * 8 + n % 2 > last)
          scores[n] = outside;
    }
  }

  template <int N> OAR_METHOD void rescale(float (&sums)[N]) const {
    OAR_UNROLL
    for (u32 n = 0; n < N; ++n)
      sums[n] *= decay[n / 2 % 2];
  }

  // Whether some query of the warp has seen nothing yet.
  OAR_METHOD bool wants_hidden_tiles(const Work &work) const {
    return warp_ballot((peak[0] < VISIBLE_SCORE && query <= work.last_query) ||
                       (peak[1] < VISIBLE_SCORE && query + 8 <= work.last_query));
  }

  template <int N, class Finish>
  OAR_METHOD void hand_on(const float (&sums)[N], u8 *staging, const Work &work, u32 row,
                          Finish finish) {
    OAR_UNROLL
    for (u32 half = 0; half < 2; ++half) {
      total[half] += shuffle_xor(total[half], 1);
      total[half] += shuffle_xor(total[half], 2);
    }
    const float upper[2] = {peak[0], total[0]}, lower[2] = {peak[1], total[1]};
    const Place<u32> place = {work.batch, work.first_query, 0, work.part};
    finish_patches<1, 2 * N / PATCH_COLUMNS>(
        sums, staging, place, row, 0, [&](u8 *eight, u32 batch, u32 part, u32 which, u32 column) {
          const bool is_lower = which & 8;
          finish(eight, batch, part, which, column, is_lower ? lower[0] : upper[0],
                 is_lower ? lower[1] : upper[1]);
        });
  }
};

// Sums lie in a thread's registers just as the left factor of the next product must.
template <Factor F, int N>
OAR_DEVICE void narrow_weights(u32 (&weights)[N / 8][4], const float (&scores)[N]) {
  OAR_UNROLL
  for (u32 n = 0; n < N; n += 2)
    weights[n / 8][n % 8 / 2] = narrow_pair<F>(scores[n], scores[n + 1]);
}
