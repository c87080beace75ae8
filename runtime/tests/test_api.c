/* The application's API, used rightly and wrongly. */

#include <pthread.h>

#include "allocations.h"
#include "models.h"

static const oar_load_options THREE_THREADS = {.struct_size = sizeof THREE_THREADS, .threads = 3};

static void test_description(const oar_model *model) {
  const oar_entry_point *entry = oar_model_entry_point(model, NULL);
  CHECK(entry == oar_model_entry_point(model, "forward") && !oar_model_entry_point(model, "none"));
  CHECK(oar_input_count(entry) == 2 && oar_output_count(entry) == 1);
  CHECK(!oar_input_info(entry, 2) && !oar_output_info(entry, 1) && !oar_model_has_state(model));
  const oar_tensor_info *shift = oar_input_info(entry, 1);
  CHECK(strcmp(shift->name, "shift") == 0 && shift->optional && !shift->written);
  CHECK(shift->shape[0] == -1 && strcmp(shift->dynamic_sizes[0], "n") == 0);
  CHECK(shift->shape[1] == 3 && !shift->dynamic_sizes[1] && shift->example_shape[0] == 2);
  size_t size;
  const void *note = oar_model_section(model, "note", &size);
  CHECK(size == 19 && memcmp(note, "an oar needs a lock", size) == 0);
  CHECK(!oar_model_section(model, "none", &size));
}

static void test_warm_calls_allocate_nothing(oar_context *context) {
  int before = allocations;
  check_affine(context, MAX_ROWS);
  CHECK(allocations > before);
  before = allocations;
  for (int rows = MAX_ROWS; rows >= 0; rows -= 50)
    check_affine(context, rows);
  CHECK(allocations == before);
}

static void test_second_entry_point(const oar_model *model, oar_context *context) {
  int16_t in[2] = {-3, 4}, out[2];
  oar_tensor input = {in, OAR_INT16, 1, {2}, NULL, false},
             output = {out, OAR_INT16, 1, {2}, NULL, false};
  oar_call call = make_call(&input, 1, &output);
  call.entry_point = oar_model_entry_point(model, "echo");
  CHECK_OK(oar_run(context, &call, &error));
  CHECK(out[0] == -3 && out[1] == 4);
}

static void test_output_over_input(oar_context *context) {
  affine_call c;
  prepare_affine(context, 100, &c);
  c.output.data = &c.x[0][1];
  run_affine(context, &c);
}

static void count_launch(void *count, const char *kernel, const char *label, double seconds) {
  CHECK(strncmp(kernel, label, strlen(kernel)) == 0 && seconds > 0);
  ++*(int *)count;
}

static void test_profile(oar_context *context) {
  affine_call c;
  int launches = 0;
  oar_profile profile = {{sizeof profile, OAR_EXTENSION_PROFILE, NULL}, count_launch, &launches};
  prepare_affine(context, 9, &c);
  c.call.extensions = &profile.extension;
  run_affine(context, &c);
  CHECK(launches == 3);
  profile.extension.type = 99;
  CHECK_FAILS(oar_run(context, &c.call, &error), OAR_UNSUPPORTED, "no extension of type 99");
}

#define CHECK_REFUSED(change, words)                                                               \
  do {                                                                                             \
    prepare_affine(context, 4, &c);                                                                \
    change;                                                                                        \
    CHECK(oar_run(context, &c.call, NULL) == OAR_INVALID_ARGUMENT);                                \
    CHECK_FAILS(oar_run(context, &c.call, &error), OAR_INVALID_ARGUMENT, words);                   \
  } while (0)

static void test_wrong_calls(oar_context *context, const oar_model *other) {
  affine_call c;
  const int64_t columns_first[] = {4, 16}, far[] = {INT64_MAX, 4}, back[] = {INT64_MIN / 4, 4};
  CHECK_REFUSED(c.call.struct_size = 0, "struct_size");
  CHECK_REFUSED(c.call.input_count = 1, "has 1 inputs");
  CHECK_REFUSED(c.call.outputs = NULL, "and 0 outputs");
  CHECK_REFUSED(c.call.entry_point = oar_model_entry_point(other, NULL), "another model");
  CHECK_REFUSED(c.inputs[0].data = NULL, "input 'x' has no data");
  CHECK_REFUSED(c.inputs[0].dtype = (oar_dtype)200, "input 'x' has dtype unknown");
  CHECK_REFUSED(c.inputs[0].rank = -1, "input 'x' has rank -1");
  CHECK_REFUSED(c.inputs[0].shape[0] = INT64_MIN, "input 'x' has size -9223372036854775808");
  CHECK_REFUSED(c.inputs[0].strides = far, "input 'x' has strides");
  CHECK_REFUSED(c.inputs[0].strides = back, "input 'x' has strides");
  CHECK_REFUSED(c.output.shape[0] = 3, "output 'y' has size 3 on axis 0");
  CHECK_REFUSED(c.output.data = NULL, "output 'y' has no data");
  CHECK_REFUSED(c.output.data = (char *)c.y + 1, "output 'y' must be dense and aligned");
  CHECK_REFUSED(c.output.strides = columns_first, "output 'y' must be dense and aligned");
  CHECK_FAILS(oar_run(NULL, &c.call, &error), OAR_INVALID_ARGUMENT, "NULL");
  check_affine(context, 4);
}

static void test_wrong_loads(void) {
  oar_model *model;
  CHECK_FAILS(oar_model_load("none.oar", NULL, &model, &error), OAR_IO_ERROR, "none.oar: No such");
  CHECK(!model);
  CHECK_FAILS(oar_model_load(NULL, NULL, &model, &error), OAR_INVALID_ARGUMENT, "NULL");
  oar_load_options options = {.threads = -1};
  CHECK_FAILS(oar_model_load("affine.oar", &options, &model, &error), OAR_INVALID_ARGUMENT, "size");
  options.struct_size = sizeof options;
  CHECK_FAILS(oar_model_load("affine.oar", &options, &model, &error), OAR_INVALID_ARGUMENT, "-1");
}

static void *call_repeatedly(void *model) {
  oar_context *context;
  CHECK_OK(oar_context_create(model, &context, &error));
  for (int rows = 0; rows < MAX_ROWS; ++rows)
    check_affine(context, rows);
  oar_context_free(context);
  return NULL;
}

static void test_threads_share_a_model(oar_model *model) {
  pthread_t threads[4];
  for (int i = 0; i < 4; ++i)
    CHECK(pthread_create(&threads[i], NULL, call_repeatedly, model) == 0);
  for (int i = 0; i < 4; ++i)
    pthread_join(threads[i], NULL);
}

static void test_each_context_has_its_own_state(const oar_model *model) {
  oar_context *first, *second;
  CHECK(oar_model_has_state(model));
  CHECK_OK(oar_context_create(model, &first, &error));
  CHECK_OK(oar_context_create(model, &second, &error));
  check_accumulator(first, 0);
  check_accumulator(first, 1);
  check_accumulator(second, 0);

  int64_t ids[3] = {1, 1, 1};
  float both[3];
  oar_tensor inputs[2] = {{ids, OAR_INT64, 1, {3}, NULL, false},
                          {both, OAR_FLOAT32, 1, {3}, NULL, false}};
  oar_call call = make_call(inputs, 2, &inputs[1]);
  CHECK_FAILS(oar_run(first, &call, &error), OAR_INVALID_ARGUMENT,
              "input 'copy' shares memory with output 'total'");
  oar_context_free(first);
  oar_context_free(second);
}

/* LeakSanitizer sees to the clean-up. */
static void test_each_allocation_may_fail(void) {
  oar_status status = OAR_OUT_OF_MEMORY;
  for (int count = 0; status != OAR_OK; ++count) {
    oar_model *model = NULL;
    oar_context *context = NULL;
    affine_call c;
    failing_allocation = allocations + count;
    status = oar_model_load("affine.oar", &THREE_THREADS, &model, &error);
    if (status == OAR_OK)
      status = oar_context_create(model, &context, &error);
    if (status == OAR_OK) {
      prepare_affine(context, 50, &c);
      status = oar_run(context, &c.call, &error);
      CHECK((status == OAR_OK) == (allocations <= failing_allocation));
      failing_allocation = -1;
      run_affine(context, &c);
    }
    CHECK(status == OAR_OK || status == OAR_OUT_OF_MEMORY || strstr(error.message, "be mapped"));
    oar_context_free(context);
    oar_model_free(model);
  }
}

int main(void) {
  oar_model *affine, *accumulator;
  oar_context *context;
  CHECK_OK(oar_model_load("affine.oar", &THREE_THREADS, &affine, &error));
  CHECK_OK(oar_model_load("accumulator.oar", NULL, &accumulator, &error));
  CHECK_OK(oar_context_create(affine, &context, &error));
  test_description(affine);
  test_warm_calls_allocate_nothing(context);
  test_second_entry_point(affine, context);
  test_output_over_input(context);
  test_profile(context);
  test_wrong_calls(context, accumulator);
  test_wrong_loads();
  test_threads_share_a_model(affine);
  test_each_context_has_its_own_state(accumulator);
  oar_context_free(context);
  oar_model_free(affine);
  oar_model_free(accumulator);
  test_each_allocation_may_fail();
}
