// Barriers, shuffles, and what the four warps of a warpgroup must do together.

#include "block.h"

namespace emulator {
namespace {

constexpr u32 REGISTERS_IN_A_MULTIPROCESSOR = 65536;

void explain_stuck(Block &block, const Meeting &meeting, u32 first, u32 count, bool only_exits) {
  if (!meeting.arrived)
    return;
  blame(block, *meeting.waiters.oldest);
  for (u32 index = first; index < first + count; ++index)
    if (index >= block.thread_count || block.threads[index].has_exited)
      violation("%s needs thread %u, which %s", meeting.instruction, index,
                index < block.thread_count ? "has exited" : "the block does not have");
  if (!only_exits)
    violation("deadlock: only %u of %u threads come to %s", meeting.arrived, count,
              meeting.instruction);
}

} // namespace

bool meet(Block &block, Meeting &meeting, u32 count, const char *instruction) {
  if (meeting.arrived && meeting.instruction != instruction)
    violation("it comes to %s while others of its warp wait at %s", instruction,
              meeting.instruction);
  meeting.instruction = instruction;
  if (++meeting.arrived == count)
    return true;
  wait_among(block, meeting.waiters);
  return false;
}

void end_meeting(Block &block, Meeting &meeting) {
  meeting.arrived = 0;
  wake(block, meeting.waiters);
}

void explain_stuck_meetings(Block &block, bool only_exits) {
  const u32 size = block.kernel->warp_size;
  for (u32 first = 0; first < block.thread_count; first += size)
    explain_stuck(block, block.warps[first / size].meeting, first, size, only_exits);
  explain_stuck(block, block.barrier, 0, block.thread_count, only_exits);
}

void block_barrier(Running &state) {
  Block &block = block_of(state);
  static const char instruction[] = "a block barrier";
  if (meet(block, block.barrier, block.thread_count, instruction))
    end_meeting(block, block.barrier);
}

void warp_barrier(Running &state) {
  as_warp(block_of(state), "a warp barrier", nullptr, [](Warp &) {});
}

u64 shuffle_xor(Running &state, u64 value, u32 bits) {
  struct Operands {
    u64 value, result;
    u32 bits;
  } mine = {value, 0, bits};
  const u32 size = block_of(state).kernel->warp_size;
  if (bits >= size)
    violation("a shuffle by %u reaches outside a warp of %u lanes", bits, size);
  as_warp(block_of(state), "a shuffle", &mine, [&](Warp &warp) {
    for (u32 lane = 0; lane < size; ++lane) {
      Operands &operands = *(Operands *)warp.lanes[lane].operands;
      operands.result = ((Operands *)warp.lanes[lane ^ operands.bits].operands)->value;
    }
  });
  return mine.result;
}

u32 warp_ballot(Running &state, bool condition) {
  require_narrow_warps(block_of(state), "a ballot");
  u32 mine = condition;
  as_warp(block_of(state), "a ballot", &mine, [](Warp &warp) {
    u32 bits = 0;
    for (u32 lane = 0; lane < 32; ++lane)
      bits |= *(u32 *)warp.lanes[lane].operands << lane;
    for (u32 lane = 0; lane < 32; ++lane)
      *(u32 *)warp.lanes[lane].operands = bits;
  });
  return mine;
}

void require_narrow_warps(Block &block, const char *instruction) {
  if (block.kernel->warp_size != 32)
    violation("%s needs warps of 32 lanes", instruction);
}

// The warps do not wait for each other, since nothing promises that they do on a GPU.
void note_warpgroup_instruction(Block &block, const char *instruction, u64 operands) {
  require_narrow_warps(block, instruction);
  if ((block.thread_index | (WARPGROUP_THREADS - 1)) >= block.thread_count)
    violation("%s needs a whole warpgroup of 128 threads, and the block has %u threads",
              instruction, block.thread_count);
  u64 &history = block.current->warp->warpgroup_history;
  history = (history ^ history >> 29) * 0x9e3779b97f4a7c15 + (u64)instruction + operands;
}

void check_warpgroups_agree(Block &block) {
  for (u32 warp = 0; warp < block.thread_count / block.kernel->warp_size; ++warp)
    if (block.warps[warp].warpgroup_history != block.warps[warp & ~3].warpgroup_history) {
      block.thread_index = warp * 32;
      violation("wgmma and setmaxnreg need a whole warpgroup, but warps %u and %u did not run the "
                "same ones with the same operands",
                warp & ~3, warp);
    }
}

// A kernel that uses setmaxnreg starts with as many registers as its launch bounds allow.
void reset_registers(Block &block) {
  const u32 threads = (block.kernel->most_threads + 31) / 32 * 32;
  const u32 blocks = block.kernel->resident_blocks ? block.kernel->resident_blocks : 1;
  const u32 share = REGISTERS_IN_A_MULTIPROCESSOR / (threads * blocks) / 8 * 8;
  for (u32 warp = 0; warp * 32 < block.thread_count; ++warp)
    block.warps[warp].registers = share < 256 ? share : 256;
  block.free_registers = 0;
  block.register_waiters = {};
}

void set_register_count(Running &state, u32 count, bool claims) {
  Block &block = block_of(state);
  if (count < 24 || count > 256 || count % 8)
    violation("setmaxnreg takes a multiple of 8 from 24 to 256, not %u", count);
  as_warp(block, "setmaxnreg", nullptr, [&](Warp &warp) {
    note_warpgroup_instruction(block, "setmaxnreg", count);
    if (claims ? count < warp.registers : count > warp.registers)
      violation("setmaxnreg cannot %s a thread's registers from %u to %u",
                claims ? "raise" : "lower", warp.registers, count);
    while (count > warp.registers + block.free_registers)
      wait_among(block, block.register_waiters);
    block.free_registers += warp.registers - count;
    warp.registers = count;
    if (!claims)
      wake(block, block.register_waiters);
  });
}

void explain_stuck_registers(Block &block) {
  if (!block.register_waiters.newest)
    return;
  blame(block, *block.register_waiters.oldest);
  violation("deadlock: setmaxnreg claims more registers than the block's other warps release");
}

} // namespace emulator
