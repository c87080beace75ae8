/* GPU kernels in their host form, for tests that go without the compiler. An item is a block. */

#include <stdint.h>

#define KERNEL(name)                                                                               \
  int name##_on_host(void *const *parameters, const int64_t *launch, const uint64_t *memory,       \
                     char *message)
#define POINTER(type, index) (*(type *const *)parameters[index])
#define SCALAR(index) (*(const int64_t *)parameters[index])
#define EACH_ITEM(item, count)                                                                     \
  for (int64_t block = launch[FIRST]; block < launch[STOP]; ++block)                               \
    for (int64_t item = block; item < (count); item += launch[GRID])
#define TOUCH(pointer, count)                                                                      \
  if (!is_permitted(launch, memory, (uint64_t)(pointer), (uint64_t)(count) * sizeof *(pointer)))   \
  return say(message, "it touches " #pointer " outside its memory")

enum { GRID, THREADS, SHARED_BYTES, FIRST, STOP, SEED, REGIONS };

static int is_permitted(const int64_t *launch, const uint64_t *memory, uint64_t address,
                        uint64_t size) {
  for (int64_t i = 0; i < launch[REGIONS]; ++i)
    if (address >= memory[2 * i] && address + size <= memory[2 * i] + memory[2 * i + 1])
      return 1;
  return size == 0;
}

static int say(volatile char *message, const char *text) {
  while ((*message++ = *text++))
    ;
  return 1;
}

/* sum[i] = a[i] + b[i % period] */
KERNEL(add) {
  const float *a = POINTER(float, 0), *b = POINTER(float, 1);
  float *sum = POINTER(float, 2);
  int64_t count = SCALAR(5), period = SCALAR(6);
  TOUCH(a, count);
  TOUCH(b, period);
  TOUCH(sum, count);
  EACH_ITEM(i, count) sum[i] = a[i] + b[i % period];
  return 0;
}

/* found[i] = table[ids[i]], or the failed check 1. */
KERNEL(gather) {
  const float *table = POINTER(float, 0);
  const int64_t *ids = POINTER(int64_t, 1);
  float *found = POINTER(float, 2);
  int64_t *error = POINTER(int64_t, 4), count = SCALAR(5), bound = SCALAR(6);
  TOUCH(table, bound);
  TOUCH(ids, count);
  TOUCH(found, count);
  TOUCH(error, 3);
  EACH_ITEM(i, count) {
    int is_inside = ids[i] >= 0 && ids[i] < bound;
    found[i] = is_inside ? table[ids[i]] : 0;
    if (!is_inside && __sync_bool_compare_and_swap(error, 0, 1))
      error[1] = ids[i], error[2] = bound;
  }
  return 0;
}

/* scratch[i] = 2 * x[i] */
KERNEL(stash) {
  const float *x = POINTER(float, 0);
  float *scratch = POINTER(float, 1);
  TOUCH(x, SCALAR(3));
  TOUCH(scratch, SCALAR(3));
  EACH_ITEM(i, SCALAR(3)) scratch[i] = 2 * x[i];
  return 0;
}

/* y[i] = scratch[i] */
KERNEL(unstash) {
  float *y = POINTER(float, 0);
  const float *scratch = POINTER(float, 1);
  TOUCH(y, SCALAR(3));
  TOUCH(scratch, SCALAR(3));
  EACH_ITEM(i, SCALAR(3)) y[i] = scratch[i];
  return 0;
}

/* Gives the grid, threads, shared bytes and seed, and the address of its first buffer. */
KERNEL(describe) {
  int64_t *facts = POINTER(int64_t, 1);
  TOUCH(facts, 5);
  EACH_ITEM(i, 1) {
    facts[0] = launch[GRID];
    facts[1] = launch[THREADS];
    facts[2] = launch[SHARED_BYTES];
    facts[3] = launch[SEED];
    facts[4] = SCALAR(0);
  }
  return 0;
}

KERNEL(describe_persistent) { return describe_on_host(parameters, launch, memory, message); }

/* Loads the box at the origin of a tensor map of floats, and gives the map's words too. */
KERNEL(load_box) {
  float *box = POINTER(float, 1);
  uint64_t *words = POINTER(uint64_t, 2);
  const uint64_t *map = parameters[5], *extents = map + 3, *strides = map + 7, *sides = map + 10;
  TOUCH(box, sides[0] * sides[1]);
  TOUCH(words, 17);
  if (launch[FIRST] != 0)
    return 0;
  for (int i = 0; i < 16; ++i)
    words[i] = i == 0 ? map[0] - (uint64_t)SCALAR(0) : map[i];
  words[16] = (uint64_t)SCALAR(6);
  for (uint64_t row = 0; row < sides[1]; ++row)
    for (uint64_t column = 0; column < sides[0]; ++column) {
      const float *element = (const float *)(map[0] + row * strides[0]) + column;
      int is_inside = row < extents[1] && column < extents[0];
      TOUCH(element, is_inside);
      *box++ = is_inside ? *element : 0;
    }
  return 0;
}
