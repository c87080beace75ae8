/* The kernels of hand_built.py's plans. */

#include <stdint.h>

#define KERNEL(name)                                                                               \
  void name(void *const *buffers, const int64_t *scalars, int64_t begin, int64_t end,              \
            void *scratch, int64_t *error)

#ifndef MARK
#define MARK 0
#endif

static void report(int64_t *error, int64_t code, int64_t value, int64_t bound) {
  if (__sync_bool_compare_and_swap(error, 0, code)) {
    error[1] = value;
    error[2] = bound;
  }
}

/* out[i] = a[i] + b[i % scalars[0]] */
KERNEL(add) {
  const float *a = buffers[0], *b = buffers[1];
  float *out = buffers[2];
  for (int64_t i = begin; i < end; ++i)
    out[i] = a[i] + b[i % scalars[0]];
}

/* out[i] = in[i] * scalars[0], by way of the scratch memory */
KERNEL(scale) {
  const float *in = buffers[0];
  float *out = buffers[1];
  volatile float *held = scratch;
  if ((uintptr_t)scratch % 64 != 0 || (uintptr_t)in % sizeof *in != 0)
    __builtin_trap();
  for (int64_t i = begin; i < end; ++i) {
    *held = in[i];
    out[i] = *held * (float)scalars[0];
  }
}

/* out[i] = table[ids[i]]; the scalars are the table's length and the error code */
KERNEL(gather) {
  const float *table = buffers[0];
  const int64_t *ids = buffers[1];
  float *out = buffers[2];
  for (int64_t i = begin; i < end; ++i)
    if (ids[i] < 0 || ids[i] >= scalars[0])
      report(error, scalars[1], ids[i], scalars[0]);
    else
      out[i] = table[ids[i]];
}

/* out[i] = table[ids[i]], in rows of scalars[0] */
KERNEL(gather_rows) {
  const float *table = buffers[0];
  const int64_t *ids = buffers[1];
  float *out = buffers[2];
  for (int64_t i = begin * scalars[0]; i < end * scalars[0]; ++i)
    out[i] = table[ids[i / scalars[0]] * scalars[0] + i % scalars[0]];
}

/* Reports the error scalars[0] if an element is zero. */
KERNEL(check_divisors) {
  const int64_t *divisors = buffers[0];
  for (int64_t i = begin; i < end; ++i)
    if (divisors[i] == 0)
      report(error, scalars[0], 0, 0);
}

/* out[i] = scalars[i] + MARK */
KERNEL(store_scalars) {
  int64_t *out = buffers[0];
  for (int64_t i = begin; i < end; ++i)
    out[i] = scalars[i] + MARK;
}

/* out[i] = the address of the scratch memory, which tells threads apart, after scalars[0] spins */
KERNEL(identify) {
  int64_t *out = buffers[0];
  for (int64_t i = begin; i < end; ++i) {
    for (volatile int64_t spins = 0; spins < scalars[0]; ++spins) {
    }
    out[i] = (int64_t)scratch;
  }
}

/* out = {the first byte, the last byte} of scalars[0] bytes */
KERNEL(read_ends) {
  const uint8_t *in = buffers[0];
  int64_t *out = buffers[1];
  if (begin == 0)
    out[0] = in[0];
  if (end == scalars[0])
    out[1] = in[end - 1];
}
