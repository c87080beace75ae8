/* Calls of the artifacts that tests/runtime/hand_built.py writes, with their right answers. */

#ifndef OAR_TESTS_MODELS_H
#define OAR_TESTS_MODELS_H

#include "check.h"

enum { MAX_ROWS = 500 };

typedef struct affine_call {
  float x[MAX_ROWS][3];
  float y[MAX_ROWS][3];
  oar_tensor inputs[2];
  oar_tensor output;
  oar_call call;
} affine_call;

static inline oar_call make_call(const oar_tensor *inputs, size_t count, oar_tensor *output) {
  return (oar_call){.struct_size = sizeof(oar_call),
                    .inputs = inputs,
                    .input_count = count,
                    .outputs = output,
                    .output_count = 1};
}

static inline void prepare_affine(oar_context *context, int rows, affine_call *c) {
  for (int row = 0; row < rows; ++row)
    for (int column = 0; column < 3; ++column)
      c->x[row][column] = (float)(rows + 3 * row + column);
  c->inputs[0] = (oar_tensor){.data = c->x, .dtype = OAR_FLOAT32, .rank = 2, .shape = {rows, 3}};
  c->inputs[1] = (oar_tensor){0};
  c->output = (oar_tensor){.data = c->y};
  c->call = make_call(c->inputs, 2, &c->output);
  CHECK_OK(oar_infer_outputs(context, &c->call, &error));
  CHECK(c->output.dtype == OAR_FLOAT32 && c->output.rank == 2 && c->output.shape[0] == rows);
}

static inline void run_affine(oar_context *context, affine_call *c) {
  CHECK_OK(oar_run(context, &c->call, &error));
  const float *y = c->output.data;
  int rows = (int)c->output.shape[0];
  for (int i = 0; i < 3 * rows; ++i)
    CHECK(y[i] == 2 * (rows + i + 10 * (i % 3 + 1) + 1));
}

static inline void check_affine(oar_context *context, int rows) {
  affine_call c;
  prepare_affine(context, rows, &c);
  run_affine(context, &c);
}

/* `calls` is how many calls have succeeded in this context. */
static inline void check_accumulator(oar_context *context, int calls) {
  int64_t ids[3] = {1, 2, 4};
  const int64_t stride = 2 * sizeof(float);
  float copy[6] = {0}, total[3];
  oar_tensor inputs[2] = {{ids, OAR_INT64, 1, {3}, NULL, false},
                          {copy, OAR_FLOAT32, 1, {3}, &stride, false}};
  oar_tensor output = {total, OAR_FLOAT32, 1, {3}, NULL, false};
  oar_call call = make_call(inputs, 2, &output);
  CHECK_OK(oar_run(context, &call, &error));
  CHECK(total[2] == 30 + 4.5f * (float)(calls + 1) && copy[4] == total[2] && copy[5] == 0);
  ids[1] = -7;
  CHECK_FAILS(oar_run(context, &call, &error), OAR_CHECK_FAILED,
              "index -7 is out of range for size 5 in embedding");
}

#endif
