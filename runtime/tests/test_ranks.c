/* One of three ranks under mpiexec, calling the artifacts of tests/ranks/sharded_plans.py. */

#include "allocations.h"
#include "models.h"

enum { RANKS = 3, MANY_ROWS = 9001 };

static oar_status sum_biases(oar_context *context, int64_t rows) {
  static float x[MANY_ROWS][3], y[MANY_ROWS][3];
  for (int64_t i = 0; i < rows; ++i)
    x[i][0] = x[i][1] = x[i][2] = (float)i;
  oar_tensor input = {x, OAR_FLOAT32, 2, {rows, 3}, NULL, false};
  oar_tensor output = {y, OAR_FLOAT32, 2, {rows, 3}, NULL, false};
  oar_call call = make_call(&input, 1, &output);
  oar_status status = oar_run(context, &call, &error);
  for (int64_t i = 0; status == OAR_OK && i < rows; ++i)
    CHECK(y[i][0] == 3 * i + 45 && y[i][1] == 3 * i + 66 && y[i][2] == 3 * i + 93);
  return status;
}

static void test_warm_calls_allocate_nothing(const char *path) {
  oar_model *model;
  oar_context *context;
  CHECK_OK(oar_model_load(path, NULL, &model, &error));
  CHECK_OK(oar_context_create(model, &context, &error));
  CHECK_OK(sum_biases(context, MANY_ROWS));
  int before = allocations;
  for (int64_t rows = MANY_ROWS; rows >= 0; rows -= 899)
    CHECK_OK(sum_biases(context, rows));
  CHECK(allocations == before);
  oar_context_free(context);
  oar_model_free(model);
}

/* Each of one rank's allocations fails in turn. No rank hangs, and the next call is right. */
static void test_each_allocation_of_a_call_may_fail(const char *path) {
  oar_model *model;
  CHECK_OK(oar_model_load(path, NULL, &model, &error));
  oar_status status = OAR_OUT_OF_MEMORY;
  for (int count = 0; status != OAR_OK; ++count) {
    oar_context *context;
    CHECK_OK(oar_context_create(model, &context, &error));
    if (oar_model_rank(model) == 1)
      failing_allocation = allocations + count;
    status = sum_biases(context, MANY_ROWS);
    failing_allocation = -1;
    CHECK(status == OAR_OK
              ? count > 2
              : status == OAR_OUT_OF_MEMORY && strstr(error.message, "rank 1: out of"));
    CHECK_OK(sum_biases(context, MANY_ROWS));
    oar_context_free(context);
  }
  oar_model_free(model);
}

static void test_ragged_blocks(void) {
  oar_model *model;
  oar_context *context;
  CHECK_OK(oar_model_load("dispatch_simt.oar", NULL, &model, &error));
  CHECK_OK(oar_context_create(model, &context, &error));
  int32_t x[RANKS][RANKS][4][2], y[RANKS][4][2], rank = oar_model_rank(model);
  int64_t counts[RANKS][RANKS][2], received[RANKS][2];
  for (int from = 0; from < RANKS; ++from)
    for (int to = 0; to < RANKS; ++to) {
      counts[from][to][0] = from;
      counts[from][to][1] = to;
      for (int row = 0; row < 4; ++row)
        x[from][to][row][0] = x[from][to][row][1] = 100 * from + 10 * to + row;
    }
  oar_tensor inputs[] = {{x, OAR_INT32, 4, {RANKS, RANKS, 4, 2}, NULL, false},
                         {counts, OAR_INT64, 3, {RANKS, RANKS, 2}, NULL, false}};
  oar_tensor outputs[] = {{y, OAR_INT32, 3, {RANKS, 4, 2}, NULL, false},
                          {received, OAR_INT64, 2, {RANKS, 2}, NULL, false}};
  oar_call call = {sizeof call, NULL, NULL, inputs, 2, outputs, 2};
  CHECK_OK(oar_run(context, &call, &error));
  for (int from = 0; from < RANKS; ++from)
    for (int row = 0; row < 4; ++row)
      CHECK(received[from][0] == from && received[from][1] == rank &&
            y[from][row][1] == (row < from + rank ? x[from][rank][row][1] : -1));
  counts[2][1][0] = counts[2][1][1] = INT64_MAX;
  CHECK_FAILS(oar_run(context, &call, &error), OAR_CHECK_FAILED, "rank 2: a block has room for");
  CHECK(oar_run(context, &call, NULL) == OAR_CHECK_FAILED);
  oar_context_free(context);
  oar_model_free(model);
}

int main(void) {
  const char *paths[] = {"summed_biases.oar", "summed_biases_simt.oar"};
  for (size_t i = 0; i < 2; ++i) {
    test_warm_calls_allocate_nothing(paths[i]);
    test_each_allocation_of_a_call_may_fail(paths[i]);
  }
  test_ragged_blocks();
  oar_model *model;
  CHECK_FAILS(oar_model_load("every_kind.oar", NULL, &model, &error), OAR_INVALID_ARGUMENT,
              "but the MPI job has 3");
}
