#include "model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "weights/placement.h"

enum { MAX_THREADS = 1024, FIRST_OPTIONS_SIZE = offsetof(oar_load_options, weights) };

static oar_status load_program(oar_model *model, oar_error *error) {
  const oar_plan *plan = &model->plan;
  oar_device_code code = {.struct_size = sizeof code,
                          .architecture = plan->architecture,
                          .features = plan->features,
                          .feature_count = plan->feature_count,
                          .data = plan->artifact.code.data,
                          .size = plan->artifact.code.size,
                          .symbols = plan->kernels,
                          .symbol_count = plan->kernel_count};
  oar_device_program *program;
  oar_device_error cause;
  OAR_TRY(oar_device_outcome(
      model->driver.api->load_program(model->driver.device, &code, &program, &cause), &cause,
      error));
  model->program = program;
  return OAR_OK;
}

static oar_status load(const char *path, const oar_load_options *options, oar_model *model,
                       oar_checkpoint *checkpoint, oar_error *error) {
  const char *weights = options->struct_size == FIRST_OPTIONS_SIZE ? NULL : options->weights;
  OAR_TRY(oar_plan_open(path, &model->plan, error));
  OAR_TRY(oar_open_weights(&model->plan, weights, checkpoint, error));
  OAR_TRY(oar_driver_open(options->device, model->plan.device, options->threads, &model->driver,
                          error));
  OAR_TRY(load_program(model, error));
  return oar_place_weights(model, weights ? checkpoint : NULL, error);
}

oar_status oar_model_load(const char *path, const oar_load_options *options, oar_model **model,
                          oar_error *error) {
  static const oar_load_options DEFAULTS = {.struct_size = sizeof DEFAULTS};
  if (model)
    *model = NULL;
  if (!path || !model)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the path or the place for the model is NULL");
  options = options ? options : &DEFAULTS;
  if (options->struct_size != sizeof *options && options->struct_size != FIRST_OPTIONS_SIZE)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "oar_load_options.struct_size is %zu, but this runtime knows only %zu",
                    options->struct_size, sizeof *options);
  if (options->threads < 0 || options->threads > MAX_THREADS)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "threads must be from 1 to %d, not %" PRId32,
                    MAX_THREADS, options->threads);

  oar_model *loaded = calloc(1, sizeof *loaded);
  if (!loaded)
    return oar_fail_to_allocate(error);
  oar_error cause;
  oar_checkpoint checkpoint = {0};
  oar_status status = load(path, options, loaded, &checkpoint, &cause);
  oar_checkpoint_close(&checkpoint);
  if (status != OAR_OK) {
    oar_model_free(loaded);
    return oar_fail(error, status, "cannot load %.400s: %s", path, cause.message);
  }
  *model = loaded;
  return OAR_OK;
}

void oar_model_free(oar_model *model) {
  if (!model)
    return;
  for (size_t i = 0; model->weights && i < model->plan.artifact.weight_count; ++i)
    oar_release_on_device(&model->driver, &model->weights[i]);
  free(model->weights);
  if (model->program)
    model->driver.api->unload_program(model->driver.device, model->program);
  oar_driver_close(&model->driver);
  oar_plan_close(&model->plan);
  free(model);
}

bool oar_model_has_state(const oar_model *model) { return model->plan.state_count > 0; }

const void *oar_model_section(const oar_model *model, const char *name, size_t *size) {
  const oar_artifact *artifact = &model->plan.artifact;
  for (size_t i = 0; i < artifact->section_count; ++i)
    if (strcmp(name, artifact->sections[i].name) == 0) {
      *size = artifact->sections[i].size;
      return artifact->sections[i].data;
    }
  *size = 0;
  return NULL;
}

const oar_entry_point *oar_model_entry_point(const oar_model *model, const char *name) {
  for (size_t i = 0; i < model->plan.entry_point_count; ++i)
    if (!name || strcmp(name, model->plan.entry_points[i].name) == 0)
      return &model->plan.entry_points[i];
  return NULL;
}

size_t oar_input_count(const oar_entry_point *entry_point) { return entry_point->input_count; }

size_t oar_output_count(const oar_entry_point *entry_point) { return entry_point->output_count; }

const oar_tensor_info *oar_input_info(const oar_entry_point *entry_point, size_t index) {
  return index < entry_point->input_count ? &entry_point->inputs[index].info : NULL;
}

const oar_tensor_info *oar_output_info(const oar_entry_point *entry_point, size_t index) {
  return index < entry_point->output_count ? &entry_point->outputs[index].info : NULL;
}
