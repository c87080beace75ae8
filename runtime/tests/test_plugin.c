/* The device ABI is enough for a device that is not the CPU: remote_device.c. */

#include "models.h"

static oar_status load(const char *path, const char *device, oar_model **model) {
  oar_load_options options = {.struct_size = sizeof options, .device = device};
  return oar_model_load(path, &options, model, &error);
}

static void ignore(void *user_data, const char *kernel, const char *label, double seconds) {
  (void)user_data, (void)kernel, (void)label, (void)seconds;
}

static void test_stateless_model(oar_context *context) {
  check_affine(context, 5);
  check_affine(context, 0);
  affine_call c;
  prepare_affine(context, MAX_ROWS, &c);
  CHECK_FAILS(oar_run(context, &c.call, &error), OAR_DEVICE_ERROR, "the launch is too large");
  oar_profile profile = {{sizeof profile, OAR_EXTENSION_PROFILE, NULL}, ignore, NULL};
  c.call.extensions = &profile.extension;
  CHECK_FAILS(oar_run(context, &c.call, &error), OAR_UNSUPPORTED, "'remote' cannot time");
  check_affine(context, 200);
}

static void test_model_with_state(oar_context *context) {
  check_accumulator(context, 0);
  check_accumulator(context, 1);
}

static void with_context(const char *path, void (*test)(oar_context *)) {
  oar_model *model;
  oar_context *context;
  CHECK_OK(load(path, "./working.so", &model));
  CHECK_OK(oar_context_create(model, &context, &error));
  test(context);
  oar_context_free(context);
  oar_model_free(model);
}

int main(void) {
  oar_model *model;
  const char *path = "affine_remote.oar";
  with_context(path, test_stateless_model);
  with_context("accumulator_remote.oar", test_model_with_state);
  CHECK_FAILS(load(path, NULL, &model), OAR_UNSUPPORTED, "no device 'remote'");
  CHECK_FAILS(load(path, "cpu", &model), OAR_UNSUPPORTED, "for the device 'remote', not for 'cpu'");
  CHECK_FAILS(load(path, "./none.so", &model), OAR_DEVICE_ERROR, "none.so");
  CHECK_FAILS(load(path, "./no_symbol.so", &model), OAR_DEVICE_ERROR, "oar_device_plugin");
  CHECK_FAILS(load(path, "./newer_major.so", &model), OAR_UNSUPPORTED, "ABI version 2");
  CHECK_FAILS(load(path, "./short_table.so", &model), OAR_DEVICE_ERROR, "incomplete table");
}
