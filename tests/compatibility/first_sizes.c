/* Calls the library as a program does that was built against the first release. Its structs have
 * that release's sizes, and whatever follows them in memory is garbage. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "oarlock.h"

enum { OPTIONS_BYTES = 40, CALL_BYTES = 56, PROFILE_BYTES = 40, GENERATION_BYTES = 96 };

static oar_error error;

static void expect(oar_status wanted, oar_status status) {
  if (status != wanted) {
    fprintf(stderr, "status %d: %s\n", status, error.message);
    exit(1);
  }
}

static void with_size(void *structure, size_t present_bytes, size_t first_bytes) {
  memset(structure, 0xFF, present_bytes);
  memset(structure, 0, first_bytes);
  memcpy(structure, &first_bytes, sizeof first_bytes);
}

static void count(void *launches, const char *kernel, const char *label, double seconds) {
  (void)kernel, (void)label, (void)seconds;
  ++*(int *)launches;
}

int main(int argc, char **argv) {
  oar_load_options options;
  oar_model *model;
  oar_context *context;
  with_size(&options, sizeof options, OPTIONS_BYTES);
  expect(OAR_OK, oar_model_load(argv[argc - 1], &options, &model, &error));
  expect(OAR_OK, oar_context_create(model, &context, &error));

  int launches = 0;
  oar_profile profile;
  with_size(&profile, sizeof profile, PROFILE_BYTES);
  profile.extension.type = OAR_EXTENSION_PROFILE;
  profile.report = count;
  profile.user_data = &launches;

  float x[3] = {1, 2, 3}, y[3];
  oar_tensor inputs[2] = {{.data = x, .dtype = OAR_FLOAT32, .rank = 2, .shape = {1, 3}}};
  oar_tensor output = {.data = y};
  oar_call call;
  with_size(&call, sizeof call, CALL_BYTES);
  call.extensions = &profile.extension;
  call.inputs = inputs;
  call.input_count = 2;
  call.outputs = &output;
  call.output_count = 1;
  expect(OAR_OK, oar_infer_outputs(context, &call, &error));
  expect(OAR_OK, oar_run(context, &call, &error));
  printf("%g %g %g in %d launches\n", y[0], y[1], y[2], launches);

  /* The model is what it objects to. A wrong size would be OAR_INVALID_ARGUMENT. */
  oar_generation generation;
  with_size(&generation, sizeof generation, GENERATION_BYTES);
  expect(OAR_UNSUPPORTED, oar_generate(context, &generation, &error));
  oar_context_free(context);
  oar_model_free(model);
}
