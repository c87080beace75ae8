// A small, correct kernel for each primitive; primitive_checks.py says what each must give.
// They move registers and shared memory as raw words, so that no layout is written down here.

constexpr u32 ALIGNMENT = 1024;

OAR_DEVICE u8 *aligned_shared() {
  return shared_memory() + (-shared_address(shared_memory())) % ALIGNMENT;
}

OAR_DEVICE void copy_words(u32 *to, const u32 *from, u32 count, u32 threads) {
  for (u32 index = thread_index(); index < count; index += threads)
    store(to + index, load(from + index));
}

OAR_KERNEL(96, 1) check_indices(u32 *out, u8 *scratch, u64 *error) {
  u32 *mine = out + 3 * (block_index() * 96 + thread_index());
  store(mine, thread_index());
  store(mine + 1, block_index());
  store(mine + 2, block_count());
}

// Reverses the block's values, and then those of each 32 threads.
OAR_KERNEL(128, 1) check_barriers(u32 *in, u32 *out, u8 *scratch, u64 *error) {
  u32 *first = (u32 *)shared_memory(), *second = first + 128;
  const u32 thread = thread_index(), index = block_index() * 128 + thread;
  store(first + thread, load(in + index));
  block_barrier();
  store(second + thread, load(first + (127 - thread)));
  warp_barrier();
  store(out + index, load(second + (thread ^ 31)));
}

OAR_KERNEL(128, 1) check_shuffle(u64 *in, u64 *out, u8 *scratch, u64 *error, u64 bits) {
  const u64 value = load(in + thread_index());
  u64 *mine = out + 7 * thread_index();
  store(mine, (u64)shuffle_xor((bool)(value & 1), bits));
  store(mine + 1, (u64)shuffle_xor((u8)value, bits));
  store(mine + 2, (u64)shuffle_xor((u16)value, bits));
  store(mine + 3, (u64)shuffle_xor((u32)value, bits));
  store(mine + 4, shuffle_xor(value, bits));
  store(mine + 5, (u64)bit_cast<u32>(shuffle_xor(bit_cast<float>((u32)value), bits)));
  store(mine + 6, bit_cast<u64>(shuffle_xor(bit_cast<double>(value), bits)));
}

OAR_KERNEL(128, 1) check_ballot(u32 *in, u32 *out, u8 *scratch, u64 *error) {
  const u32 value = load(in + thread_index());
  const u32 results[2] = {warp_ballot(value & 1), highest_bit(afresh(value))};
  store_vector(out + 2 * thread_index(), results);
}

// A power is approximate, so it is rounded to 16 bits. No exact one may be near a tie.
OAR_KERNEL(256, 1) check_softmax_steps(float *in, u32 *out, u8 *scratch, u64 *error) {
  const float x = load(in + 2 * thread_index()), y = load(in + 2 * thread_index() + 1);
  const u32 results[4] = {narrow_pair<Factor::bf16>(x, y), narrow_pair<Factor::f16>(x, y),
                          bit_cast<u32>(larger(x, y)), bf16_from_f32(power_of_two(x))};
  store_vector(out + 4 * thread_index(), results);
}

OAR_KERNEL(256, 1) check_widening(u16 *in, float *out, u8 *scratch, u64 *error) {
  const u32 index = block_index() * 256 + thread_index();
  store(out + index, f32_from_f16(load(in + index)));
}

OAR_KERNEL(256, 1) check_narrowing(float *in, u16 *f16, u16 *bf16, u8 *scratch, u64 *error) {
  const u32 index = block_index() * 256 + thread_index();
  store(f16 + index, f16_from_f32(load(in + index)));
  store(bf16 + index, bf16_from_f32(load(in + index)));
}

OAR_KERNEL(64, 1) check_math_f32(float *in, float *out, u8 *scratch, u64 *error) {
  const float *mine = in + 3 * thread_index();
  const float x = load(mine), y = load(mine + 1), z = load(mine + 2);
  const float results[8] = {fmaf(x, y, z), x * y + z, x / y,    sqrtf(x),
                            floorf(x),     rintf(x),  fabsf(x), copysignf(x, y)};
  store_vector(out + 8 * thread_index(), results);
}

OAR_KERNEL(64, 1) check_math_f64(double *in, double *out, u8 *scratch, u64 *error) {
  const double *mine = in + 3 * thread_index();
  const double x = load(mine), y = load(mine + 1), z = load(mine + 2);
  const double results[8] = {fma(x, y, z), x * y + z, x / y,   sqrt(x),
                             floor(x),     rint(x),   fabs(x), copysign(x, y)};
  store_vector(out + 8 * thread_index(), results);
}

// Reverses the lanes of each vector, on its way through shared memory.
template <class T, int N> OAR_DEVICE void reverse_lanes(const u8 *in, u8 *out) {
  T lanes[N], reversed[N];
  T *staged = (T *)(shared_memory() + 32 * thread_index());
  load_vector(lanes, (const T *)in + N * thread_index());
  store_vector(staged, lanes);
  load_vector(lanes, staged);
  for (int lane = 0; lane < N; ++lane)
    reversed[lane] = lanes[N - 1 - lane];
  store_vector((T *)out + N * thread_index(), reversed);
}

OAR_KERNEL(32, 1) check_vectors(u8 *in, u8 *out, u8 *scratch, u64 *error) {
  reverse_lanes<u8, 2>(in, out);
  reverse_lanes<u8, 16>(in, out + 1024);
  reverse_lanes<u16, 4>(in, out + 2048);
  reverse_lanes<u32, 4>(in, out + 3072);
  reverse_lanes<u64, 4>(in, out + 4096);
}

OAR_KERNEL(64, 1) check_compare_and_swap(u64 *total, u8 *scratch, u64 *error) {
  const u64 mine = block_index() * 64 + thread_index() + 1;
  u64 expected = 0, found;
  while ((found = compare_and_swap(total, expected, expected + mine)) != expected)
    expected = found;
}

// Three groups of copies, each read as soon as it may be. Every third thread's are zeros.
OAR_KERNEL(64, 1) check_copy_async(u32 *in, u32 *out, u8 *scratch, u64 *error) {
  u32 *staged = (u32 *)shared_memory();
  for (u32 group = 0; group < 3; ++group) {
    const u32 index = 256 * group + 4 * thread_index();
    copy_async(staged + index, in + index, thread_index() % 3 != 0);
    copy_async_commit();
  }
  const auto hand_on = [&](u32 group) {
    block_barrier();
    copy_words(out + 256 * group, staged + 256 * group, 256, 64);
  };
  copy_async_wait<2>();
  hand_on(0);
  copy_async_wait<1>();
  hand_on(1);
  copy_async_wait<0>();
  hand_on(2);
}

// `rows` has the chunk of the image that each lane names.
OAR_KERNEL(32, 1)
check_ldmatrix(u32 *image, u32 *rows, u32 *straight, u32 *transposed, u8 *scratch, u64 *error) {
  copy_words((u32 *)shared_memory(), image, 128, 32);
  warp_barrier();
  const u8 *row = shared_memory() + 16 * load(rows + thread_index());
  u32 words[4];
  load_matrices<false>(words, row);
  store_vector(straight + 4 * thread_index(), words);
  load_matrices<true>(words, row);
  store_vector(transposed + 4 * thread_index(), words);
}

#if defined(OAR_ON_HOST) || __CUDA_ARCH__ >= 900
constexpr bool HAS_FP8 = true;
#else
constexpr bool HAS_FP8 = false;
#endif

template <Factor F = Factor::bf16>
OAR_DEVICE void multiply_once(u64 factor, const u32 (&a)[4], const u32 (&b)[2], u32 *my_sums) {
  if (factor != (u64)F) {
    if constexpr (F < Factor::s8)
      multiply_once<Factor((u32)F + 1)>(factor, a, b, my_sums);
  } else if constexpr (HAS_FP8 || (F != Factor::e4m3 && F != Factor::e5m2)) {
    Sum<F> sums[4];
    load_vector(sums, (Sum<F> *)my_sums);
    mma<F>(sums, a, b[0], b[1]);
    store_vector((Sum<F> *)my_sums, sums);
  }
}

OAR_KERNEL(32, 1)
check_mma(u32 *a_words, u32 *b_words, u32 *all_sums, u8 *scratch, u64 *error, u64 factor) {
  u32 a[4], b[2];
  load_vector(a, a_words + 4 * thread_index());
  load_vector(b, b_words + 2 * thread_index());
  multiply_once(factor, a, b, all_sums + 4 * thread_index());
}

OAR_KERNEL(256, 1) check_pairs(u32 *in, u32 *out, u8 *scratch, u64 *error) {
  const u32 x = load(in + 2 * thread_index()), y = load(in + 2 * thread_index() + 1);
  store(out + 3 * thread_index(), multiply_pairs<Factor::bf16>(x, y));
  store(out + 3 * thread_index() + 1, multiply_pairs<Factor::f16>(x, y));
  store(out + 3 * thread_index() + 2, pick_bytes(x, y, 0x2750));
}

#if defined(OAR_ON_HOST) || defined(__CUDA_ARCH_FEAT_SM120_ALL)

OAR_KERNEL(32, 1)
check_mma_with_scales(u32 *a_words, u32 *b_words, float *all_sums, u32 *a_scales, u32 *b_scales,
                      u8 *scratch, u64 *error, u64 is_4_bit) {
  u32 a[4], b[2];
  float sums[4];
  load_vector(a, a_words + 4 * thread_index());
  load_vector(b, b_words + 2 * thread_index());
  load_vector(sums, all_sums + 4 * thread_index());
  const u32 of_a = load(a_scales + thread_index()), of_b = load(b_scales + thread_index());
  if (is_4_bit)
    mma_with_scales<Factor::e2m1>(sums, a, b[0], b[1], of_a, of_b);
  else
    mma_with_scales<Factor::e4m3>(sums, a, b[0], b[1], of_a, of_b);
  store_vector(all_sums + 4 * thread_index(), sums);
}

#endif

#if defined(OAR_ON_HOST) || __CUDA_ARCH__ >= 900

OAR_KERNEL(256, 1) check_e4m3(float *in, u16 *codes, u32 *halves, u8 *scratch, u64 *error) {
  const u32 index = block_index() * 256 + thread_index();
  const u16 pair = e4m3_pair_from_f32(load(in + 2 * index), load(in + 2 * index + 1));
  store(codes + index, pair);
  store(halves + index, f16_pair_from_e4m3(pair));
}

// One warp hands eight rows to another through a ring of two slots.
OAR_KERNEL(64, 1) check_mbarrier(u32 *in, u32 *out, u8 *scratch, u64 *error) {
  u64 *full = (u64 *)shared_memory(), *empty = full + 2;
  u32 *slots = (u32 *)(empty + 2);
  const u32 lane = thread_index() % 32;
  if (thread_index() < 4)
    mbarrier_init(full + thread_index(), 32);
  block_barrier();
  for (u32 row = 0; row < 8; ++row) {
    const u32 slot = row % 2, parity = row / 2 % 2;
    if (thread_index() < 32) {
      mbarrier_wait(empty + slot, parity ^ 1);
      store(slots + 32 * slot + lane, load(in + 32 * row + lane));
      mbarrier_arrive(full + slot);
    } else {
      mbarrier_wait(full + slot, parity);
      store(out + 32 * row + lane, load(slots + 32 * slot + (31 - lane)));
      mbarrier_arrive(empty + slot);
    }
  }
}

// Hands on a box as it lies in shared memory.
OAR_KERNEL(32, 1)
check_tma(u8 *tensor, u32 *image, u8 *scratch, u64 *error, OAR_BY_VALUE TensorMap map, u64 bytes,
          u64 x, u64 y, u64 z, u64 w) {
  u8 *box = aligned_shared();
  u64 *barrier = (u64 *)(box + bytes);
  if (thread_index() == 0) {
    mbarrier_init(barrier, 1);
    async_proxy_fence();
    mbarrier_arrive_expecting(barrier, bytes);
    tma_load(box, &map, barrier, (i32)x, (i32)y, (i32)z, (i32)w);
  }
  block_barrier();
  mbarrier_wait(barrier, 0);
  copy_words(image, (u32 *)box, bytes / 4, 32);
}

// The second and third warpgroups use the registers that the first gives up.
OAR_KERNEL(384, 1) check_register_counts(u32 *in, u32 *out, u8 *scratch, u64 *error) {
  if (thread_index() < 128) {
    release_registers<40>();
    return;
  }
  claim_registers<232>();
  constexpr u32 COUNT = 192;
  u32 values[COUNT];
  OAR_UNROLL
  for (u32 index = 0; index < COUNT; ++index)
    values[index] = load(in + 256 * index + (thread_index() - 128));
  OAR_UNROLL
  for (u32 index = 0; index < COUNT; ++index)
    store(out + 256 * index + (thread_index() - 128), values[COUNT - 1 - index]);
}

#endif

#if defined(OAR_ON_HOST) || defined(__CUDA_ARCH_FEAT_SM90_ALL)

constexpr u32 SLICES = 4;

// `descriptors` has A's and B's for each slice, counting from the start of the image.
template <int N, Factor F, Major A, Major B>
OAR_DEVICE void multiply_slices(const u64 *descriptors, float *all_sums, bool accumulates) {
  u64 named[2 * SLICES];
  Sum<F> sums[N];
  load_vector(named, descriptors);
  load_vector(sums, (Sum<F> *)all_sums + N * thread_index());
  OAR_UNROLL
  for (u32 index = 0; index < 2 * SLICES; ++index)
    named[index] += shared_address(aligned_shared()) >> 4;
  pin_registers(sums);
  wgmma_fence();
  OAR_UNROLL
  for (u32 slice = 0; slice < SLICES; ++slice) {
    wgmma<F, A, B>(sums, named[2 * slice], named[2 * slice + 1], accumulates || slice > 0);
    wgmma_commit();
  }
  wgmma_wait<1>();
  wgmma_wait<0>();
  pin_registers(sums);
  store_vector((Sum<F> *)all_sums + N * thread_index(), sums);
}

// `form` is 4 * the factor + 2 * A's major + B's major.
template <int N, u32 FORM = 0>
OAR_DEVICE void multiply_in_form(u64 form, const u64 *descriptors, float *sums, bool accumulates) {
  if (form == FORM)
    multiply_slices<N, Factor(FORM / 4), Major(FORM / 2 % 2), Major(FORM % 2)>(descriptors, sums,
                                                                               accumulates);
  else if constexpr (FORM < 4 * (u32)Factor::s8)
    multiply_in_form<N, FORM + (FORM < 4 * (u32)Factor::tf32 ? 1 : 4)>(form, descriptors, sums,
                                                                       accumulates);
}

OAR_KERNEL(128, 1)
check_wgmma(u32 *image, u64 *descriptors, float *sums, u8 *scratch, u64 *error, u64 image_bytes,
            u64 columns, u64 form, u64 accumulates) {
  copy_words((u32 *)aligned_shared(), image, image_bytes / 4, 128);
  async_proxy_fence();
  block_barrier();
  if (columns == 64)
    multiply_in_form<32>(form, descriptors, sums, accumulates);
  else if (columns == 128)
    multiply_in_form<64>(form, descriptors, sums, accumulates);
  else
    multiply_in_form<128>(form, descriptors, sums, accumulates);
}

// `form` is 2 * the factor + B's major.
template <int N, u32 FORM = 0>
OAR_DEVICE void multiply_registers(u64 form, const u64 *descriptors, const u32 *a_words,
                                   float *all_sums) {
  if (form != FORM) {
    if constexpr (FORM < 2 * (u32)Factor::s8)
      multiply_registers<N, FORM + (FORM < 2 * (u32)Factor::tf32 ? 1 : 2)>(form, descriptors,
                                                                           a_words, all_sums);
    return;
  }
  u64 named[SLICES];
  u32 a[SLICES][4];
  typedef Sum<Factor(FORM / 2)> T;
  T sums[N];
  load_vector(named, descriptors);
  load_vector(sums, (T *)all_sums + N * thread_index());
  OAR_UNROLL
  for (u32 slice = 0; slice < SLICES; ++slice) {
    named[slice] += shared_address(aligned_shared()) >> 4;
    load_vector(a[slice], a_words + 4 * (128 * slice + thread_index()));
    pin_registers(a[slice]);
  }
  pin_registers(sums);
  wgmma_fence();
  OAR_UNROLL
  for (u32 slice = 0; slice < SLICES; ++slice)
    wgmma_from_registers<Factor(FORM / 2), Major(FORM % 2)>(sums, a[slice], named[slice]);
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(sums);
  store_vector((T *)all_sums + N * thread_index(), sums);
}

OAR_KERNEL(128, 1)
check_wgmma_from_registers(u32 *image, u64 *descriptors, float *sums, u32 *a_words, u8 *scratch,
                           u64 *error, u64 columns, u64 form) {
  copy_words((u32 *)aligned_shared(), image, 32 * columns, 128);
  async_proxy_fence();
  block_barrier();
  if (columns == 64)
    multiply_registers<32>(form, descriptors, a_words, sums);
  else if (columns == 128)
    multiply_registers<64>(form, descriptors, a_words, sums);
  else
    multiply_registers<128>(form, descriptors, a_words, sums);
}

#endif
