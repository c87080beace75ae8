/* What the tests bind ops to. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

static int64_t calls;

int64_t count_calls(void) { return calls; }

void bias_relu(const float *x, const float *bias, float *y, int64_t rows, int columns) {
  ++calls;
  for (int64_t i = 0; i < rows * columns; ++i)
    y[i] = fmaxf(x[i] + bias[i % columns], 0);
}

/* It doubles the true result, so that a test can tell that it ran. */
void twice_difference(const float *x, const float *y, float *z, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    z[i] = 2 * (x[i] - y[i]);
}

void affine(const float *x, const float *offset, float *y, int64_t count, double scale, bool negate,
            float shift) {
  for (int64_t i = 0; i < count; ++i)
    y[i] = (float)((negate ? -x[i] : x[i]) * scale + shift + (offset ? offset[i] : 0));
}

void row_extremes(const float *x, float *largest, int64_t *place, int rows, int columns) {
  ++calls;
  for (int row = 0; row < rows; ++row, x += columns) {
    place[row] = 0;
    for (int column = 1; column < columns; ++column)
      if (x[column] > x[place[row]])
        place[row] = column;
    largest[row] = x[place[row]];
  }
}

int checked_root(const float *x, float *y, int8_t count) {
  for (int i = 0; i < count; ++i) {
    if (x[i] < 0)
      return -7;
    y[i] = sqrtf(x[i]);
  }
  return 0;
}

void softmax_rows(const float *x, float *y, int rows, int columns) {
  for (int row = 0; row < rows; ++row, x += columns, y += columns) {
    float sum = 0;
    for (int i = 0; i < columns; ++i)
      sum += y[i] = expf(x[i]);
    for (int i = 0; i < columns; ++i)
      y[i] /= sum;
  }
}
