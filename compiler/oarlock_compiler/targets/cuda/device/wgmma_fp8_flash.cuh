// Persistent flash attention in E4M3 for sm_90, with the lambdas of flash.cuh and two more:
//   query_scale(scale, batch, query)
//   key_scales(scales, batch, key)      gives that of the key, and then that of its value
//
// The first warp fills the rings, and each other warpgroup has 64 queries. Both products start from
// zero in each step, because FP8's sums keep too few bits for a long row. A step's own sums take
// the registers of its scores, so only the other warpgroup's products overlap a softmax.

// A line of the values holds one column of a step.
constexpr u32 FP8_KEYS = LINE_BYTES, FP8_STAGES = 3;
constexpr u32 SCALE_BYTES = 2 * FP8_KEYS * sizeof(float);
// 448 over the least amax is still finite.
constexpr float LARGEST_E4M3 = 448.0f, LEAST_AMAX_OF_WEIGHTS = 0x1p-118f;

// Of each 16 keys, a thread has the scores of two pairs that lie eight apart, but must give the
// weights of four neighbours. So the values, and here the scales, are stored in the scores' order.
OAR_DEVICE u32 key_in_slot(u32 slot) {
  return slot / 16 * 16 + slot % 16 / 4 * 2 + slot % 4 / 2 * 8 + slot % 2;
}

// Which of a thread's scores is that of one of its slots, for one of its two queries.
OAR_DEVICE u32 score_of_slot(u32 run, u32 half, u32 slot) {
  return 8 * run + slot / 2 * 4 + 2 * half + slot % 2;
}

// The whole warp takes part. A key past the end has the scales of the last, and a weight of 0.
template <class KeyScales>
OAR_DEVICE void fill_scales(Channel<FP8_STAGES, SCALE_BYTES> &channel, const Work &work,
                            u32 first_key, KeyScales key_scales) {
  const u32 first_slot = afresh(thread_index()) * 4, last = work.stop_key - 1 - first_key;
  float of_keys[4], of_values[4];
  OAR_UNROLL
  for (u32 n = 0; n < 4; ++n) {
    float both[2];
    key_scales((u8 *)both, work.batch, first_key + smaller(key_in_slot(first_slot + n), last));
    of_keys[n] = both[0];
    of_values[n] = both[1];
  }
  mbarrier_wait(channel.empty() + channel.ring.stage, channel.ring.lap ^ 1);
  store_vector((float *)channel.stage() + first_slot, of_keys);
  store_vector((float *)channel.stage() + FP8_KEYS + first_slot, of_values);
  mbarrier_arrive(channel.full + channel.ring.stage);
  channel.ring.advance();
}

OAR_DEVICE void scale_columns(float (&scores)[FP8_KEYS / 2], const float *scales) {
  OAR_UNROLL
  for (u32 run = 0; run < FP8_KEYS / 16; ++run) {
    float own[4];
    load_vector(own, scales + 16 * run + thread_index() % 4 * 4);
    OAR_UNROLL
    for (u32 n = 0; n < 8; ++n)
      scores[score_of_slot(run, n / 4, n % 4)] *= own[n % 4];
  }
}

// Each query's largest weight in the step becomes the largest code.
OAR_DEVICE void quantize_weights(u32 (&codes)[FP8_KEYS / 32][4], float (&scales)[2],
                                 const float (&weights)[FP8_KEYS / 2]) {
  OAR_UNROLL
  for (u32 half = 0; half < 2; ++half) {
    const float amax = larger(highest_of_row(weights, half), LEAST_AMAX_OF_WEIGHTS);
    const float stretch = LARGEST_E4M3 / amax;
    scales[half] = amax * (1 / LARGEST_E4M3);
    OAR_UNROLL
    for (u32 run = 0; run < FP8_KEYS / 16; ++run) {
      const auto pair = [&](u32 slot) -> u32 {
        const float *both = weights + score_of_slot(run, half, slot);
        return e4m3_pair_from_f32(both[0] * stretch, both[1] * stretch);
      };
      codes[run / 2][run % 2 * 2 + half] = pair(0) | pair(2) << 16;
    }
  }
}

template <u32 QUERIES, u32 DEPTH, u32 WIDTH, u32 ROUNDS, u32 QUERY_STAGES, class Locate, class Look,
          class Cap, class Terms, class Finish, class QueryScale, class KeyScales>
OAR_DEVICE void wgmma_fp8_flash(u32 items, float scale, const TensorMap *query_map,
                                const TensorMap *key_map, const TensorMap *value_map, Locate locate,
                                Look look, Cap cap, Terms apply_terms, Finish finish,
                                QueryScale query_scale, KeyScales key_scales) {
  constexpr Factor F = Factor::e4m3;
  constexpr u32 KEYS = FP8_KEYS, WARPS = QUERIES / PATCH_ROWS;
  constexpr u32 ROW_BYTES = (DEPTH + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES;
  constexpr bool HAS_TWO = QUERIES == 128;
  u8 *const staging = first_tile() + QUERY_STAGES * QUERIES * ROW_BYTES +
                      FP8_STAGES * (KEYS * (ROW_BYTES + WIDTH) + SCALE_BYTES);
  u64 *const barriers = (u64 *)(staging + WARPS * PATCH_BYTES);
  Channel<QUERY_STAGES, QUERIES * ROW_BYTES> queries = {first_tile(), barriers};
  Channel<FP8_STAGES, KEYS * ROW_BYTES> keys = {queries.end(), barriers + 4};
  Channel<FP8_STAGES, KEYS * WIDTH> values = {keys.end(), barriers + 10};
  Channel<FP8_STAGES, SCALE_BYTES> scales = {values.end(), barriers + 16};
  Election<WARPS> election = {barriers + 22, (u32 *)(barriers + 24)};

  if (thread_index() == 0) {
    queries.initialize(WARPS);
    keys.initialize(WARPS);
    values.initialize(WARPS);
    scales.initialize(WARPS, 32);
    mbarrier_init(election.is_over, 32 * WARPS);
    async_proxy_fence();
  }
  block_barrier();

  Work work;
  if (warp_ballot(thread_index() < 128)) {
    if constexpr (HAS_TWO)
      release_registers<56>();
    if (warp_ballot(thread_index() >= 32))
      return;
    for (u32 item = block_index(); item < items; item += block_count()) {
      locate((u8 *)&work, item);
      queries.template fill<F, Major::k, QUERIES>(query_map, work.first_query, 0,
                                                  work.coordinates[0]);
      OAR_ROLLED
      for (u32 round = 0; round < ROUNDS && (round == 0 || election.result()); ++round) {
        Walk<QUERIES, KEYS> walk(work);
        while (walk.next(work, round, 0, look)) {
          keys.template fill<F, Major::k, KEYS>(key_map, walk.key, 0, work.coordinates[1]);
          values.template fill<F, Major::k, WIDTH>(value_map, 0, walk.key, work.coordinates[2]);
          fill_scales(scales, work, walk.key, key_scales);
        }
      }
    }
  } else {
    if constexpr (HAS_TWO)
      claim_registers<224>();
    const u32 row = HAS_TWO ? (warp_ballot(thread_index() >= 256) & 1) * TILE : 0;
    for (u32 item = block_index(); item < items; item += block_count()) {
      locate((u8 *)&work, item);
      Softmax softmax(work, multiplying_warp() * PATCH_ROWS);
      OAR_UNROLL
      for (u32 half = 0; half < 2; ++half)
        query_scale((u8 *)(softmax.unit + half), work.batch,
                    smaller(softmax.query + 8 * half, work.last_query));
      float sums[WIDTH / 2] = {};
      const u32 own_queries = queries.await() + row * LINE_BYTES;
      bool has_voted = ROUNDS == 1;
      OAR_ROLLED
      for (u32 round = 0; round < ROUNDS && (round == 0 || election.result()); ++round) {
        Walk<QUERIES, KEYS> walk(work);
        while (walk.next(work, round, row, look)) {
          float scores[KEYS / 2];
          start_scores<F, Major::k, Major::k, QUERIES, DEPTH>(scores, own_queries, keys.await());
          scales.await();
          wgmma_wait<0>();
          pin_registers(scores);
          keys.release();
          scale_columns(scores, (const float *)scales.stage());
          softmax.weigh(scores, work, walk, scale, cap, apply_terms);
          scale_columns(scores, (const float *)scales.stage() + KEYS);
          warp_barrier();
          scales.release();

          u32 codes[KEYS / 32][4];
          float weight_scales[2], of_step[WIDTH / 2];
          quantize_weights(codes, weight_scales, scores);
          start_sums<F, Major::k>(of_step, codes, values.await(), false);
          softmax.rescale(sums);
          wgmma_wait<0>(); // The values have been added up.
          pin_registers(of_step);
          values.release();
          OAR_UNROLL
          for (u32 n = 0; n < WIDTH / 2; ++n)
            sums[n] = fmaf(of_step[n], weight_scales[n / 2 % 2], sums[n]);
          if (!has_voted && !softmax.wants_hidden_tiles(work)) {
            election.vote(false);
            has_voted = true;
          }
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
