// The checks on each access to memory, the proxy fence, and cp.async.

#include "block.h"

namespace emulator {
namespace {

bool holds(const Region &region, u64 address, u64 bytes) {
  const u64 offset = address - region.address;
  return offset < region.bytes && bytes <= region.bytes - offset;
}

__attribute__((noinline)) Region find_region(Block &block, u64 address, u64 bytes,
                                             const char *access) {
  const Region *before = nullptr;
  for (const Region *region = block.regions; region < block.regions + block.region_count;
       ++region) {
    if (holds(*region, address, bytes))
      return *region;
    if (region->address <= address && (!before || region->address > before->address))
      before = region;
  }
  if (before)
    violation("%s of %llu bytes is outside the launch's memory: at byte %llu of a region of %llu",
              access, bytes, address - before->address, before->bytes);
  violation("%s of %llu bytes is outside the launch's memory: at 0x%llx", access, bytes, address);
}

// Whether a pointer was meant for shared memory, even if it misses the block's part of it.
bool is_near_shared(Block &block, const void *pointer) {
  return (u64)pointer - (u64)block.shared_storage < sizeof block.shared_storage;
}

void check_aligned(u64 address, u64 bytes, u32 alignment, const char *access) {
  if (address & (alignment - 1))
    violation("%s of %llu bytes is misaligned: its address is %llu past a multiple of %u", access,
              bytes, address % alignment, alignment);
}

void check_writable(const ChunkState &chunk, u32 offset, const char *access) {
  if (chunk.wgmma_readers)
    violation("%s overwrites shared byte %u, which a pending wgmma reads", access, offset);
  if (chunk.is_in_flight)
    violation("%s overwrites shared byte %u, to which a copy is still in flight", access, offset);
}

u32 natural_alignment(u32 bytes) { return bytes < CHUNK ? bytes : CHUNK; }

} // namespace

void check_global(Block &block, u64 address, u64 bytes, const char *access) {
  Region &recent = block.recent_regions[(address >> 10) * 0x9e3779b97f4a7c15 >> 58];
  if (!holds(recent, address, bytes))
    recent = find_region(block, address, bytes, access);
}

u32 shared_offset(Block &block, const void *pointer, u64 bytes, u32 alignment, const char *access) {
  if (!holds({(u64)block.shared, block.shared_bytes}, (u64)pointer, bytes))
    violation("%s of %llu bytes is outside shared memory: at byte %lld of %u", access, bytes,
              (i64)pointer - (i64)block.shared, block.shared_bytes);
  check_aligned((u64)pointer, bytes, alignment, access);
  return (const u8 *)pointer - block.shared;
}

void check_load(Running &state, const void *address, u32 bytes) {
  Block &block = block_of(state);
  if (is_near_shared(block, address)) {
    shared_offset(block, address, bytes, natural_alignment(bytes), "a load");
    return;
  }
  check_aligned((u64)address, bytes, natural_alignment(bytes), "a load");
  check_global(block, (u64)address, bytes, "a load");
}

void check_store(Running &state, const void *address, u32 bytes) {
  Block &block = block_of(state);
  if (!is_near_shared(block, address)) {
    check_aligned((u64)address, bytes, natural_alignment(bytes), "a store");
    check_global(block, (u64)address, bytes, "a store");
    return;
  }
  const u32 first = shared_offset(block, address, bytes, natural_alignment(bytes), "a store");
  for (u32 offset = first; offset < first + bytes; offset += CHUNK) {
    ChunkState &chunk = block.chunks[offset / CHUNK];
    check_writable(chunk, offset, "a store");
    chunk.write = write_now(block);
  }
}

void async_proxy_fence(Running &state) {
  Block &block = block_of(state);
  block.current->fenced_at = ++block.clock;
}

// The fence may come before the barrier between the two threads, or after it.
void check_fenced(Block &block, GenericWrite write, u32 address, const char *access) {
  if (write.time > block.threads[write.thread].fenced_at && write.time > block.current->fenced_at)
    violation("a proxy fence is missing: %s uses shared byte %u, which thread %u wrote", access,
              address - FIRST_SHARED_ADDRESS, (u32)write.thread);
}

void begin_flight(Block &block, u32 offset, const char *access) {
  ChunkState &chunk = block.chunks[offset / CHUNK];
  check_writable(chunk, offset, access);
  chunk.is_in_flight = true;
  memset(block.shared + offset, POISON, CHUNK);
}

void copy_async(Running &state, void *shared, const void *global, bool is_inside) {
  Block &block = block_of(state);
  const u32 offset = shared_offset(block, shared, CHUNK, CHUNK, "a cp.async");
  if (is_inside) {
    check_aligned((u64)global, CHUNK, CHUNK, "a cp.async");
    check_global(block, (u64)global, CHUNK, "a cp.async");
  }
  begin_flight(block, offset, "a cp.async");
  block.current->copies.add() = {offset, block.current->copy_groups, is_inside ? global : nullptr};
}

void copy_async_commit(Running &state) { ++block_of(state).current->copy_groups; }

void copy_async_wait(Running &state, u32 pending) {
  Block &block = block_of(state);
  Thread &thread = *block.current;
  u32 landed = 0;
  for (const AsyncCopy &copy : thread.copies) {
    if (thread.copy_groups - copy.group <= pending)
      break;
    if (copy.source)
      memcpy(block.shared + copy.offset, copy.source, CHUNK);
    else
      memset(block.shared + copy.offset, 0, CHUNK);
    block.chunks[copy.offset / CHUNK] = {write_now(block), 0, false};
    ++landed;
  }
  thread.copies.remove(0, landed);
}

} // namespace emulator
