// Stacks, and the switch between them. swapcontext would make a system call for each switch.

#include <sys/mman.h>

#include "block.h"

// Pushes the registers that a callee must keep, changes stacks, and pops those of the other fiber.
asm(".pushsection .text\n"
    ".p2align 4\n"
    ".globl oar_switch_fiber\n"
    ".hidden oar_switch_fiber\n"
    ".type oar_switch_fiber, %function\n"
    "oar_switch_fiber:\n"
#if defined(__x86_64__)
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi)\n"
    "mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "ret\n"
#elif defined(__aarch64__)
    "stp x29, x30, [sp, -160]!\n"
    "stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]\n"
    "stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]\n"
    "stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]\n"
    "stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]\n"
    "mov x2, sp; str x2, [x0]\n"
    "mov sp, x1\n"
    "ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]\n"
    "ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]\n"
    "ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]\n"
    "ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]\n"
    "ldp x29, x30, [sp], 160\n"
    "ret\n"
#else
#error "the emulator runs on x86-64 and aarch64"
#endif
    ".size oar_switch_fiber, . - oar_switch_fiber\n"
    ".popsection");

namespace emulator {
namespace {

// More than the 512 KB that a GPU allows a thread, and only the pages that are used cost memory.
// The odd number of cache lines keeps the tops of the stacks from competing for the same sets.
// There are no guard pages, since a process may have only some 65,000 mappings.
constexpr u64 STACK_BYTES = 576 * 1024 + 17 * 64;

// What the switch pops. On x86-64 a null return address for `start` lies above it.
#ifdef __x86_64__
constexpr u32 FRAME_WORDS = 8, RETURN_WORD = 6;
#else
constexpr u32 FRAME_WORDS = 20, RETURN_WORD = 1;
#endif

} // namespace

bool reserve_stacks(Block &block, u32 count) {
  if (count <= block.stack_count)
    return true;
  release_stacks(block);
  void *stacks = mmap(nullptr, count * STACK_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (stacks == MAP_FAILED)
    return false;
  madvise(stacks, count * STACK_BYTES, MADV_NOHUGEPAGE);
  block.stacks = (u8 *)stacks;
  block.stack_count = count;
  return true;
}

void release_stacks(Block &block) {
  if (block.stack_count)
    munmap(block.stacks, block.stack_count * STACK_BYTES);
  block.stack_count = 0;
}

void *new_fiber(Block &block, u32 stack, void (*start)()) {
  u64 *frame = (u64 *)(block.stacks + (stack + 1) * STACK_BYTES) - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof *frame);
  frame[RETURN_WORD] = (u64)start;
  return frame;
}

} // namespace emulator
