/* The simulated chip. Only DMA reaches device memory; the other units see the scratchpad alone. */

#ifndef NPU_CHIP_H
#define NPU_CHIP_H

#include <oarlock_device.h>

enum { TILE = 32, SCRATCHPAD_TILES = 16, REGISTERS = 64, STACK_DEPTH = 64 };

/* A tile is named by its address in the scratchpad, in bytes. */
typedef enum opcode {
  /* The scalar unit has a stack, and registers that start with the launch's scalars. */
  PUSH,   /* the number a */
  GET,    /* pushes register a */
  SET,    /* pops into register a */
  BRANCH, /* pops, and goes to instruction a unless the value is positive */
  ADD,
  MUL,
  FLOORDIV,
  MIN,
  MAX,
  /* DMA between tile a and buffer b. It pops an offset, two strides and two extents, in floats. */
  LOAD,
  STORE,
  /* The matrix unit: tile a += tile b @ tile c. */
  MATMUL,
  /* The vector unit: tile a = the float whose bits are b, or a function of tiles b and c. */
  FILL,
  VADD,
  VSUB,
  VMUL,
  VDIV,
  VMAX,
  VMIN,
} opcode;

typedef struct instruction {
  int64_t opcode, a, b, c;
} instruction;

typedef struct tile {
  float at[TILE][TILE];
} tile;

typedef struct core {
  tile scratchpad[SCRATCHPAD_TILES];
  int64_t registers[REGISTERS], stack[STACK_DEPTH];
  size_t depth;
  /* The rule that the current instruction has broken, or NULL. */
  const char *violation;
} core;

/* Runs a kernel until its end or a violation. Returns the number of the instruction it stops at. */
size_t run_kernel(core *core, const instruction *code, size_t length,
                  const oar_device_launch *launch);

/* A performance counter: the MATMUL instructions that this process has run. */
__attribute__((visibility("default"))) uint64_t npu_matmul_count(void);

#endif
