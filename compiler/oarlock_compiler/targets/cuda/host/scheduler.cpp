// Runs a block's threads in the order most likely to expose a race. A thread runs until it must
// wait, and the last one woken runs next, so one thread or warp gets as far ahead as it can.

#include "block.h"

namespace emulator {
namespace {

// Which thread is the nth to start. The direction and the first warp change with the order.
u32 starter(const Block &block, u32 nth) {
  const u32 count = block.thread_count;
  const u32 turned = (nth + (u64)(block.order / 2) * block.kernel->warp_size) % count;
  return block.order % 2 ? count - 1 - turned : turned;
}

void reset_thread(Block &block, u32 index) {
  Thread &thread = block.threads[index];
  thread.index = index;
  thread.warp = &block.warps[index / block.kernel->warp_size];
  thread.has_exited = false;
  thread.copies.size = thread.copy_groups = thread.fenced_at = 0;
}

void reset_block(Block &block) {
  memset(block.shared, POISON, block.shared_bytes);
  memset(block.chunks, 0, (block.shared_bytes + CHUNK - 1) / CHUNK * sizeof(ChunkState));
  block.has_failed = false;
  block.ready = nullptr;
  block.barrier = {};
  block.clock = block.mbarriers.size = block.boxes.size = 0;
  for (u32 first = 0; first < block.thread_count; first += block.kernel->warp_size) {
    Warp &warp = block.warps[first / block.kernel->warp_size];
    warp.lanes = &block.threads[first];
    warp.meeting = {};
    warp.has_wgmma_fence = false;
    warp.warpgroup_history = warp.wgmma_groups = warp.wgmmas.size = warp.sums.size = 0;
  }
  reset_registers(block);
}

void resume(Block &block, void **suspended) {
  Thread &thread = *block.ready;
  block.ready = thread.next;
  block.current = &thread;
  block.thread_index = thread.index;
  if (suspended != &thread.stack_pointer)
    oar_switch_fiber(suspended, thread.stack_pointer);
}

// TMA makes progress only here, when nothing else can.
__attribute__((noinline)) void find_ready_thread(Block &block) {
  while (!block.ready)
    if (!land_awaited_box(block)) {
      explain_stuck_meetings(block, true);
      explain_stuck_registers(block);
      explain_stuck_mbarriers(block);
      explain_stuck_meetings(block, false);
      violation("deadlock: no thread can run");
    }
}

void yield(Block &block) {
  if (!block.ready)
    find_ready_thread(block);
  resume(block, &block.current->stack_pointer);
}

void run_kernel(Block &block) {
  block.kernel->call(block.parameters);
  if (block.current->copies.size)
    violation("it exits with a cp.async pending");
  if (block.current->warp->wgmmas.size)
    violation("it exits with a wgmma pending");
}

void finish_block(Block &block) {
  if (block.boxes.size) {
    block.thread_index = block.boxes[0].thread;
    violation("the block exits with this thread's TMA copy pending");
  }
  check_warpgroups_agree(block);
  oar_switch_fiber(&block.current->stack_pointer, block.caller_stack_pointer);
}

void run_one_thread() {
  Block &block = block_of(running());
  run_kernel(block);
  block.current->has_exited = true;
  if (--block.live_threads)
    yield(block);
  else
    finish_block(block);
}

// Even these threads have one fiber between them, for a violation to abandon.
void run_plain_threads() {
  Block &block = block_of(running());
  const u32 count = block.thread_count, step = block.order % 2 ? count - 1 : 1;
  for (u32 nth = 0, index = starter(block, 0); nth < count; ++nth) {
    block.thread_index = index;
    run_kernel(block);
    index += step;
    index -= index < count ? 0 : count;
  }
  finish_block(block);
}

void add_fiber(Block &block, u32 index, void (*start)()) {
  reset_thread(block, index);
  Thread &thread = block.threads[index];
  thread.stack_pointer = new_fiber(block, index, start);
  thread.next = block.ready;
  block.ready = &thread;
}

} // namespace

bool run_block(Block &block) {
  reset_block(block);
  block.live_threads = block.thread_count;
  if (block.kernel->is_plain)
    add_fiber(block, 0, run_plain_threads);
  else
    for (u32 nth = block.thread_count; nth--;)
      add_fiber(block, starter(block, nth), run_one_thread);
  resume(block, &block.caller_stack_pointer);
  return !block.has_failed;
}

void wait_among(Block &block, Waiters &waiters) {
  if (block.kernel->is_plain)
    violation("it waits for other threads, but was built as a kernel that never does");
  Thread *thread = block.current;
  thread->next = waiters.newest;
  if (!waiters.newest)
    waiters.oldest = thread;
  waiters.newest = thread;
  yield(block);
}

void wake(Block &block, Waiters &waiters) {
  if (!waiters.newest)
    return;
  waiters.oldest->next = block.ready;
  block.ready = waiters.newest;
  waiters.newest = nullptr;
}

} // namespace emulator
