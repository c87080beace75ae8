// The primitives, for a GPU. All inline PTX is here; host/primitives.h has their other form.

// No program uses every primitive.
#pragma nv_diag_suppress declared_but_not_referenced

#define OAR_DEVICE static __device__ __forceinline__
#define OAR_METHOD __device__ __forceinline__
#define OAR_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define OAR_BY_VALUE const __grid_constant__
#define OAR_UNROLL _Pragma("unroll")
#define OAR_ROLLED _Pragma("unroll 1")

// Threads

OAR_DEVICE u32 thread_index() { return threadIdx.x; }
OAR_DEVICE u32 block_index() { return blockIdx.x; }
OAR_DEVICE u32 block_count() { return gridDim.x; }
OAR_DEVICE void block_barrier() { __syncthreads(); }
OAR_DEVICE void warp_barrier() { __syncwarp(); }

// The value of the lane whose number differs by `bits`. The whole warp takes part.
template <class T> OAR_DEVICE T shuffle_xor(T value, u32 bits) {
  return (T)__shfl_xor_sync(~0u, value, bits);
}

// A bit for each of the 32 lanes in which the condition holds. The whole warp takes part.
OAR_DEVICE u32 warp_ballot(bool condition) { return __ballot_sync(~0u, condition); }

// Numbers

template <class To, class From> OAR_DEVICE To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

OAR_DEVICE float f32_from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

OAR_DEVICE u16 f16_from_f32(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

OAR_DEVICE u16 bf16_from_f32(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Two 16-bit factors in one word.
template <Factor F> OAR_DEVICE u32 narrow_pair(float low, float high) {
  u32 bits;
  if constexpr (F == Factor::bf16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// Of two pairs of 16-bit factors, rounded to nearest even.
template <Factor F> OAR_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  constexpr u32 MINUS_ZEROS = 0x80008000;
  u32 bits;
  if constexpr (F == Factor::bf16)
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(a), "r"(b), "r"(MINUS_ZEROS));
  else
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(bits) : "r"(a), "r"(b));
  return bits;
}

// Each hexadecimal digit of `picks` names one of the eight bytes of `low` and `high`.
OAR_DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) { return __byte_perm(low, high, picks); }

// Not on sm_80. It rounds to nearest even and saturates, and every NaN becomes 0x7f.
OAR_DEVICE u16 e4m3_pair_from_f32(float low, float high) {
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}

// Not on sm_80.
OAR_DEVICE u32 f16_pair_from_e4m3(u16 codes) {
  u32 bits;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(codes));
  return bits;
}

// Within 2 units in the last place, and 0 in place of a subnormal.
OAR_DEVICE float power_of_two(float exponent) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
  return value;
}

// If one is NaN, the other.
OAR_DEVICE float larger(float a, float b) { return fmaxf(a, b); }

// Of a word that is not 0.
OAR_DEVICE u32 highest_bit(u32 word) { return 31 - __clz(word); }

// The same number. What comes from it is computed here, and holds no registers through a loop.
OAR_DEVICE u32 afresh(u32 number) {
  asm volatile("" : "+r"(number));
  return number;
}

// Kernels also call fma, sqrt, floor, rint, fabs and copysign, with an `f` after them for floats.

// Global and shared memory

// Aligned to 16 bytes.
OAR_DEVICE u8 *shared_memory() {
  extern __shared__ __align__(16) u8 memory[];
  return memory;
}

// The number by which instructions and descriptors name a place in shared memory.
OAR_DEVICE u32 shared_address(const void *pointer) {
  return (u32)__cvta_generic_to_shared(pointer);
}

template <class T> OAR_DEVICE T load(const T *address) { return *address; }
template <class T> OAR_DEVICE void store(T *address, T value) { *address = value; }

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T lanes[N];
};

// The address is aligned to the size of the vector, or to 16 bytes if that is less.
template <class T, int N> OAR_DEVICE void load_vector(T (&lanes)[N], const T *address) {
  const Vector<T, N> vector = *(const Vector<T, N> *)address;
  OAR_UNROLL
  for (int i = 0; i < N; ++i)
    lanes[i] = vector.lanes[i];
}

template <class T, int N> OAR_DEVICE void store_vector(T *address, const T (&lanes)[N]) {
  Vector<T, N> vector;
  OAR_UNROLL
  for (int i = 0; i < N; ++i)
    vector.lanes[i] = lanes[i];
  *(Vector<T, N> *)address = vector;
}

// Returns the old value.
OAR_DEVICE u64 compare_and_swap(u64 *address, u64 expected, u64 value) {
  return atomicCAS(address, expected, value);
}

// sm_80: asynchronous copies and mma.sync

// Copies 16 aligned bytes, or writes zeros and reads nothing.
OAR_DEVICE void copy_async(void *shared, const void *global, bool is_inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(is_inside ? 16 : 0)
               : "memory");
}

OAR_DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are in flight.
template <int PENDING> OAR_DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane 8*i + j gives the address of row j of matrix i.
template <bool TRANSPOSED> OAR_DEVICE void load_matrices(u32 (&words)[4], const void *row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

#define OAR_MMA(form, kind)                                                                        \
  asm volatile("mma.sync.aligned." form                                                            \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
               : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// Adds to a warp's 16x8 sums the products over 32 bytes of each row and column. sm_80 has no FP8.
// `G` is the right factor's type, and only the two FP8 types mix.
template <Factor F, Factor G = F>
OAR_DEVICE void mma(Sum<F> (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(F == G || (IS_FP8<F> && IS_FP8<G>), "there is no such instruction");
  static_assert(F != Factor::e2m1, "4-bit factors need scales");
  if constexpr (F == Factor::bf16)
    OAR_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (F == Factor::f16)
    OAR_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (F == Factor::tf32)
    OAR_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else if constexpr (F == Factor::e4m3 && G == Factor::e5m2)
    OAR_MMA("m16n8k32.row.col.f32.e4m3.e5m2.f32", "+f");
  else if constexpr (F == Factor::e5m2 && G == Factor::e4m3)
    OAR_MMA("m16n8k32.row.col.f32.e5m2.e4m3.f32", "+f");
  else if constexpr (F == Factor::e4m3)
    OAR_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  else if constexpr (F == Factor::e5m2)
    OAR_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f");
  else
    OAR_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

// sm_120a: mma.sync with scales

#define OAR_MMA_WITH_SCALES(shape, kind, vector, types)                                            \
  asm volatile("mma.sync.aligned." shape ".row.col.kind::" kind ".block_scale.scale_vec::" vector  \
               "." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, "       \
               "%10, {0, 0}, %11, {0, 0};"                                                         \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales),      \
                 "r"(b_scales))

// As `mma`. E4M3 factors have an E8M0 scale in the low byte, and E2M1 factors four E4M3 scales.
// Lane 4*i gives those of row and column i, and lane 4*i + 1 those of row i + 8.
template <Factor F>
OAR_DEVICE void mma_with_scales(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales,
                                u32 b_scales) {
  static_assert(F == Factor::e4m3 || F == Factor::e2m1, "there is no such instruction here");
  if constexpr (F == Factor::e4m3)
    OAR_MMA_WITH_SCALES("m16n8k32", "mxf8f6f4", "1X", "f32.e4m3.e4m3.f32.ue8m0");
  else
    OAR_MMA_WITH_SCALES("m16n8k64", "mxf4nvf4", "4X", "f32.e2m1.e2m1.f32.ue4m3");
}
