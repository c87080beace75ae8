/* Random strided tensors, against an element-by-element account of where they lie. */

#include "check.h"
#include "layout.h"

enum { MEMORY_BYTES = 512, ELEMENT_BYTES = 2, MOST_ELEMENTS = 64 };

static unsigned char memory[MEMORY_BYTES];

typedef struct sample {
  oar_tensor tensor;
  int64_t strides[3];
  size_t count;
  size_t offsets[MOST_ELEMENTS];
  /* How many elements cover each byte of the memory. */
  int cover[MEMORY_BYTES];
} sample;

static void draw(sample *s) {
  size_t start = MEMORY_BYTES / 2 + (size_t)(rand() % 16);
  *s = (sample){.tensor = {memory + start, OAR_INT16, rand() % 4, {0}, s->strides, false},
                .count = 1};
  for (int axis = 0; axis < s->tensor.rank; ++axis) {
    s->tensor.shape[axis] = 1 + rand() % 4;
    s->strides[axis] = rand() % 2 ? ELEMENT_BYTES << rand() % 3 : rand() % 41 - 20;
    s->count *= (size_t)s->tensor.shape[axis];
  }
  for (size_t i = 0; i < s->count; ++i) {
    int64_t offset = (int64_t)start, rest = (int64_t)i;
    for (int axis = s->tensor.rank - 1; axis >= 0; rest /= s->tensor.shape[axis--])
      offset += rest % s->tensor.shape[axis] * s->strides[axis];
    s->offsets[i] = (size_t)offset;
    ++s->cover[offset];
    ++s->cover[offset + 1];
  }
}

static void check_copies(const sample *s) {
  unsigned char dense[MOST_ELEMENTS * ELEMENT_BYTES], before[MEMORY_BYTES];
  for (size_t i = 0; i < MEMORY_BYTES; ++i)
    before[i] = memory[i] = (unsigned char)(1 + rand() % 255);
  oar_gather(&s->tensor, dense);
  for (size_t i = 0; i < s->count; ++i)
    CHECK(memcmp(dense + i * ELEMENT_BYTES, memory + s->offsets[i], ELEMENT_BYTES) == 0);
  memset(memory, 0, sizeof memory);
  oar_scatter(dense, &s->tensor);
  for (size_t i = 0; i < MEMORY_BYTES; ++i)
    CHECK(memory[i] == (s->cover[i] ? before[i] : 0));
}

static void check_overlaps(const sample *a, const sample *b) {
  size_t first = MEMORY_BYTES, last = 0;
  bool shared = false;
  for (size_t i = 0; i < MEMORY_BYTES; ++i) {
    first = a->cover[i] && i < first ? i : first;
    last = a->cover[i] ? i : last;
    shared |= a->cover[i] && b->cover[i];
    CHECK(a->cover[i] < 2 || oar_may_overlap_itself(&a->tensor));
  }
  oar_extent extent;
  unsigned char marks[MEMORY_BYTES / 8];
  CHECK(oar_tensor_extent(&a->tensor, &extent));
  CHECK(extent.begin == (uintptr_t)&memory[first] && extent.end == (uintptr_t)&memory[last + 1]);
  CHECK(oar_share_bytes(&b->tensor, &a->tensor, extent, marks) == shared);
}

int main(void) {
  for (int round = 0; round < 5000; ++round) {
    sample a, b;
    draw(&a);
    draw(&b);
    check_copies(&a);
    check_overlaps(&a, &b);
  }
  CHECK(oar_tensor_bytes(&(oar_tensor){NULL, OAR_INT64, 2, {1 << 30, 1 << 30}, NULL, false}) ==
        SIZE_MAX);
  CHECK(oar_tensor_bytes(&(oar_tensor){NULL, OAR_INT64, 2, {INT64_MAX, 0}, NULL, false}) == 0);
}
