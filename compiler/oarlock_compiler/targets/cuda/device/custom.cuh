// What a user's CUDA sees. A device launches a line of blocks, each a line of threads, so the
// built-in variables are computed. On the host, the part of CUDA that simt offers is defined too.

typedef i8 int8_t;
typedef u8 uint8_t;
typedef i16 int16_t;
typedef u16 uint16_t;
typedef i32 int32_t;
typedef u32 uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;

#ifdef OAR_ON_HOST

typedef unsigned long size_t;

#define __device__
#define __host__
#define __constant__ static const
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// A block runs to its end on one thread of the host.
#define __shared__ thread_local

#define OAR_VECTORS(name, T)                                                                       \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                               \
  struct name##3 { T x, y, z; };                                                                   \
  struct alignas(16) name##4 { T x, y, z, w; };                                                    \
  OAR_DEVICE name##2 make_##name##2(T x, T y) { return {x, y}; }                                   \
  OAR_DEVICE name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                           \
  OAR_DEVICE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
OAR_VECTORS(float, float)
OAR_VECTORS(int, int)
OAR_VECTORS(uint, unsigned)

extern "C" {
double exp(double), exp2(double), expm1(double), log(double), log2(double), log1p(double);
float expf(float), expm1f(float), logf(float), log2f(float), log1pf(float);
double sin(double), cos(double), tan(double), tanh(double), erf(double), atan2(double, double);
float sinf(float), cosf(float), tanf(float), tanhf(float), erff(float), atan2f(float, float);
double ceil(double), round(double), trunc(double), pow(double, double), fmod(double, double);
float ceilf(float), roundf(float), truncf(float), powf(float, float), fmodf(float, float);
double fmin(double, double), fmax(double, double);
float fminf(float, float), fmaxf(float, float);
}

#define __expf expf
#define __logf logf
OAR_DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
OAR_DEVICE float __int_as_float(int bits) { return bit_cast<float>(bits); }
OAR_DEVICE float __uint_as_float(u32 bits) { return bit_cast<float>(bits); }
OAR_DEVICE int __float_as_int(float x) { return bit_cast<int>(x); }
OAR_DEVICE u32 __float_as_uint(float x) { return bit_cast<u32>(x); }
template <class A, class B> OAR_DEVICE auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> OAR_DEVICE auto max(A a, B b) { return b > a || a != a ? b : a; }
template <class T> OAR_DEVICE T __ldg(const T *address) { return *address; }

template <class T, class U> OAR_DEVICE T atomicAdd(T *address, U term) {
  T old = *address, sum;
  do
    sum = old + (T)term;
  while (!__atomic_compare_exchange(address, &old, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}

namespace emulator {
[[noreturn]] void violation(const char *format, ...);
}

constexpr int warpSize = 32;

namespace custom {

thread_local u32 block, arrivals;
thread_local bool is_leaving;

// A launch has few blocks here, and each runs several of the user's, with a barrier between.
OAR_DEVICE void meet(u32 threads, bool leaves) {
  if (arrivals++ % threads == 0)
    is_leaving = leaves;
  else if (is_leaving != leaves)
    emulator::violation("some threads return while others wait at __syncthreads");
  block_barrier();
}

OAR_DEVICE void begin(u32 number) {
  block = number;
  arrivals = 0;
  block_barrier();
}

OAR_DEVICE u32 block_number() { return block; }
OAR_DEVICE void leave(u32 threads) { meet(threads, true); }

template <class T> OAR_DEVICE T from_lane(u32 mask, T value, u32 lane) {
  if (mask != ~0u)
    emulator::violation("simt has shuffles only of whole warps, with the mask 0xffffffff");
  const u32 own = thread_index() % warpSize;
  return shuffle_xor(value, lane < warpSize ? own ^ lane : 0);
}

} // namespace custom

#define __syncthreads() ::custom::meet(OarLaunch::THREADS, false)
OAR_DEVICE void __syncwarp() { warp_barrier(); }

template <class T> OAR_DEVICE T __shfl_sync(u32 mask, T value, u32 lane) {
  return custom::from_lane(mask, value, lane % warpSize);
}
template <class T> OAR_DEVICE T __shfl_xor_sync(u32 mask, T value, u32 bits) {
  return custom::from_lane(mask, value, thread_index() % warpSize ^ bits);
}
template <class T> OAR_DEVICE T __shfl_down_sync(u32 mask, T value, u32 delta) {
  return custom::from_lane(mask, value, thread_index() % warpSize + delta);
}
template <class T> OAR_DEVICE T __shfl_up_sync(u32 mask, T value, u32 delta) {
  return custom::from_lane(mask, value, thread_index() % warpSize - delta);
}

#else

// A GPU's launch has a block for each of the user's.
namespace custom {
OAR_DEVICE void begin(u32) {}
OAR_DEVICE u32 block_number() { return block_index(); }
OAR_DEVICE void leave(u32) {}
} // namespace custom

#endif

namespace custom {

// Every thread writes the same sizes before it reads them.
__shared__ uint3 grid;

template <u32 X, u32 Y, u32 Z, bool HAS_FLAT_GRID> struct Launch {
  static constexpr u32 THREADS = X * Y * Z;
#ifdef OAR_ON_HOST
  static constexpr bool STORES_GRID = true;
#else
  static constexpr bool STORES_GRID = !HAS_FLAT_GRID;
#endif

  OAR_DEVICE void enter(u32 block, u32 x, u32 y, u32 z) {
    if (STORES_GRID)
      grid = {x, y, z};
    begin(block);
  }
  OAR_DEVICE uint3 unflatten(u32 number, uint3 sizes) {
    return {number % sizes.x, number / sizes.x % sizes.y, number / sizes.x / sizes.y};
  }
  OAR_DEVICE uint3 block_sizes() { return {X, Y, Z}; }
  OAR_DEVICE uint3 grid_sizes() { return STORES_GRID ? grid : uint3{block_count(), 1, 1}; }
  OAR_DEVICE uint3 thread_place() {
    return Y * Z == 1 ? uint3{thread_index(), 0, 0} : unflatten(thread_index(), block_sizes());
  }
  OAR_DEVICE uint3 block_place() {
    return HAS_FLAT_GRID ? uint3{block_number(), 0, 0} : unflatten(block_number(), grid);
  }
};

} // namespace custom

#define threadIdx OarLaunch::thread_place()
#define blockIdx OarLaunch::block_place()
#define blockDim OarLaunch::block_sizes()
#define gridDim OarLaunch::grid_sizes()
#undef __global__
#define __global__ __device__
#undef __launch_bounds__
#define __launch_bounds__(...)
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
