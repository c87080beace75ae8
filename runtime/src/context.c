#include "context.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "error.h"
#include "ranks/flights.h"
#include "weights/assembly.h"
#include "weights/matching.h"

/* calloc may return NULL for nothing, which would look like a failure. */
static void *zeroed(size_t count, size_t item_size) { return calloc(count + 1, item_size); }

static oar_status create_frame(const oar_entry_point *entry, oar_frame *frame, oar_error *error) {
  size_t most_buffers = 0, most_scalars = 0;
  for (size_t i = 0; i < entry->step_count; ++i) {
    const oar_step *step = &entry->steps[i];
    most_buffers = step->buffer_count > most_buffers ? step->buffer_count : most_buffers;
    most_scalars = step->scalar_count > most_scalars ? step->scalar_count : most_scalars;
  }
  frame->entry = entry;
  frame->binding.dimensions = zeroed(entry->dimension_count, sizeof(int64_t));
  frame->binding.values = zeroed(entry->expression_count, sizeof(int64_t));
  frame->buffers = zeroed(most_buffers, sizeof *frame->buffers);
  frame->scalars = zeroed(most_scalars, sizeof *frame->scalars);
  frame->seconds = zeroed(entry->step_count, sizeof *frame->seconds);
  frame->earlier_seconds = zeroed(entry->step_count, sizeof *frame->earlier_seconds);
  frame->truths = zeroed(entry->step_count, sizeof *frame->truths);
  if (!frame->binding.dimensions || !frame->binding.values || !frame->buffers || !frame->scalars ||
      !frame->seconds || !frame->earlier_seconds || !frame->truths)
    return oar_fail_to_allocate(error);
  return oar_arguments_create(entry, &frame->arguments, error);
}

static void destroy_frame(const oar_driver *driver, oar_frame *frame) {
  oar_arguments_destroy(driver, &frame->arguments);
  free(frame->binding.dimensions);
  free(frame->binding.values);
  free(frame->buffers);
  free(frame->scalars);
  free(frame->seconds);
  free(frame->earlier_seconds);
  free(frame->truths);
}

/* The mapping is of a file, so a page that is dropped comes back if anything reads it again. */
static void drop_pages(const oar_region *weight) {
  uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), start = (uintptr_t)weight->data / page * page;
  madvise((void *)start, (uintptr_t)weight->data + weight->size - start, MADV_DONTNEED);
}

static oar_status send_state(oar_context *context, size_t index, const void *source,
                             oar_error *error) {
  const oar_state *state = &context->model->plan.states[index];
  const oar_driver *driver = oar_driver_on(context->model, oar_home(state->sides));
  oar_device_queue *queue = oar_queue_on(context, oar_home(state->sides));
  oar_status status =
      oar_upload(driver, queue, source, state->size, &context->states[index], error);
  return oar_finish_queue(driver, queue, status, &(oar_device_fault){0}, error);
}

/* With no form, it is zeros. */
static oar_status assemble_state(oar_context *context, size_t index, const oar_parameter *parameter,
                                 const oar_form *form, oar_error *error) {
  void *staging = calloc(1, context->model->plan.states[index].size);
  if (!staging)
    return oar_fail_to_allocate(error);
  oar_status status =
      form ? oar_assemble(&context->model->checkpoint, parameter, form, staging, error) : OAR_OK;
  if (status == OAR_OK)
    status = send_state(context, index, staging, error);
  free(staging);
  return status;
}

/* A weight that only starts a state has no place on the device: it is read from its file. */
static oar_status start_state(oar_context *context, size_t index, oar_error *error) {
  const oar_model *model = context->model;
  const oar_state *state = &model->plan.states[index];
  if (state->size == 0)
    return OAR_OK;
  if (state->is_zeroed)
    return assemble_state(context, index, NULL, NULL, error);
  if (model->starts && model->starts[state->initial_weight].capacity > 0)
    return send_state(context, index, model->starts[state->initial_weight].memory, error);
  oar_side side = oar_home(state->sides);
  const oar_driver *driver = oar_driver_on(model, side);
  const oar_block *placed = &model->weights[side][state->initial_weight];
  if (placed->capacity > 0) {
    OAR_TRY(oar_reserve_on_device(driver, &context->states[index], state->size, error));
    oar_device_buffer source = {placed->memory, 0, state->size};
    oar_device_buffer destination = {context->states[index].memory, 0, state->size};
    oar_device_error cause;
    return oar_device_outcome(
        driver->api->copy(oar_queue_on(context, side), &source, &destination, &cause), &cause,
        error);
  }
  const oar_parameter *parameter =
      model->has_checkpoint ? model->plan.recipe.slots[state->initial_weight].parameter : NULL;
  const oar_form *form = parameter ? oar_find_form(&model->checkpoint, parameter) : NULL;
  if (form)
    return assemble_state(context, index, parameter, form, error);
  const oar_region *weight = &model->plan.artifact.weights[state->initial_weight];
  OAR_TRY(send_state(context, index, weight->data, error));
  drop_pages(weight);
  return OAR_OK;
}

static oar_status initialize(oar_context *context, oar_error *error) {
  const oar_plan *plan = &context->model->plan;
  const oar_driver *driver = &context->model->driver;
  context->states = zeroed(plan->state_count, sizeof *context->states);
  context->frames = zeroed(plan->entry_point_count, sizeof *context->frames);
  context->flights = zeroed(plan->last_ticket + 1, sizeof *context->flights);
  if (!context->states || !context->frames || !context->flights)
    return oar_fail_to_allocate(error);
  for (size_t i = 0; i < plan->entry_point_count; ++i)
    OAR_TRY(create_frame(&plan->entry_points[i], &context->frames[i], error));

  OAR_TRY(oar_create_queue(driver, &context->queue, error));
  context->variant = plan->variants.first;
  if (plan->fallback.uses_host)
    OAR_TRY(oar_create_queue(&context->model->host_driver, &context->host_queue, error));
  oar_status status = OAR_OK;
  for (size_t i = 0; i < plan->state_count && status == OAR_OK; ++i)
    status = start_state(context, i, error);
  return oar_finish_queue(driver, context->queue, status, &(oar_device_fault){0}, error);
}

oar_status oar_context_create(const oar_model *model, oar_context **context, oar_error *error) {
  if (context)
    *context = NULL;
  if (!model || !context)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the model or the place for the context is NULL");
  oar_context *created = calloc(1, sizeof *created);
  if (!created)
    return oar_fail_to_allocate(error);
  created->model = model;
  oar_status status = initialize(created, error);
  if (status == OAR_OK)
    *context = created;
  else
    oar_context_free(created);
  return status;
}

int32_t oar_context_variant(const oar_context *context) { return (int32_t)context->variant; }

void oar_context_free(oar_context *context) {
  if (!context)
    return;
  const oar_plan *plan = &context->model->plan;
  const oar_driver *driver = &context->model->driver;
  if (context->queue)
    driver->api->destroy_queue(context->queue);
  if (context->host_queue)
    context->model->host_driver.api->destroy_queue(context->host_queue);
  for (size_t i = 0; context->frames && i < plan->entry_point_count; ++i)
    destroy_frame(driver, &context->frames[i]);
  for (size_t i = 0; context->states && i < plan->state_count; ++i)
    oar_release_on_device(oar_driver_on(context->model, oar_home(plan->states[i].sides)),
                          &context->states[i]);
  for (size_t i = 0; context->flights && i <= plan->last_ticket; ++i)
    oar_release_flight(&context->flights[i]);
  for (oar_side side = 0; side < OAR_SIDE_COUNT; ++side)
    oar_release_on_device(oar_driver_on(context->model, side), &context->arenas[side]);
  oar_release_on_host(&context->text);
  free(context->flights);
  free(context->frames);
  free(context->states);
  free(context);
}
