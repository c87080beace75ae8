// The entry to the emulator, and the blocks' states that it keeps between launches.

#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#include "block.h"

namespace emulator {
namespace {

struct LaunchSizes {
  i64 grid, threads, shared_bytes, first_block, stop_block, seed, regions;
};

thread_local Block *block_of_this_thread;

// A call takes one of these and puts it back, so there are only as many as calls have overlapped.
Block *idle_blocks[256];

Block *take_block() {
  for (Block *&slot : idle_blocks)
    if (__atomic_load_n(&slot, __ATOMIC_RELAXED))
      if (Block *block = __atomic_exchange_n(&slot, nullptr, __ATOMIC_ACQUIRE))
        return block;
  void *zeros =
      mmap(nullptr, sizeof(Block), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return zeros == MAP_FAILED ? nullptr : (Block *)zeros;
}

void destroy(Block *block) {
  for (Thread &thread : block->threads)
    free(thread.copies.items);
  for (Warp &warp : block->warps) {
    free(warp.wgmmas.items);
    free(warp.sums.items);
  }
  free(block->mbarriers.items);
  free(block->boxes.items);
  release_stacks(*block);
  munmap(block, sizeof *block);
}

void put_back(Block *block) {
  for (Block *&slot : idle_blocks) {
    Block *none = nullptr;
    if (__atomic_compare_exchange_n(&slot, &none, block, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
      return;
  }
  destroy(block);
}

__attribute__((destructor)) void destroy_idle_blocks() {
  for (Block *&slot : idle_blocks)
    if (Block *block = __atomic_exchange_n(&slot, nullptr, __ATOMIC_ACQUIRE))
      destroy(block);
}

const char *objection(const Kernel &kernel, const LaunchSizes &sizes) {
  if (sizes.threads < 1 || sizes.threads > MOST_THREADS)
    return "a block has from 1 to 1024 threads";
  if (sizes.threads > kernel.most_threads)
    return "that is more threads than its launch bounds allow";
  if (sizes.shared_bytes < 0 || sizes.shared_bytes > MOST_SHARED_BYTES)
    return "a block has at most 227 KB of shared memory";
  if (sizes.grid < 1 || sizes.grid > 0x7fffffff)
    return "a grid has from 1 to 2^31 - 1 blocks";
  if (sizes.first_block < 0 || sizes.stop_block > sizes.grid)
    return "the blocks to run are not all in the grid";
  return sizes.regions < 0 ? "the number of memory regions is negative" : nullptr;
}

bool run_blocks(Block &block, const LaunchSizes &sizes) {
  block.block_count = sizes.grid;
  block.thread_count = sizes.threads;
  block.shared = at_shared_address(block, FIRST_SHARED_ADDRESS);
  block.shared_bytes = sizes.shared_bytes;
  for (u32 shift = 0; shift < 5; ++shift)
    block.shared_pieces[shift] = sizes.shared_bytes >> shift;
  block.region_count = sizes.regions;
  memset(block.recent_regions, 0, sizeof block.recent_regions);
  for (i64 index = sizes.first_block; index < sizes.stop_block; ++index) {
    block.block_index = index;
    block.order = (u64)sizes.seed + index;
    if (!run_block(block))
      return false;
  }
  return true;
}

} // namespace

Running &running() { return *block_of_this_thread; }

__attribute__((noinline)) void violation(const char *format, ...) {
  Block &block = *block_of_this_thread;
  const int length = snprintf(block.message, MESSAGE_BYTES,
                              "kernel %.200s, block %u, thread %u: ", block.kernel->name,
                              block.block_index, block.thread_index);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(block.message + length, MESSAGE_BYTES - length, format, arguments);
  va_end(arguments);
  block.has_failed = true;
  void *abandoned;
  oar_switch_fiber(&abandoned, block.caller_stack_pointer);
  __builtin_unreachable();
}

int launch(const Kernel &kernel, void *const *parameters, const i64 *words, const u64 *memory,
           char *message) {
  const LaunchSizes &sizes = *(const LaunchSizes *)words;
  if (const char *rule = objection(kernel, sizes)) {
    snprintf(message, MESSAGE_BYTES,
             "kernel %.200s cannot run %lld blocks of %lld threads and %lld shared bytes: %s",
             kernel.name, sizes.grid, sizes.threads, sizes.shared_bytes, rule);
    return 1;
  }
  Block *block = take_block();
  bool has_run = false;
  if (block && reserve_stacks(*block, kernel.is_plain ? 1 : sizes.threads)) {
    block_of_this_thread = block;
    block->kernel = &kernel;
    block->parameters = parameters;
    block->message = message;
    block->regions = (const Region *)memory;
    has_run = run_blocks(*block, sizes);
  } else {
    snprintf(message, MESSAGE_BYTES, "kernel %.200s: the host is out of memory", kernel.name);
  }
  if (block)
    put_back(block);
  return !has_run;
}

} // namespace emulator
