// Kernels that are correct until `fault` names a mistake for them to make.

// clang-format off
enum Fault {
  no_fault,
  // exchange
  no_block_barrier, no_second_block_barrier, no_warp_barrier, unwritten_shared_memory,
  exit_before_barrier, exit_before_shuffle, divergent_warp, crossed_barriers, wide_shuffle,
  load_past_buffer, store_before_buffer, null_load, load_past_shared, store_before_shared,
  misaligned_global_vector, misaligned_shared_vector, swap_past_buffer,
  // stage
  no_copy_wait, short_copy_wait, no_copy_commit, no_barrier_after_copies, exit_with_copy,
  misaligned_copy_source, misaligned_copy_destination, copy_past_buffer, copy_to_global,
  store_over_copy, misaligned_ldmatrix, exit_before_ldmatrix,
  // multiply
  no_initialization, no_fence_after_initialization, no_fence_after_stores, no_fence_before_tma,
  too_few_bytes_expected, too_many_bytes_expected, extra_arrival, wrong_parity, no_full_wait,
  no_empty_wait, early_release, store_over_wgmma, overwritten_mbarrier, unaligned_tiles,
  misaligned_corner, exit_with_tma, no_wgmma_fence, no_second_wgmma_fence, no_wgmma_commit,
  no_wgmma_wait, sums_read_early, sums_written_early, idle_warp, lanes_disagree,
  descriptor_past_shared, descriptor_base_offset, greedy_claim, claim_lowers, odd_register_count,
};
// clang-format on

// For two rounds, reverses the block's 128 values, and then exchanges them between neighbours
// twice: through shared memory, and by a shuffle.
OAR_KERNEL(128, 1) exchange(float *in, float *out, u8 *scratch, u64 *error, u64 fault) {
  float *across = (float *)shared_memory(), *within = across + 128, four[4];
  const u32 thread = thread_index();
  load_vector(four, in + (fault == misaligned_global_vector ? 2 : 0));
  load_vector(four, across + (fault == misaligned_shared_vector ? 2 : 0));
  compare_and_swap(error + (fault == swap_past_buffer), 1, 0);
  if (fault == exit_before_barrier && thread >= 96)
    return;
  for (u32 round = 0; round < 2; ++round) {
    const u32 index = 128 * round + thread;
    const float value =
        load(fault == null_load ? nullptr : in + index + (fault == load_past_buffer));
    if (fault != unwritten_shared_memory || thread != 5)
      store(across + thread - (fault == store_before_shared), value);
    if (fault == crossed_barriers && thread == 3)
      warp_barrier();
    if (fault != no_block_barrier)
      block_barrier();
    store(within + thread, load(across + (127 - thread)));
    if (fault != no_warp_barrier)
      warp_barrier();
    const float swapped = load(within + (thread ^ 1) + (fault == load_past_shared));
    if (fault == exit_before_shuffle && thread == 70)
      return;
    if (fault == divergent_warp && thread % 2)
      warp_barrier();
    const float result = shuffle_xor(swapped, fault == wide_shuffle ? 32 : 1);
    store(out + index - (fault == store_before_buffer), result);
    if (fault != no_second_block_barrier)
      block_barrier();
  }
}

// Copies two groups of 64 chunks, and hands on those of the other warp through ldmatrix.
OAR_KERNEL(64, 1) stage(u32 *in, u32 *out, u8 *scratch, u64 *error, u64 fault) {
  u32 *staged = fault == copy_to_global ? out : (u32 *)shared_memory(), words[4];
  const u32 mine = 4 * thread_index(), theirs = 4 * (thread_index() ^ 32);
  for (u32 first = 0; first < 512; first += 256) {
    copy_async(staged + first + mine + (fault == misaligned_copy_destination),
               in + first + mine + (fault == misaligned_copy_source) +
                   4 * (fault == copy_past_buffer),
               true);
    if (fault != no_copy_commit)
      copy_async_commit();
  }
  if (fault == store_over_copy)
    store(staged + mine + 1, 0u);
  if (fault == exit_with_copy)
    return;
  if (fault == short_copy_wait)
    copy_async_wait<1>();
  else if (fault != no_copy_wait)
    copy_async_wait<0>();
  if (fault != no_barrier_after_copies)
    block_barrier();
  if (fault == exit_before_ldmatrix && thread_index() == 9)
    return;
  for (u32 first = 0; first < 512; first += 256) {
    load_matrices<false>(words, staged + first + theirs + 2 * (fault == misaligned_ldmatrix));
    for (u32 matrix = 0; matrix < 4; ++matrix)
      store(out + first + theirs / 128 * 128 + 32 * matrix + thread_index() % 32, words[matrix]);
  }
}

constexpr u32 TILE_BYTES = 64 * 128, STEPS = 6;

struct Pipeline {
  // Two stages of A, and a B of all ones.
  u8 *tiles, *ones;
  u64 *full, *empty;
  u64 fault;

  OAR_METHOD void produce(const TensorMap *map) {
    const u32 expected = fault == too_few_bytes_expected    ? TILE_BYTES - 16
                         : fault == too_many_bytes_expected ? TILE_BYTES + 16
                                                            : TILE_BYTES;
    for (u32 step = 0; step < STEPS + (fault == exit_with_tma); ++step) {
      const u32 slot = step % 2;
      if (fault != no_empty_wait)
        mbarrier_wait(empty + slot, step / 2 % 2 ^ (fault != wrong_parity));
      if (fault == no_fence_before_tma)
        store(tiles, (u8)0);
      mbarrier_arrive_expecting(full + slot, expected);
      if (fault == extra_arrival)
        mbarrier_arrive(full + slot);
      tma_load(tiles + slot * TILE_BYTES, map, full + slot,
               64 * step + (fault == misaligned_corner), 0, 0, 0);
    }
  }

  OAR_METHOD void multiply_step(float (&sums)[32], u32 slot) {
    for (u32 slice = 0; slice < 4; ++slice) {
      u64 a = tile_descriptor<Major::k>(shared_address(tiles + slot * TILE_BYTES), slice);
      a += fault == lanes_disagree && thread_index() % 32 == 7 ? 2 : 0;
      a += fault == descriptor_past_shared ? 4096 : 0;
      a += (u64)(fault == descriptor_base_offset) << 49;
      if (fault != idle_warp || thread_index() < 224)
        wgmma<Factor::bf16, Major::k, Major::k>(
            sums, a, tile_descriptor<Major::k>(shared_address(ones), slice), true);
    }
    if (fault != no_wgmma_commit)
      wgmma_commit();
  }

  OAR_METHOD void consume(float *out) {
    float sums[32] = {};
    const bool speaks_for_warp = thread_index() % 32 == 0;
    for (u32 step = 0; step < STEPS; ++step) {
      const u32 slot = step % 2;
      if (fault != no_full_wait || step == 0)
        mbarrier_wait(full + slot, step / 2 % 2);
      if (fault != no_wgmma_fence && (fault != no_second_wgmma_fence || step == 0))
        wgmma_fence();
      multiply_step(sums, slot);
      if (fault == store_over_wgmma)
        store(ones, (u8)0);
      if (fault == no_second_wgmma_fence)
        wgmma_wait<0>();
      wgmma_wait<1>();
      if (fault == early_release ? speaks_for_warp : speaks_for_warp && step > 0)
        mbarrier_arrive(empty + (fault == early_release ? slot : 1 - slot));
    }
    if (fault == sums_written_early)
      sums[5] = 0;
    if (fault != no_wgmma_wait && fault != sums_read_early)
      wgmma_wait<0>();
    store_vector(out + 32 * (thread_index() - 128), sums);
    if (fault == sums_read_early)
      wgmma_wait<0>();
  }
};

// Sums the rows of a 64x384 matrix. One warpgroup fetches it, and the other multiplies.
OAR_KERNEL(256, 2)
multiply(u16 *in, float *out, u8 *scratch, u64 *error, OAR_BY_VALUE TensorMap map, u64 fault) {
  u8 *tiles = fault == unaligned_tiles ? shared_memory() : first_tile();
  u64 *full = (u64 *)(tiles + 3 * TILE_BYTES);
  Pipeline pipeline = {tiles, tiles + 2 * TILE_BYTES, full, full + 2, fault};
  const u32 thread = thread_index();
  for (u32 index = thread; index < TILE_BYTES / 2; index += 256)
    store((u16 *)pipeline.ones + index, bf16_from_f32(1));
  if (fault != no_fence_after_stores)
    async_proxy_fence();
  if (thread == 0 && fault != no_initialization) {
    for (u32 slot = 0; slot < 2; ++slot) {
      mbarrier_init(pipeline.full + slot, 1);
      mbarrier_init(pipeline.empty + slot, 4);
    }
    if (fault == overwritten_mbarrier)
      store(full, 0ull);
    if (fault != no_fence_after_initialization)
      async_proxy_fence();
  }
  block_barrier();

  // Two such blocks share a multiprocessor, so each thread starts with 128 registers.
  if (thread < 128) {
    release_registers<40>();
    if (thread == 0)
      pipeline.produce(&map);
    return;
  }
  if (fault == greedy_claim)
    claim_registers<224>();
  else if (fault == claim_lowers)
    claim_registers<120>();
  else if (fault == odd_register_count)
    claim_registers<204>();
  else
    claim_registers<216>();
  pipeline.consume(out);
}

// With fewer than 128 threads its warpgroup is not whole.
OAR_KERNEL(128, 1) fence_only(u8 *scratch, u64 *error) { wgmma_fence(); }

// It changes a factor in its registers, before the wait or after it.
OAR_KERNEL(128, 1) reuse_factors(u8 *scratch, u64 *error, u64 is_early) {
  float sums[32] = {};
  u32 factors[4] = {};
  wgmma_fence();
  wgmma_from_registers<Factor::bf16, Major::k>(
      sums, factors, tile_descriptor<Major::k>(shared_address(first_tile()), 0));
  wgmma_commit();
  factors[3] += is_early;
  wgmma_wait<0>();
  ++factors[3];
}

// Lists the threads in the order in which they start.
OAR_KERNEL(128, 1) note_order(u32 *order, u64 *count, u8 *scratch, u64 *error) {
  const u64 place = load(count);
  store(count, place + 1);
  store(order + place, thread_index());
}
