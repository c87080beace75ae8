/* Reading and writing a context's state, on the CPU and on a device with memory of its own. */

#include "models.h"

static oar_tensor three(float *values) {
  return (oar_tensor){.data = values, .dtype = OAR_FLOAT32, .rank = 1, .shape = {3}};
}

static void test_listing(const oar_model *model) {
  const oar_tensor_info *info = oar_state_info(model, 0);
  CHECK(oar_state_count(model) == 1 && !oar_state_info(model, 1));
  CHECK(strcmp(info->name, "total") == 0 && info->dtype == OAR_FLOAT32);
  CHECK(info->rank == 1 && info->shape[0] == 3);
}

static void test_moving_state(oar_context *first, oar_context *second) {
  float values[3];
  oar_tensor tensor = three(values);
  CHECK_OK(oar_read_state(first, "total", &tensor, &error));
  CHECK(values[0] == 10 && values[1] == 20 && values[2] == 30);
  check_accumulator(first, 0);
  CHECK_OK(oar_read_state(first, "total", &tensor, &error));
  CHECK(values[2] == 34.5f);
  CHECK_OK(oar_write_state(second, "total", &tensor, &error));
  check_accumulator(second, 1);
}

static void test_refusals(oar_context *context) {
  float values[6] = {0};
  const int64_t stride = 2 * sizeof(float);
  oar_tensor wrong[] = {three(values), three(values), three(values),
                        three(values), three(values), three(NULL)};
  wrong[0].dtype = OAR_INT32;
  wrong[1].rank = 0;
  wrong[2].shape[0] = 4;
  wrong[3].strides = &stride;
  wrong[4].on_device = true;
  const char *causes[] = {"dtype float32, not int32",
                          "rank 1, not 0",
                          "size 3 on axis 0, not 4",
                          "dense",
                          "host's memory",
                          "host's memory"};
  for (size_t i = 0; i < sizeof wrong / sizeof *wrong; ++i) {
    CHECK_FAILS(oar_read_state(context, "total", &wrong[i], &error), OAR_INVALID_ARGUMENT,
                causes[i]);
    CHECK_FAILS(oar_write_state(context, "total", &wrong[i], &error), OAR_INVALID_ARGUMENT,
                causes[i]);
  }
  oar_tensor right = three(values);
  CHECK_FAILS(oar_read_state(context, "sum", &right, &error), OAR_INVALID_ARGUMENT,
              "no state 'sum'");
  CHECK_FAILS(oar_write_state(context, NULL, &right, &error), OAR_INVALID_ARGUMENT, "NULL");
  check_accumulator(context, 1);
}

static void test_device(const char *path, const char *device) {
  oar_load_options options = {.struct_size = sizeof options, .device = device};
  oar_model *model;
  oar_context *first, *second;
  CHECK_OK(oar_model_load(path, &options, &model, &error));
  CHECK_OK(oar_context_create(model, &first, &error));
  CHECK_OK(oar_context_create(model, &second, &error));
  test_listing(model);
  test_moving_state(first, second);
  test_refusals(first);
  oar_context_free(first);
  oar_context_free(second);
  oar_model_free(model);
}

int main(void) {
  test_device("accumulator.oar", NULL);
  test_device("accumulator_remote.oar", "./working.so");
}
