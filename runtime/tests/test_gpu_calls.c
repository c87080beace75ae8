/* The `simt` device, and the `cuda` device on the stand-in driver of tests/devices. */

#include <dlfcn.h>

#include "driver.h"
#include "models.h"

static void count_launch(void *count, const char *kernel, const char *label, double seconds) {
  (void)kernel, (void)label;
  *(int *)count += seconds > 0;
}

static void test_calls(oar_context *context) {
  /* More sizes than there are graphs, with memory that keeps growing. */
  for (int rows = 0; rows < 80; ++rows)
    check_affine(context, rows);
  affine_call c;
  prepare_affine(context, MAX_ROWS, &c);
  int launches = 0;
  oar_profile profile = {{sizeof profile, OAR_EXTENSION_PROFILE, NULL}, count_launch, &launches};
  c.call.extensions = &profile.extension;
  run_affine(context, &c);
  CHECK(launches == 4);
}

/* The application's own use of the GPU goes through the device's table too. */
static void test_tensors_on_the_gpu(oar_context *context) {
  oar_driver gpu = {0};
  oar_device_queue *queue;
  oar_device_error cause;
  CHECK_OK(oar_driver_open("cuda", "cuda", 0, 0, &gpu, &error));
  CHECK(gpu.api->create_queue(gpu.device, &queue, &cause) == OAR_DEVICE_OK);

  /* The output is aligned or not, and apart from the input or over it. */
  static const int OUTPUT_STARTS[] = {16, 17, 0, 3};
  for (size_t i = 0; i < sizeof OUTPUT_STARTS / sizeof *OUTPUT_STARTS; ++i) {
    float values[32];
    for (int k = 0; k < 32; ++k)
      values[k] = (float)k;
    oar_block block = {0};
    oar_status sent = oar_upload(&gpu, queue, values, sizeof values, &block, &error);
    CHECK_OK(oar_finish_queue(&gpu, queue, sent, &(oar_device_fault){0}, &error));

    int start = OUTPUT_STARTS[i];
    oar_tensor inputs[2] = {{block.memory, OAR_FLOAT32, 2, {4, 3}, NULL, true}};
    oar_tensor output = {.data = (float *)block.memory + start, .on_device = true};
    oar_call call = make_call(inputs, 2, &output);
    CHECK_OK(oar_infer_outputs(context, &call, &error));
    CHECK_OK(oar_run(context, &call, &error));

    oar_device_buffer whole = {block.memory, 0, sizeof values};
    CHECK(gpu.api->download(queue, &whole, values, &cause) == OAR_DEVICE_OK);
    CHECK_OK(oar_finish_queue(&gpu, queue, OAR_OK, &(oar_device_fault){0}, &error));
    for (int k = 0, j = -start; k < 32; ++k, ++j)
      CHECK(values[k] == (j >= 0 && j < 12 ? 2 * (j + 10 * (j % 3 + 1) + 1) : k));

    output.data = values;
    CHECK_FAILS(oar_run(context, &call, &error), OAR_INVALID_ARGUMENT,
                "output 'y' does not lie in the memory of a GPU");
    output.on_device = false;
    CHECK_OK(oar_run(context, &call, &error));
    oar_release_on_device(&gpu, &block);
  }
  gpu.api->destroy_queue(queue);
  oar_driver_close(&gpu);
}

static void with_context(const char *path, void (*test)(oar_context *)) {
  oar_model *model;
  oar_context *context;
  CHECK_OK(oar_model_load(path, NULL, &model, &error));
  CHECK_OK(oar_context_create(model, &context, &error));
  test(context);
  oar_context_free(context);
  oar_model_free(model);
}

/* LeakSanitizer sees what a failure leaves behind on the host. */
static void test_each_failure(void (*set)(const char *, int64_t)) {
  oar_status status = OAR_DEVICE_ERROR;
  for (int64_t position = 1; position < 150; ++position) {
    set("failing_call", position);
    oar_model *model;
    oar_context *context = NULL;
    float x[2][12] = {{0}}, box[4][8];
    int64_t words[17];
    oar_tensor input = {x, OAR_FLOAT32, 2, {2, 12}, NULL, false};
    oar_tensor outputs[] = {{box, OAR_FLOAT32, 2, {4, 8}, NULL, false},
                            {words, OAR_INT64, 1, {17}, NULL, false}};
    oar_call call = make_call(&input, 1, outputs);
    call.output_count = 2;
    if ((status = oar_model_load("box_cuda.oar", NULL, &model, &error)) == OAR_OK &&
        (status = oar_context_create(model, &context, &error)) == OAR_OK)
      status = oar_run(context, &call, &error);
    CHECK(status == OAR_OK ? words[16] == 77 && position > 10 : strlen(error.message) > 0);
    oar_context_free(context);
    oar_model_free(model);
  }
  CHECK(status == OAR_OK);
}

int main(void) {
  void *stand_in = dlopen("./libcuda.so.1", RTLD_NOW);
  CHECK(stand_in);
  with_context("affine_simt.oar", test_calls);
  with_context("affine_cuda.oar", test_calls);
  with_context("affine_cuda.oar", test_tensors_on_the_gpu);
  test_each_failure((void (*)(const char *, int64_t))dlsym(stand_in, "stand_in_set"));
  const char *(*report)(const char *) =
      (const char *(*)(const char *))dlsym(stand_in, "stand_in_report");
  CHECK(!*report("violations") && !*report("live"));
}
