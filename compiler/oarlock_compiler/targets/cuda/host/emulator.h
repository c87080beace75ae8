// What the host form of the primitives asks of the emulator.
#pragma once

// This comes before the kernels' own text, and so before types.cuh, which it must agree with.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
enum class Factor;
enum class Major;
struct TensorMap;

namespace emulator {

// Aligned to 16 bytes and no more, which is all that a kernel may assume.
constexpr u32 FIRST_SHARED_ADDRESS = 1024 + 16;

// The part of a block's state that kernels read inline.
struct Running {
  u8 *shared;
  // How many whole pieces of 1, 2, 4, 8 and 16 bytes shared memory has.
  u64 shared_pieces[5];
  u32 thread_index, block_index, block_count;
};

// A fiber never leaves its host thread, so one call serves a whole kernel.
__attribute__((const)) Running &running();

struct Kernel {
  const char *name;
  void (*call)(void *const *parameters);
  u32 warp_size;
  // It has no barrier or collective, so its threads need no fibers.
  bool is_plain;
  // The launch bounds.
  u32 most_threads, resident_blocks;
};

int launch(const Kernel &, void *const *parameters, const i64 *sizes, const u64 *memory,
           char *message);

void check_load(Running &, const void *address, u32 bytes);
void check_store(Running &, const void *address, u32 bytes);

void block_barrier(Running &);
void warp_barrier(Running &);
u64 shuffle_xor(Running &, u64 value, u32 bits);
u32 warp_ballot(Running &, bool condition);
void set_register_count(Running &, u32 count, bool claims);

void copy_async(Running &, void *shared, const void *global, bool is_inside);
void copy_async_commit(Running &);
void copy_async_wait(Running &, u32 pending);

void load_matrices(Running &, u32 *words, const void *row, bool transposed);
// Integer sums pass as the bits of floats, here and in wgmma.
void mma(Running &, Factor left, Factor right, float *sums, const u32 *a, u32 b0, u32 b1);
void mma_with_scales(Running &, Factor, float *sums, const u32 *a, u32 b0, u32 b1, u32 a_scales,
                     u32 b_scales);

void mbarrier_init(Running &, u64 *barrier, u32 arrivals);
void mbarrier_arrive(Running &, u64 *barrier, u32 expected_bytes);
void mbarrier_wait(Running &, u64 *barrier, u32 parity);
void async_proxy_fence(Running &);
void tma_load(Running &, void *shared, const TensorMap *, u64 *barrier, const i32 (&corner)[4]);

struct WgmmaForm {
  Factor factor, right_factor;
  Major a, b;
  u32 columns;
};

void wgmma_fence(Running &);
void wgmma(Running &, const WgmmaForm &, float *sums, u64 a, u64 b, bool accumulates);
void wgmma_from_registers(Running &, const WgmmaForm &, float *sums, const u32 *a, u64 b,
                          bool accumulates);
void wgmma_commit(Running &);
void wgmma_wait(Running &, u32 pending);

} // namespace emulator
