// mbarriers, and the tensor memory accelerator, which counts its bytes on them.

#include "block.h"

namespace emulator {
namespace {

// An mbarrier's word in shared memory is this plus its index, so overwriting it shows.
constexpr u64 MBARRIER_MARK = 0x6d62617200000000;
constexpr u32 MOST_COUNTED = (1 << 20) - 1;

u32 find_mbarrier(Block &block, const u64 *word) {
  const u32 offset = shared_offset(block, word, 8, 8, "an mbarrier");
  const u64 index = *word - MBARRIER_MARK;
  if (index >= block.mbarriers.size ||
      block.mbarriers[index].address != offset + FIRST_SHARED_ADDRESS)
    violation("the mbarrier at shared byte %u is not initialized, or was overwritten", offset);
  return index;
}

void advance_if_complete(Block &block, Mbarrier &barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes)
    return;
  barrier.parity ^= 1;
  barrier.missing_arrivals = barrier.arrivals;
  wake(block, barrier.waiters);
}

// The rule of cuTensorMapEncodeTiled that a map breaks, if any.
const char *broken_rule(const TiledMap &map) {
  const u64 element = map.element_bytes, span = map.swizzle_bytes;
  if (element != 1 && element != 2 && element != 4 && element != 8)
    return "elements have 1, 2, 4 or 8 bytes";
  if (span != 0 && span != 32 && span != 64 && span != 128)
    return "a swizzle spans 32, 64 or 128 bytes";
  if (map.address % 16)
    return "the address is a multiple of 16";
  for (u64 extent : map.extents)
    if (extent < 1 || extent > 1ull << 32)
      return "each extent is from 1 to 2^32";
  for (u64 stride : map.strides)
    if (stride % 16 || stride >= 1ull << 40)
      return "each stride is a multiple of 16 below 2^40";
  for (u64 side : map.box)
    if (side < 1 || side > 256)
      return "each side of the box is from 1 to 256";
  if (map.box[0] * element % 16)
    return "a row of the box is a multiple of 16 bytes";
  if (span && map.box[0] * element > span)
    return "a row of the box fits in the span of the swizzle";
  return nullptr;
}

u64 row_bytes(const TiledMap &map) { return map.box[0] * map.element_bytes; }
u64 box_bytes(const TiledMap &map) { return row_bytes(map) * map.box[1] * map.box[2] * map.box[3]; }

u32 destination(const PendingBox &box, u32 byte) {
  return swizzled(box.address + byte, box.map.swizzle_bytes ? box.map.swizzle_bytes : CHUNK);
}

// Reads one row of the box, with zeros where it lies outside the tensor.
void read_row(Block &block, const PendingBox &box, u32 row, u8 *bytes) {
  const TiledMap &map = box.map;
  memset(bytes, 0, row_bytes(map));
  u64 start = map.address;
  for (u32 axis = 1; axis < 4; ++axis) {
    const u64 position = (i64)box.corner[axis] + row % (u32)map.box[axis];
    if (position >= map.extents[axis])
      return;
    start += position * map.strides[axis - 1];
    row /= (u32)map.box[axis];
  }
  const i64 x = box.corner[0], width = map.box[0], extent = map.extents[0];
  const i64 first = x < 0 ? 0 : x, stop = x + width < extent ? x + width : extent;
  if (first >= stop)
    return;
  const u64 source = start + first * map.element_bytes, count = (stop - first) * map.element_bytes;
  check_global(block, source, count, "a TMA read");
  memcpy(bytes + (first - x) * map.element_bytes, (const void *)source, count);
}

void land(Block &block, const PendingBox &box) {
  block.thread_index = box.thread;
  const u32 width = row_bytes(box.map), total = box_bytes(box.map);
  u8 bytes[256 * 8];
  for (u32 row = 0; row * width < total; ++row) {
    read_row(block, box, row, bytes);
    for (u32 byte = 0; byte < width; byte += CHUNK) {
      const u32 address = destination(box, row * width + byte);
      memcpy(at_shared_address(block, address), bytes + byte, CHUNK);
      block.chunks[(address - FIRST_SHARED_ADDRESS) / CHUNK] = {};
    }
  }
  Mbarrier &barrier = block.mbarriers[box.mbarrier];
  barrier.missing_bytes -= total;
  advance_if_complete(block, barrier);
}

} // namespace

void mbarrier_init(Running &state, u64 *word, u32 arrivals) {
  Block &block = block_of(state);
  const u32 address = shared_offset(block, word, 8, 8, "an mbarrier") + FIRST_SHARED_ADDRESS;
  if (arrivals < 1 || arrivals > MOST_COUNTED)
    violation("an mbarrier counts from 1 to 2^20 - 1 arrivals, not %u", arrivals);
  check_store(block, word, sizeof *word);
  *word = MBARRIER_MARK + block.mbarriers.size;
  block.mbarriers.add() = {address, arrivals, arrivals, 0, 0, write_now(block), {}};
}

void mbarrier_arrive(Running &state, u64 *word, u32 expected_bytes) {
  Block &block = block_of(state);
  Mbarrier &barrier = block.mbarriers[find_mbarrier(block, word)];
  if (!barrier.missing_arrivals)
    violation("the mbarrier at shared byte %u gets more than its %u arrivals in one phase",
              barrier.address - FIRST_SHARED_ADDRESS, barrier.arrivals);
  barrier.missing_bytes += expected_bytes;
  if (barrier.missing_bytes > MOST_COUNTED)
    violation("an mbarrier expects at most 2^20 - 1 bytes, not %lld", barrier.missing_bytes);
  --barrier.missing_arrivals;
  advance_if_complete(block, barrier);
}

void mbarrier_wait(Running &state, u64 *word, u32 parity) {
  Block &block = block_of(state);
  const u32 index = find_mbarrier(block, word);
  if (parity > 1)
    violation("the parity of an mbarrier's phase is 0 or 1, not %u", parity);
  // As on a GPU, a thread that sleeps through two phases misses both.
  while (block.mbarriers[index].parity == parity)
    wait_among(block, block.mbarriers[index].waiters);
}

void tma_load(Running &state, void *shared, const TensorMap *words, u64 *word,
              const i32 (&corner)[4]) {
  Block &block = block_of(state);
  PendingBox box;
  memcpy(&box.map, words, sizeof box.map);
  memcpy(box.corner, corner, sizeof corner);
  const TiledMap &map = box.map;
  if (const char *rule = broken_rule(map))
    violation("a tensor map breaks a rule of cuTensorMapEncodeTiled: %s", rule);
  if (row_bytes(map) < map.swizzle_bytes)
    violation("the emulator has no layout for a box whose rows are shorter than its swizzle");
  if (corner[0] * map.element_bytes % 16)
    violation("a TMA copy is misaligned: it starts at element %d of a row, not at a multiple of 16 "
              "bytes",
              corner[0]);

  box.thread = block.thread_index;
  box.mbarrier = find_mbarrier(block, word);
  const Mbarrier &barrier = block.mbarriers[box.mbarrier];
  check_fenced(block, barrier.initialization, barrier.address, "TMA, after mbarrier_init,");
  const u64 total = box_bytes(map);
  box.address = shared_offset(block, shared, total, 128, "a TMA copy") + FIRST_SHARED_ADDRESS;
  for (u32 byte = 0; byte < total; byte += CHUNK) {
    const u32 address = destination(box, byte);
    const u32 offset =
        shared_offset(block, at_shared_address(block, address), CHUNK, CHUNK, "a TMA copy");
    begin_flight(block, offset, "a TMA copy");
    check_fenced(block, block.chunks[offset / CHUNK].write, address, "a TMA copy");
  }
  block.boxes.add() = box;
}

bool land_awaited_box(Block &block) {
  const u32 count = block.boxes.size;
  for (u32 nth = 0; nth < count; ++nth) {
    const u32 index = block.order % 2 ? count - 1 - nth : nth;
    if (block.mbarriers[block.boxes[index].mbarrier].waiters.newest) {
      land(block, block.boxes[index]);
      block.boxes.remove(index, 1);
      return true;
    }
  }
  return false;
}

void explain_stuck_mbarriers(Block &block) {
  // One whose phase has begun is likelier to be the cause than one that nothing has reached.
  const Mbarrier *stuck = nullptr;
  for (const Mbarrier &barrier : block.mbarriers)
    if (barrier.waiters.newest &&
        (!stuck || barrier.missing_bytes || barrier.missing_arrivals < barrier.arrivals))
      stuck = &barrier;
  if (!stuck)
    return;
  blame(block, *stuck->waiters.oldest);
  violation("deadlock: it waits on the mbarrier at shared byte %u, whose phase of parity %u lacks "
            "%u of %u arrivals and %lld bytes",
            stuck->address - FIRST_SHARED_ADDRESS, stuck->parity, stuck->missing_arrivals,
            stuck->arrivals, stuck->missing_bytes);
}

} // namespace emulator
