// The primitives, for the host. device/primitives*.cuh has their other form, and says what each
// does. Every program parses this file, so it includes no standard header.
#pragma once

#include "emulator.h"

#define OAR_DEVICE static inline __attribute__((always_inline))
#define OAR_METHOD inline __attribute__((always_inline))
#define OAR_KERNEL(threads, blocks) extern "C" __attribute__((noinline)) void
#define OAR_BY_VALUE const
#define OAR_UNROLL
#define OAR_ROLLED

// Numbers

extern "C" {
double fma(double, double, double) noexcept, copysign(double, double) noexcept;
double sqrt(double) noexcept, floor(double) noexcept, rint(double) noexcept, fabs(double) noexcept;
float fmaf(float, float, float) noexcept, copysignf(float, float) noexcept;
float sqrtf(float) noexcept, floorf(float) noexcept, rintf(float) noexcept, fabsf(float) noexcept;
float exp2f(float) noexcept;
}

template <class To, class From> OAR_DEVICE To bit_cast(From value) {
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

OAR_DEVICE float f32_from_f16(u16 bits) {
#ifdef __x86_64__
  float value;
  asm("vcvtph2ps %1, %0" : "=x"(value) : "x"(bit_cast<float>((u32)bits)));
  return value;
#else
  return bit_cast<__fp16>(bits);
#endif
}

// Narrowing on a GPU turns every NaN into this one.
constexpr u16 NARROWED_NAN = 0x7fff;

OAR_DEVICE u16 f16_from_f32(float value) {
#ifdef __x86_64__
  float narrow;
  asm("vcvtps2ph $0, %1, %0" : "=x"(narrow) : "x"(value));
#else
  const __fp16 narrow = value;
#endif
  u16 bits;
  __builtin_memcpy(&bits, &narrow, sizeof bits);
  return value == value ? bits : NARROWED_NAN;
}

OAR_DEVICE u16 bf16_from_f32(float value) {
  const u32 bits = bit_cast<u32>(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : NARROWED_NAN;
}

template <Factor F> OAR_DEVICE u32 narrow_pair(float low, float high) {
  // The enumerators are not declared yet, and bf16 is the first.
  if constexpr (F == Factor{})
    return bf16_from_f32(low) | (u32)bf16_from_f32(high) << 16;
  else
    return f16_from_f32(low) | (u32)f16_from_f32(high) << 16;
}

template <Factor F> OAR_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  const auto wide = [](u16 bits) {
    return F == Factor{} ? bit_cast<float>((u32)bits << 16) : f32_from_f16(bits);
  };
  return narrow_pair<F>(wide(a) * wide(b), wide(a >> 16) * wide(b >> 16));
}

OAR_DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) {
  const auto pick = [&](u32 place) {
    return (u32)(u8)(((u64)high << 32 | low) >> (picks >> 4 * place & 7) * 8) << 8 * place;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

OAR_DEVICE u16 e4m3_pair_from_f32(float low, float high) {
  const auto code = [](float value) -> u32 {
    const float size = fabsf(value) < 448 ? fabsf(value) : 448;
    const u32 bits = bit_cast<u32>(size), sign = bit_cast<u32>(value) >> 31 << 7;
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return value != value ? 0x7f : sign | (size < 0x1p-6f ? (u32)rintf(size * 512) : normal);
  };
  return code(low) | code(high) << 8;
}

OAR_DEVICE u32 f16_pair_from_e4m3(u16 codes) {
  const auto half = [](u32 code) -> u32 {
    const float value = 256 * f32_from_f16((code & 0x80) << 8 | (code & 0x7f) << 7);
    return (code & 0x7f) == 0x7f ? NARROWED_NAN : f16_from_f32(value);
  };
  return half(codes) | half(codes >> 8) << 16;
}

OAR_DEVICE float power_of_two(float exponent) { return exponent < -126 ? 0 : exp2f(exponent); }
OAR_DEVICE float larger(float a, float b) { return a > b || b != b ? a : b; }
OAR_DEVICE u32 afresh(u32 number) { return number; }
OAR_DEVICE u32 highest_bit(u32 word) { return 31 - __builtin_clz(word); }

// Threads

OAR_DEVICE u32 thread_index() { return emulator::running().thread_index; }
OAR_DEVICE u32 block_index() { return emulator::running().block_index; }
OAR_DEVICE u32 block_count() { return emulator::running().block_count; }
OAR_DEVICE void block_barrier() { emulator::block_barrier(emulator::running()); }
OAR_DEVICE void warp_barrier() { emulator::warp_barrier(emulator::running()); }

template <class T> OAR_DEVICE T shuffle_xor(T value, u32 bits) {
  u64 word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  return bit_cast<T>(emulator::shuffle_xor(emulator::running(), word, bits));
}

OAR_DEVICE u32 warp_ballot(bool condition) {
  return emulator::warp_ballot(emulator::running(), condition);
}

// Global and shared memory

OAR_DEVICE u8 *shared_memory() { return emulator::running().shared; }

OAR_DEVICE u32 shared_address(const void *pointer) {
  return (u64)pointer - (u64)shared_memory() + emulator::FIRST_SHARED_ADDRESS;
}

namespace emulator {

// One comparison passes a load from shared memory: the rotation makes a misaligned offset huge.
template <u32 BYTES> OAR_DEVICE void check_load(const void *address) {
  static_assert(BYTES % 16 == 0 || (BYTES & (BYTES - 1)) == 0, "no vector has this size");
  Running &state = running();
  if constexpr (BYTES <= 16) {
    constexpr u32 shift = __builtin_ctz(BYTES);
    const u64 offset = (u64)address - (u64)state.shared;
    if (__builtin_expect((offset >> shift | offset << (-shift & 63)) < state.shared_pieces[shift],
                         true))
      return;
  }
  check_load(state, address, BYTES);
}

} // namespace emulator

template <class T> OAR_DEVICE T load(const T *address) {
  emulator::check_load<sizeof(T)>(address);
  return *address;
}

template <class T> OAR_DEVICE void store(T *address, T value) {
  emulator::check_store(emulator::running(), address, sizeof(T));
  *address = value;
}

template <class T, int N> OAR_DEVICE void load_vector(T (&lanes)[N], const T *address) {
  emulator::check_load<sizeof lanes>(address);
  __builtin_memcpy(lanes, address, sizeof lanes);
}

template <class T, int N> OAR_DEVICE void store_vector(T *address, const T (&lanes)[N]) {
  emulator::check_store(emulator::running(), address, sizeof lanes);
  __builtin_memcpy(address, lanes, sizeof lanes);
}

OAR_DEVICE u64 compare_and_swap(u64 *address, u64 expected, u64 value) {
  emulator::check_store(emulator::running(), address, sizeof value);
  __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

// sm_80

OAR_DEVICE void copy_async(void *shared, const void *global, bool is_inside) {
  emulator::copy_async(emulator::running(), shared, global, is_inside);
}

OAR_DEVICE void copy_async_commit() { emulator::copy_async_commit(emulator::running()); }

template <int PENDING> OAR_DEVICE void copy_async_wait() {
  emulator::copy_async_wait(emulator::running(), PENDING);
}

template <bool TRANSPOSED> OAR_DEVICE void load_matrices(u32 (&words)[4], const void *row) {
  emulator::load_matrices(emulator::running(), words, row, TRANSPOSED);
}

template <Factor F, Factor G = F, class T>
OAR_DEVICE void mma(T (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  emulator::mma(emulator::running(), F, G, (float *)sums, a, b0, b1);
}

// sm_120a

template <Factor F>
OAR_DEVICE void mma_with_scales(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales,
                                u32 b_scales) {
  emulator::mma_with_scales(emulator::running(), F, sums, a, b0, b1, a_scales, b_scales);
}

// sm_90a

OAR_DEVICE void mbarrier_init(u64 *barrier, u32 arrivals) {
  emulator::mbarrier_init(emulator::running(), barrier, arrivals);
}

OAR_DEVICE void mbarrier_arrive(u64 *barrier) {
  emulator::mbarrier_arrive(emulator::running(), barrier, 0);
}

OAR_DEVICE void mbarrier_arrive_expecting(u64 *barrier, u32 bytes) {
  emulator::mbarrier_arrive(emulator::running(), barrier, bytes);
}

OAR_DEVICE void mbarrier_wait(u64 *barrier, u32 parity) {
  emulator::mbarrier_wait(emulator::running(), barrier, parity);
}

OAR_DEVICE void async_proxy_fence() { emulator::async_proxy_fence(emulator::running()); }

OAR_DEVICE void tma_load(void *shared, const TensorMap *map, u64 *barrier, i32 x, i32 y, i32 z,
                         i32 w) {
  emulator::tma_load(emulator::running(), shared, map, barrier, {x, y, z, w});
}

template <int COUNT> OAR_DEVICE void release_registers() {
  emulator::set_register_count(emulator::running(), COUNT, false);
}

template <int COUNT> OAR_DEVICE void claim_registers() {
  emulator::set_register_count(emulator::running(), COUNT, true);
}

OAR_DEVICE void wgmma_fence() { emulator::wgmma_fence(emulator::running()); }
OAR_DEVICE void wgmma_commit() { emulator::wgmma_commit(emulator::running()); }

template <int PENDING> OAR_DEVICE void wgmma_wait() {
  emulator::wgmma_wait(emulator::running(), PENDING);
}

template <int N> OAR_DEVICE void pin_registers(float (&)[N]) {}
template <int N> OAR_DEVICE void pin_registers(u32 (&)[N]) {}

template <Factor F, Major A, Major B, Factor G = F, int N, class T>
OAR_DEVICE void wgmma(T (&sums)[N], u64 a, u64 b, bool accumulates) {
  static_assert(N == 32 || N == 64 || N == 128, "there is no such instruction here");
  static constexpr emulator::WgmmaForm form = {F, G, A, B, 2 * N};
  emulator::wgmma(emulator::running(), form, (float *)sums, a, b, accumulates);
}

template <Factor F, Major B, int N, class T>
OAR_DEVICE void wgmma_from_registers(T (&sums)[N], const u32 (&a)[4], u64 b,
                                     bool accumulates = true) {
  static_assert(N == 32 || N == 64 || N == 128, "there is no such instruction here");
  static constexpr emulator::WgmmaForm form = {F, F, Major{}, B, 2 * N};
  emulator::wgmma_from_registers(emulator::running(), form, (float *)sums, a, b, accumulates);
}

// Entry points

namespace emulator {

// Like a launch, this takes a parameter from an address of any alignment.
template <class T> OAR_DEVICE T parameter(const void *address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <int...> struct Positions {};
template <int N, int... LATER> struct CountTo : CountTo<N - 1, N - 1, LATER...> {};
template <int... ALL> struct CountTo<0, ALL...> : Positions<ALL...> {};

template <class... T, int... I>
OAR_DEVICE void call(void (*kernel)(T...), void *const *parameters, Positions<I...>) {
  kernel(parameter<T>(parameters[I])...);
}

template <class... T> OAR_DEVICE void call(void (*kernel)(T...), void *const *parameters) {
  call(kernel, parameters, CountTo<sizeof...(T)>());
}

} // namespace emulator

// The arguments after the symbol are the rest of an emulator::Kernel.
#define OAR_EXPORT(symbol, ...)                                                                    \
  static void symbol##_thread(void *const *parameters) { emulator::call(symbol, parameters); }     \
  extern "C" __attribute__((visibility("default"))) int symbol##_on_host(                          \
      void *const *parameters, const i64 *launch, const u64 *memory, char *message) {              \
    return emulator::launch({#symbol, symbol##_thread, __VA_ARGS__}, parameters, launch, memory,   \
                            message);                                                              \
  }
