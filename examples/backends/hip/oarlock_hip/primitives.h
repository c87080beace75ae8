// The primitives that the shared kernels call, in clang's builtins.

#define OAR_DEVICE static inline __attribute__((device, always_inline))
#define OAR_KERNEL(threads, blocks)                                                                \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
#define OAR_UNROLL _Pragma("unroll")

template <class To, class From> OAR_DEVICE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

OAR_DEVICE float f32_from_f16(u16 bits) { return bit_cast<_Float16>(bits); }
OAR_DEVICE u16 f16_from_f32(float value) { return bit_cast<u16>((_Float16)value); }
OAR_DEVICE u16 bf16_from_f32(float value) { return bit_cast<u16>((__bf16)value); }

#define OAR_MATH(name)                                                                             \
  template <class... T> OAR_DEVICE double name(T... x) { return __builtin_##name(x...); }          \
  template <class... T> OAR_DEVICE float name##f(T... x) { return __builtin_##name##f(x...); }
OAR_MATH(copysign)
OAR_MATH(fabs)
OAR_MATH(floor)
OAR_MATH(fma)
OAR_MATH(rint)
OAR_MATH(sqrt)

OAR_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
OAR_DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
OAR_DEVICE u32 block_count() {
  return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
}

OAR_DEVICE void block_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// The instruction moves a word at a time, and names a lane by four times its number.
template <class T> OAR_DEVICE T shuffle_xor(T value, u32 bits) {
  i32 words[(sizeof value + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof value);
  for (i32 &word : words)
    word = __builtin_amdgcn_ds_bpermute((thread_index() % 64 ^ bits) * 4, word);
  __builtin_memcpy(&value, words, sizeof value);
  return value;
}

OAR_DEVICE u8 *shared_memory() {
  extern __attribute__((shared, aligned(16))) u8 memory[];
  return memory;
}

template <class T> OAR_DEVICE T load(const T *address) { return *address; }
template <class T> OAR_DEVICE void store(T *address, T value) { *address = value; }

#define OAR_ALIGNED(address, bytes) __builtin_assume_aligned(address, bytes < 16 ? bytes : 16)
template <class T, int N> OAR_DEVICE void load_vector(T (&lanes)[N], const T *address) {
  __builtin_memcpy(lanes, OAR_ALIGNED(address, sizeof lanes), sizeof lanes);
}
template <class T, int N> OAR_DEVICE void store_vector(T *address, const T (&lanes)[N]) {
  __builtin_memcpy(OAR_ALIGNED(address, sizeof lanes), lanes, sizeof lanes);
}

OAR_DEVICE u64 compare_and_swap(u64 *address, u64 expected, u64 value) {
  __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
