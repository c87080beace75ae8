// The state of one block of threads, which the emulator's files share.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "emulator.h"
#include "types.cuh"

namespace emulator {

constexpr u32 MOST_THREADS = 1024, MOST_SHARED_BYTES = 227 * 1024, MESSAGE_BYTES = 512;
constexpr u32 WARPGROUP_THREADS = 128;
// Copies and tensor cores move shared memory in aligned pieces of this size.
constexpr u32 CHUNK = 16;
// A NaN in every floating type.
constexpr u8 POISON = 0xff;

// Ends the launch, blaming the running thread for the rule that it broke.
[[noreturn]] void violation(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

// A growing array that needs no C++ library. All zeros is an empty one.
template <class T> struct List {
  T *items;
  u32 size, capacity;

  T *begin() { return items; }
  T *end() { return items + size; }
  T &operator[](u32 index) { return items[index]; }

  T &add() {
    if (size == capacity) {
      T *larger = (T *)aligned_alloc(alignof(T), (2 * capacity + 1) * sizeof(T));
      if (!larger)
        violation("the host is out of memory");
      if (size)
        memcpy(larger, items, size * sizeof(T));
      free(items);
      items = larger;
      capacity = 2 * capacity + 1;
    }
    return items[size++];
  }

  void remove(u32 first, u32 count) {
    size -= count;
    if (first < size)
      memmove(items + first, items + first + count, (size - first) * sizeof(T));
  }
};

struct Thread;
struct Warp;

// Linked through Thread::next. The last to come is the first to run.
struct Waiters {
  Thread *newest, *oldest;
};

// The threads that a barrier or a collective instruction brings together.
struct Meeting {
  const char *instruction;
  u32 arrived;
  Waiters waiters;
};

struct AsyncCopy {
  u32 offset, group;
  // Null for zeros.
  const void *source;
};

struct Thread {
  void *stack_pointer;
  Thread *next;
  Warp *warp;
  // On its stack, while it waits at a collective instruction.
  void *operands;
  u32 index;
  bool has_exited;
  u32 copy_groups;
  List<AsyncCopy> copies;
  // Block::clock at its last proxy fence.
  u64 fenced_at;
};

typedef float Floats __attribute__((vector_size(32)));

// Of a 16x8 product: [row / 8][column][row % 8].
typedef Floats TileSums[2][8];

// A warp's sums, kept here while wgmmas are pending on them. Its threads hold poison meanwhile.
struct BorrowedSums {
  float *lanes[32];
  u32 columns, pending;
  TileSums tiles[32];
};

struct PendingWgmma {
  WgmmaForm form;
  u64 a, b;
  bool accumulates;
  // The index in Warp::sums.
  u32 sums, group;
  // If A is in registers: each lane's, and what they held at the start.
  const u32 *a_registers[32];
  u32 a_words[32][4];
};

struct Warp {
  Thread *lanes;
  Meeting meeting;
  u32 registers;
  bool has_wgmma_fence;
  u32 wgmma_groups;
  List<PendingWgmma> wgmmas;
  List<BorrowedSums> sums;
  // A hash of its warpgroup instructions so far, which the other three warps must match.
  u64 warpgroup_history;
};

// A write to shared memory that TMA and wgmma see only after a proxy fence.
struct GenericWrite {
  // Zero for none.
  u64 time : 48;
  u64 thread : 16;
};

struct ChunkState {
  GenericWrite write;
  u32 wgmma_readers;
  bool is_in_flight;
};

struct Mbarrier {
  u32 address, arrivals, missing_arrivals, parity;
  i64 missing_bytes;
  GenericWrite initialization;
  Waiters waiters;
};

// The words of a TensorMap on this device.
struct TiledMap {
  u64 address, element_bytes, swizzle_bytes, extents[4], strides[3], box[4], zeros[2];
};

struct PendingBox {
  TiledMap map;
  i32 corner[4];
  // The index in Block::mbarriers.
  u32 address, mbarrier, thread;
};

struct Region {
  u64 address, bytes;
};

struct Block : Running {
  const Kernel *kernel;
  void *const *parameters;
  char *message;
  u32 thread_count, shared_bytes, order;

  const Region *regions;
  u64 region_count;
  Region recent_regions[64];

  Thread *current, *ready;
  u32 live_threads;
  void *caller_stack_pointer;
  bool has_failed;
  Meeting barrier;

  u32 free_registers;
  Waiters register_waiters;

  // Orders writes and proxy fences.
  u64 clock;
  List<Mbarrier> mbarriers;
  List<PendingBox> boxes;

  u8 *stacks;
  u32 stack_count;
  Thread threads[MOST_THREADS];
  Warp warps[MOST_THREADS / 32];
  ChunkState chunks[MOST_SHARED_BYTES / CHUNK];
  alignas(1024) u8 shared_storage[FIRST_SHARED_ADDRESS + MOST_SHARED_BYTES];
};

inline Block &block_of(Running &state) { return static_cast<Block &>(state); }

// fibers.cpp

bool reserve_stacks(Block &, u32 count);
void release_stacks(Block &);
// Returns the stack pointer of a fiber that will begin in `start`, which must not return.
void *new_fiber(Block &, u32 stack, void (*start)());
extern "C" void oar_switch_fiber(void **suspended, void *resumed);

// scheduler.cpp

// Returns false after a violation.
bool run_block(Block &);
void wait_among(Block &, Waiters &);
void wake(Block &, Waiters &);
// Makes a violation name a thread that is not running.
inline void blame(Block &block, const Thread &thread) { block.thread_index = thread.index; }

// collectives.cpp

// Returns true at once in the last of `count` threads to come, and false in the others after it
// has ended the meeting and yielded.
bool meet(Block &, Meeting &, u32 count, const char *instruction);
void end_meeting(Block &, Meeting &);
void require_narrow_warps(Block &, const char *instruction);
// Notes an instruction that all four warps of the running warpgroup must come to.
void note_warpgroup_instruction(Block &, const char *instruction, u64 operands);
void reset_registers(Block &);
void check_warpgroups_agree(Block &);
// Each of these reports why no thread can run, if it knows.
void explain_stuck_meetings(Block &, bool only_exits);
void explain_stuck_registers(Block &);

// Does `work` once for the whole warp, when every lane has brought its operands.
template <class Work>
void as_warp(Block &block, const char *instruction, void *operands, Work work) {
  Warp &warp = *block.current->warp;
  block.current->operands = operands;
  if (meet(block, warp.meeting, block.kernel->warp_size, instruction)) {
    work(warp);
    end_meeting(block, warp.meeting);
  }
}

// memory.cpp

void check_global(Block &, u64 address, u64 bytes, const char *access);
// The offset in shared memory of an access that must lie there.
u32 shared_offset(Block &, const void *pointer, u64 bytes, u32 alignment, const char *access);
inline u8 *at_shared_address(Block &block, u32 address) { return block.shared_storage + address; }
inline GenericWrite write_now(Block &block) { return {++block.clock, block.current->index}; }
void check_fenced(Block &, GenericWrite, u32 address, const char *access);
// Poisons the destination of an asynchronous copy.
void begin_flight(Block &, u32 offset, const char *access);

// Where TMA and wgmma keep the byte that would be at an address, if the pattern spans so many
// bytes. A span of 16 is no swizzle.
inline u32 swizzled(u32 address, u32 span) { return address ^ (address >> 3 & (span - CHUNK)); }

// tma.cpp

// Completes one copy that some thread is waiting for, if there is one.
bool land_awaited_box(Block &);
void explain_stuck_mbarriers(Block &);

} // namespace emulator
