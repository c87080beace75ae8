#include "layout.h"

#include <string.h>

#include "dtype.h"

size_t oar_tensor_bytes(const oar_tensor *tensor) {
  int64_t bytes = (int64_t)oar_dtype_size(tensor->dtype);
  if (bytes == 0 || tensor->rank < 0 || tensor->rank > OAR_MAX_RANK)
    return SIZE_MAX;
  bool empty = false, overflows = false;
  for (int32_t axis = 0; axis < tensor->rank; ++axis) {
    if (tensor->shape[axis] < 0)
      return SIZE_MAX;
    empty |= tensor->shape[axis] == 0;
    overflows |= __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes);
  }
  return empty ? 0 : overflows ? SIZE_MAX : (size_t)bytes;
}

/* Visits a tensor in row-major order as runs: the longest stretches that are dense in memory. */
typedef struct runs {
  const oar_tensor *tensor;
  /* The axes that a run does not cover. */
  int32_t outer_rank;
  size_t bytes;
  int64_t position[OAR_MAX_RANK];
  char *start;
} runs;

static runs first_run(const oar_tensor *tensor) {
  runs run = {tensor, tensor->rank, oar_dtype_size(tensor->dtype), {0}, tensor->data};
  for (; run.outer_rank > 0; --run.outer_rank) {
    int32_t axis = run.outer_rank - 1;
    if (tensor->strides && tensor->shape[axis] > 1 && tensor->strides[axis] != (int64_t)run.bytes)
      break;
    run.bytes *= (size_t)tensor->shape[axis];
  }
  return run;
}

static inline bool next_run(runs *run) {
  const oar_tensor *tensor = run->tensor;
  for (int32_t axis = run->outer_rank - 1; axis >= 0; --axis) {
    if (++run->position[axis] < tensor->shape[axis]) {
      run->start += tensor->strides[axis];
      return true;
    }
    run->start -= tensor->strides[axis] * (tensor->shape[axis] - 1);
    run->position[axis] = 0;
  }
  return false;
}

bool oar_tensor_extent(const oar_tensor *tensor, oar_extent *extent) {
  runs run = first_run(tensor);
  extent->begin = (uintptr_t)tensor->data;
  if (__builtin_add_overflow(extent->begin, run.bytes, &extent->end))
    return false;
  for (int32_t axis = 0; axis < run.outer_rank; ++axis) {
    int64_t reach;
    if (__builtin_mul_overflow(tensor->strides[axis], tensor->shape[axis] - 1, &reach))
      return false;
    uintptr_t *edge = reach < 0 ? &extent->begin : &extent->end;
    if (__builtin_add_overflow(*edge, reach, edge))
      return false;
  }
  return true;
}

bool oar_is_kernel_ready(const oar_tensor *tensor) {
  size_t alignment = oar_dtype_size(tensor->dtype) / (oar_is_complex(tensor->dtype) ? 2 : 1);
  return first_run(tensor).outer_rank == 0 && (uintptr_t)tensor->data % alignment == 0;
}

static size_t magnitude(int64_t stride) { return stride < 0 ? -(size_t)stride : (size_t)stride; }

bool oar_may_overlap_itself(const oar_tensor *tensor) {
  runs run = first_run(tensor);
  /* Each axis must step over all that the axes with shorter steps cover. */
  for (int32_t axis = 0; axis < run.outer_rank; ++axis) {
    size_t step = magnitude(tensor->strides[axis]), covered = run.bytes;
    for (int32_t other = 0; other < run.outer_rank; ++other)
      if (other != axis && magnitude(tensor->strides[other]) <= step)
        covered += magnitude(tensor->strides[other]) * (size_t)(tensor->shape[other] - 1);
    if (tensor->shape[axis] > 1 && step < covered)
      return true;
  }
  return false;
}

bool oar_share_bytes(const oar_tensor *first, const oar_tensor *second, oar_extent window,
                     unsigned char *marks) {
  size_t window_bytes = window.end - window.begin;
  memset(marks, 0, (window_bytes + 7) / 8);
  runs run = first_run(first);
  do {
    for (size_t i = 0, at = (uintptr_t)run.start - window.begin; i < run.bytes; ++i, ++at)
      if (at < window_bytes)
        marks[at / 8] |= (unsigned char)(1u << at % 8);
  } while (next_run(&run));
  run = first_run(second);
  do {
    for (size_t i = 0, at = (uintptr_t)run.start - window.begin; i < run.bytes; ++i, ++at)
      if (at < window_bytes && marks[at / 8] >> at % 8 & 1)
        return true;
  } while (next_run(&run));
  return false;
}

/* A transposed tensor's runs are single elements, too short to be worth a call. */
static inline void copy_run(void *destination, const void *source, size_t bytes) {
  if (bytes == 4)
    memcpy(destination, source, 4);
  else if (bytes == 8)
    memcpy(destination, source, 8);
  else
    memcpy(destination, source, bytes);
}

void oar_gather(const oar_tensor *tensor, void *dense) {
  runs run = first_run(tensor);
  char *next = dense;
  do {
    copy_run(next, run.start, run.bytes);
    next += run.bytes;
  } while (next_run(&run));
}

void oar_scatter(const void *dense, const oar_tensor *tensor) {
  runs run = first_run(tensor);
  const char *next = dense;
  do {
    copy_run(run.start, next, run.bytes);
    next += run.bytes;
  } while (next_run(&run));
}
