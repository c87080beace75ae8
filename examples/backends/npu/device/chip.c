#include "chip.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

static atomic_uint_fast64_t matmul_count;

uint64_t npu_matmul_count(void) { return matmul_count; }

/* Returns whether the instruction may go on. */
static bool require(core *core, bool holds, const char *violation) {
  if (!holds && !core->violation)
    core->violation = violation;
  return !core->violation;
}

static void push(core *core, int64_t value) {
  if (require(core, core->depth < STACK_DEPTH, "the stack is full"))
    core->stack[core->depth++] = value;
}

static int64_t pop(core *core) {
  return require(core, core->depth > 0, "the stack is empty") ? core->stack[--core->depth] : 0;
}

static int64_t *register_at(core *core, uint64_t number) {
  return &core->registers[require(core, number < REGISTERS, "no such register") ? number : 0];
}

static tile *tile_at(core *core, uint64_t address) {
  bool is_tile = address % sizeof(tile) == 0 && address < sizeof core->scratchpad;
  require(core, is_tile, "the address is not that of a tile in the scratchpad");
  return &core->scratchpad[is_tile ? address / sizeof(tile) : 0];
}

static void scalar_unit(core *core, opcode opcode) {
  __int128 b = pop(core), a = pop(core), result;
  if (opcode == FLOORDIV) /* As in Oarlock's sizes, a division by zero gives zero. */
    result = b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
  else
    result = opcode == ADD ? a + b : opcode == MUL ? a * b : (a < b) == (opcode == MIN) ? a : b;
  require(core, result == (int64_t)result, "the result overflows 64 bits");
  push(core, (int64_t)result);
}

static void dma(core *core, const instruction *order, const oar_device_launch *launch) {
  int64_t columns = pop(core), rows = pop(core);
  int64_t column_stride = pop(core), row_stride = pop(core), offset = pop(core);
  tile *local = tile_at(core, order->a);
  require(core, rows > 0 && rows <= TILE && columns > 0 && columns <= TILE,
          "the extents do not fit a tile");
  if (!require(core, (uint64_t)order->b < launch->buffer_count, "no such buffer"))
    return;
  const oar_device_buffer *buffer = &launch->buffers[order->b];
  for (int corner = 0; corner < 4; corner++) {
    __int128 at = offset + (__int128)row_stride * (corner / 2) * (rows - 1) +
                  (__int128)column_stride * (corner % 2) * (columns - 1);
    if (!require(core, at >= 0 && at < buffer->size / sizeof(float), "DMA leaves its buffer"))
      return;
  }

  float *first = (float *)((char *)buffer->memory + buffer->offset) + offset;
  if (order->opcode == LOAD)
    *local = (tile){0};
  for (int64_t row = 0; row < rows; row++)
    for (int64_t column = 0; column < columns; column++)
      if (order->opcode == LOAD)
        local->at[row][column] = first[row * row_stride + column * column_stride];
      else
        first[row * row_stride + column * column_stride] = local->at[row][column];
}

static void matrix_unit(tile *restrict sums, const tile *left, const tile *right) {
  for (int row = 0; row < TILE; row++) {
    float line[TILE] = {0};
    for (int term = 0; term < TILE; term++)
      for (int column = 0; column < TILE; column++)
        line[column] += left->at[row][term] * right->at[term][column];
    for (int column = 0; column < TILE; column++)
      sums->at[row][column] += line[column];
  }
  matmul_count++;
}

/* NaN wins, and -0 is below +0. */
static float larger(float a, float b) {
  return a > b || isnan(a) || (a == b && signbit(b)) ? a : b;
}

static void vector_unit(opcode opcode, tile *result, const tile *left, const tile *right) {
  for (int row = 0; row < TILE; row++)
    for (int column = 0; column < TILE; column++) {
      float a = left->at[row][column], b = right->at[row][column];
      result->at[row][column] = opcode == VADD   ? a + b
                                : opcode == VSUB ? a - b
                                : opcode == VMUL ? a * b
                                : opcode == VDIV ? a / b
                                : opcode == VMAX ? larger(a, b)
                                                 : -larger(-a, -b);
    }
}

static void fill(tile *result, uint32_t bits) {
  for (int row = 0; row < TILE; row++)
    for (int column = 0; column < TILE; column++)
      memcpy(&result->at[row][column], &bits, sizeof bits);
}

static void run_on_tiles(core *core, const instruction *order) {
  tile *a = tile_at(core, order->a), *b = tile_at(core, order->b), *c = tile_at(core, order->c);
  if (order->opcode != MATMUL)
    vector_unit(order->opcode, a, b, c);
  else if (require(core, a != b && a != c, "the matrix unit cannot overwrite a factor"))
    matrix_unit(a, b, c);
}

size_t run_kernel(core *core, const instruction *code, size_t length,
                  const oar_device_launch *launch) {
  /* Nothing lasts from one kernel to the next: what has not been written reads as NaN. */
  memset(core, 0xff, sizeof *core);
  core->depth = 0;
  core->violation = NULL;
  for (size_t i = 0; i < launch->scalar_count; i++)
    *register_at(core, i) = launch->scalars[i];

  size_t current = 0;
  for (size_t next = 0; next < length && !core->violation;) {
    const instruction *order = &code[current = next++];
    int64_t opcode = order->opcode;
    if (opcode == PUSH)
      push(core, order->a);
    else if (opcode == GET)
      push(core, *register_at(core, order->a));
    else if (opcode == SET)
      *register_at(core, order->a) = pop(core);
    else if (opcode == BRANCH && require(core, (uint64_t)order->a <= length, "no such target"))
      next = pop(core) > 0 ? next : (size_t)order->a;
    else if (opcode >= ADD && opcode <= MAX)
      scalar_unit(core, opcode);
    else if (opcode == LOAD || opcode == STORE)
      dma(core, order, launch);
    else if (opcode == FILL)
      fill(tile_at(core, order->a), order->b);
    else if (require(core, opcode >= MATMUL && opcode <= VMIN, "no such instruction"))
      run_on_tiles(core, order);
  }
  return current;
}
