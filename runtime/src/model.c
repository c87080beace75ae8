#include "model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "weights/placement.h"

enum { MAX_THREADS = 1024 };

static oar_status load_program(oar_model *model, oar_side side, const oar_device_code *code,
                               oar_error *error) {
  const oar_driver *driver = oar_driver_on(model, side);
  oar_device_program *program;
  oar_device_error cause;
  OAR_TRY(oar_device_outcome(driver->api->load_program(driver->device, code, &program, &cause),
                             &cause, error));
  model->programs[side] = program;
  return OAR_OK;
}

static oar_status load_device_program(oar_model *model, oar_error *error) {
  const oar_plan *plan = &model->plan;
  oar_device_code code = {.struct_size = sizeof code,
                          .architecture = plan->architecture,
                          .features = plan->features,
                          .feature_count = plan->feature_count,
                          .data = plan->artifact.code.data,
                          .size = plan->artifact.code.size,
                          .symbols = plan->kernels,
                          .symbol_count = plan->fallback.first_kernel};
  return load_program(model, OAR_ON_DEVICE, &code, error);
}

static oar_status open_host(oar_model *model, int32_t threads, oar_error *error) {
  const oar_fallback *fallback = &model->plan.fallback;
  oar_device_code code = {.struct_size = sizeof code,
                          .architecture = fallback->architecture,
                          .features = fallback->features,
                          .feature_count = fallback->feature_count,
                          .data = fallback->code.data,
                          .size = fallback->code.size,
                          .symbols = model->plan.kernels + fallback->first_kernel,
                          .symbol_count = model->plan.kernel_count - fallback->first_kernel};
  OAR_TRY(oar_driver_open(NULL, "cpu", threads, 0, &model->host_driver, error));
  if (model->plan.variants.count > 0 && model->driver.host_copies)
    model->host_driver.lender = &model->driver;
  return fallback->is_present ? load_program(model, OAR_ON_HOST, &code, error) : OAR_OK;
}

static int32_t thread_count(const oar_load_options *options, const oar_job *job) {
  return options->threads == 0 && job ? job->threads : options->threads;
}

static oar_status open_device(const oar_load_options *options, oar_model *model, oar_error *error) {
  const oar_job *job = model->ranks.job;
  OAR_TRY(oar_plan_read(&model->plan, job ? job->all.position : 0, error));
  OAR_TRY(oar_open_weights(&model->plan, options->weights, &model->checkpoint, error));
  model->has_checkpoint = options->weights != NULL;
  OAR_TRY(oar_driver_open(options->device, model->plan.device, thread_count(options, job),
                          job ? job->host_position : 0, &model->driver, error));
  return load_device_program(model, error);
}

static oar_status move_to_host(oar_model *model, size_t weight, oar_device_queue *queue,
                               oar_error *error) {
  const oar_driver *driver = &model->driver;
  oar_block *placed = &model->weights[OAR_ON_DEVICE][weight];
  oar_device_buffer source = {placed->memory, 0, placed->capacity};
  OAR_TRY(oar_reserve_on_host(&model->starts[weight], source.size, error));
  oar_device_error cause;
  oar_status status = oar_device_outcome(
      driver->api->download(queue, &source, model->starts[weight].memory, &cause), &cause, error);
  OAR_TRY(oar_finish_queue(driver, queue, status, &(oar_device_fault){0}, error));
  oar_release_on_device(driver, placed);
  return OAR_OK;
}

/* What a launch of the binding makes cannot be read from a file, so it is kept for each context
 * that starts a state from it. `is_only_start` has room for a flag for each weight. */
static oar_status bind_checkpoint(oar_model *model, bool *is_only_start, oar_error *error) {
  oar_plan *plan = &model->plan;
  bool has_any = false;
  for (const oar_state *state = plan->states; state < plan->states + plan->state_count; ++state) {
    if (state->is_zeroed || !plan->recipe.slots[state->initial_weight].is_computed)
      continue;
    oar_side side = oar_home(state->sides);
    bool *is_placed = &plan->fallback.weights[state->initial_weight].has[side];
    if (!*is_placed && side == OAR_ON_DEVICE && state->size > 0)
      has_any = is_only_start[state->initial_weight] = true;
    *is_placed = true;
  }
  OAR_TRY(oar_place_weights(model, &model->checkpoint, error));
  if (!has_any || model->driver.uses_host_memory)
    return OAR_OK;
  oar_device_queue *queue;
  OAR_TRY(oar_create_queue(&model->driver, &queue, error));
  oar_status status = OAR_OK;
  for (size_t i = 0; i < plan->artifact.weight_count && status == OAR_OK; ++i)
    if (is_only_start[i])
      status = move_to_host(model, i, queue, error);
  model->driver.api->destroy_queue(queue);
  return status;
}

static oar_status fill_device(const oar_load_options *options, oar_model *model, oar_error *error) {
  if (model->plan.fallback.uses_host)
    OAR_TRY(open_host(model, thread_count(options, model->ranks.job), error));
  if (!model->has_checkpoint)
    return oar_place_weights(model, NULL, error);
  size_t count = model->plan.artifact.weight_count + 1;
  bool *flags = calloc(count, sizeof *flags);
  model->starts = calloc(count, sizeof *model->starts);
  oar_status status =
      flags && model->starts ? bind_checkpoint(model, flags, error) : oar_fail_to_allocate(error);
  free(flags);
  return status;
}

static oar_status load_own_part(const oar_load_options *options, oar_model *model,
                                oar_error *error) {
  oar_membership *ranks = &model->ranks;
  oar_status status = open_device(options, model, error);
  if (oar_has_variants(&model->plan))
    OAR_TRY(oar_choose_variant(model, status, error));
  if (status == OAR_OK)
    status = fill_device(options, model, error);
  return ranks->job ? oar_form_circles(&model->plan, &model->driver, status, ranks, error) : status;
}

static oar_status load(const char *path, const oar_load_options *options, oar_model *model,
                       oar_error *error) {
  oar_membership *ranks = &model->ranks;
  double timeout = options->timeout > 0 ? options->timeout : OAR_DEFAULT_TIMEOUT;
  OAR_TRY(oar_artifact_open(path, &model->plan.artifact, error));
  OAR_TRY(oar_join_for_mesh(&model->plan.artifact.mesh, timeout, ranks, error));
  if (!ranks->job)
    return load_own_part(options, model, error);
  OAR_TRY(oar_job_enter(ranks->job, timeout, error));
  oar_status status = load_own_part(options, model, error);
  oar_job_exit(ranks->job);
  return status;
}

static void close_checkpoint(oar_model *model) {
  oar_checkpoint_close(&model->checkpoint);
  model->checkpoint = (oar_checkpoint){0};
  model->has_checkpoint = false;
}

/* The fields that an older caller lacks stay zero. */
static oar_status read_options(const oar_load_options *given, oar_load_options *options,
                               oar_error *error) {
  size_t size = given->struct_size;
  if (size != sizeof *given && size != offsetof(oar_load_options, weights) &&
      size != offsetof(oar_load_options, timeout))
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "oar_load_options.struct_size is %zu, but this runtime knows only %zu", size,
                    sizeof *given);
  memcpy(options, given, size);
  if (options->threads < 0 || options->threads > MAX_THREADS)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "threads must be from 1 to %d, not %" PRId32,
                    MAX_THREADS, options->threads);
  if (!(options->timeout >= 0))
    return oar_fail(error, OAR_INVALID_ARGUMENT, "timeout must be above 0 seconds, not %g",
                    options->timeout);
  return OAR_OK;
}

oar_status oar_model_load(const char *path, const oar_load_options *given, oar_model **model,
                          oar_error *error) {
  if (model)
    *model = NULL;
  if (!path || !model)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the path or the place for the model is NULL");
  oar_load_options options = {0};
  if (given)
    OAR_TRY(read_options(given, &options, error));

  oar_model *loaded = calloc(1, sizeof *loaded);
  if (!loaded)
    return oar_fail_to_allocate(error);
  oar_error cause;
  oar_status status = load(path, &options, loaded, &cause);
  if (status != OAR_OK) {
    oar_model_free(loaded);
    return oar_fail(error, status, "cannot load %.400s: %s", path, cause.message);
  }
  if (!oar_model_has_state(loaded))
    close_checkpoint(loaded);
  *model = loaded;
  return OAR_OK;
}

void oar_model_free(oar_model *model) {
  if (!model)
    return;
  oar_release_circles(&model->driver, &model->ranks);
  for (oar_side side = 0; side < OAR_SIDE_COUNT; ++side) {
    const oar_driver *driver = oar_driver_on(model, side);
    for (size_t i = 0; model->weights[side] && i < model->plan.artifact.weight_count; ++i)
      oar_release_on_device(driver, &model->weights[side][i]);
    free(model->weights[side]);
    if (model->programs[side])
      driver->api->unload_program(driver->device, model->programs[side]);
  }
  for (size_t i = 0; model->starts && i < model->plan.artifact.weight_count; ++i)
    oar_release_on_host(&model->starts[i]);
  free(model->starts);
  oar_driver_close(&model->driver);
  oar_driver_close(&model->host_driver);
  close_checkpoint(model);
  oar_plan_close(&model->plan);
  free(model);
}

bool oar_model_has_state(const oar_model *model) { return model->plan.state_count > 0; }

int32_t oar_model_rank(const oar_model *model) { return model->plan.rank; }

const void *oar_model_section(const oar_model *model, const char *name, size_t *size) {
  const oar_region *section = oar_find_section(&model->plan.artifact, name);
  *size = section ? section->size : 0;
  return section ? section->data : NULL;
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
