/* Binding the checkpoints that tests/weights/hand_bound.py writes, whole and damaged. */

#include <stddef.h>

#include "models.h"
#include "plan.h"
#include "weights/assembly.h"
#include "weights/matching.h"

static const char ARTIFACT[] = "weightless.oar", SCRATCH[] = "damaged.safetensors";

static void check_binds(const char *path, const char *device, const char *weights) {
  oar_load_options options = {.struct_size = sizeof options, .device = device, .weights = weights};
  oar_model *model;
  oar_context *context;
  CHECK_OK(oar_model_load(path, &options, &model, &error));
  CHECK_OK(oar_context_create(model, &context, &error));
  check_affine(context, 5);
  oar_context_free(context);
  oar_model_free(model);
}

static void test_options(void) {
  oar_model *model;
  oar_load_options options = {.struct_size = sizeof options, .weights = "whole.safetensors"};
  CHECK_FAILS(oar_model_load("affine.oar", &options, &model, &error), OAR_INVALID_ARGUMENT,
              "no weights that a checkpoint can replace");
  /* A program that was built before the field existed. */
  options.struct_size = offsetof(oar_load_options, weights);
  CHECK_FAILS(oar_model_load(ARTIFACT, &options, &model, &error), OAR_INVALID_ARGUMENT,
              "compiled without its weights");
}

/* All that loading does with a checkpoint, but for the kernels. */
static bool reads(const oar_parameters *parameters, const char *path) {
  oar_checkpoint checkpoint = {0};
  oar_status status = oar_open_matching(path, parameters, &checkpoint, &error);
  for (size_t i = 0; status == OAR_OK && i < parameters->count; ++i) {
    const oar_parameter *parameter = &parameters->items[i];
    const oar_form *form = oar_find_form(&checkpoint, parameter);
    void *data = malloc(parameter->size);
    status = form ? oar_assemble(&checkpoint, parameter, form, data, &error) : OAR_OK;
    free(data);
  }
  oar_checkpoint_close(&checkpoint);
  return status == OAR_OK;
}

/* Writes each damaged copy of `original` to `copy`, which is `checkpoint` or a part of it. */
static void test_damaged_file(const oar_parameters *parameters, const char *original,
                              const char *copy, const char *checkpoint) {
  static const char REPLACEMENTS[] = "\0\"\\{}[],:u09- \xff";
  size_t size, refused = 0;
  unsigned char *bytes = read_file(original, &size);
  for (size_t length = 1; length < size; ++length) {
    write_file(copy, bytes, length);
    CHECK(!reads(parameters, checkpoint));
  }
  for (size_t i = 0; i < size; ++i) {
    unsigned char was = bytes[i];
    for (size_t j = 0; j + 1 < sizeof REPLACEMENTS; ++j) {
      bytes[i] = (unsigned char)REPLACEMENTS[j];
      write_file(copy, bytes, size);
      refused += !reads(parameters, checkpoint);
    }
    bytes[i] = was;
  }
  write_file(copy, bytes, size);
  CHECK(refused > 5 * size && reads(parameters, checkpoint));
  free(bytes);
}

static void test_hostile_headers(const oar_parameters *parameters) {
  static const char *const HEADERS[] = {
      "{\"half\":{\"dtype\":\"F32\",\"shape\":[3],\"data_offsets\":[0,99999999999999999999]}}",
      "{\"half\":{\"dtype\":\"F32\",\"shape\":[4611686018427387907],\"data_offsets\":[0,12]}}",
      "{\"half\":{\"dtype\":\"F32\",\"shape\":[3,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]}}",
      "{\"half\":{\"dtype\":\"X\",\"shape\":[3],\"data_offsets\":[0,0]}}",
      "{\"\\ud83d\\u",
      "{\"\\ud83d\\u0041\":1}",
      "{\"\\",
  };
  for (size_t i = 0; i < OAR_COUNT(HEADERS); ++i) {
    unsigned char bytes[256] = {(unsigned char)strlen(HEADERS[i])};
    memcpy(bytes + 8, HEADERS[i], bytes[0]);
    write_file(SCRATCH, bytes, sizeof bytes);
    CHECK(!reads(parameters, SCRATCH));
  }
}

/* Damage behind the checksums: a recipe that is accepted never leaves its tensors. */
static void test_damaged_recipe(oar_plan *plan) {
  oar_region *section = &plan->artifact.sections[0];
  uint64_t *words = malloc(section->size);
  section->data = memcpy(words, section->data, section->size);
  size_t refused = 0;
  for (size_t i = 0; i < section->size / 8; ++i) {
    uint64_t was = words[i];
    const uint64_t others[] = {0, was + 1, was - 1, was + 8, 1ull << 55, INT64_MAX, UINT64_MAX};
    for (size_t j = 0; j < OAR_COUNT(others); ++j) {
      words[i] = others[j];
      oar_recipe recipe = {0};
      if (oar_read_recipe(&plan->artifact, plan->kernel_count, 0, &recipe, &error) != OAR_OK)
        ++refused;
      else
        refused += !reads(&recipe.parameters, "shards");
    }
    words[i] = was;
  }
  CHECK(refused > section->size / 2);
  free(words);
}

int main(void) {
  const char *checkpoints[] = {"whole.safetensors", "shards"};
  for (size_t i = 0; i < OAR_COUNT(checkpoints); ++i) {
    check_binds(ARTIFACT, NULL, checkpoints[i]);
    check_binds("weightless_remote.oar", "./working.so", checkpoints[i]);
  }
  test_options();

  oar_plan plan = {0};
  CHECK_OK(oar_plan_open(ARTIFACT, &plan, &error));
  const oar_parameters *parameters = &plan.recipe.parameters;
  const char *index = "shards/model.safetensors.index.json";
  test_damaged_file(parameters, "whole.safetensors", SCRATCH, SCRATCH);
  test_damaged_file(parameters, index, index, "shards");
  test_hostile_headers(parameters);
  test_damaged_recipe(&plan);
  oar_plan_close(&plan);
}
