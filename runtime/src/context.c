#include "context.h"

#include <stdlib.h>

#include "error.h"
#include "ranks/flights.h"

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
  if (!frame->binding.dimensions || !frame->binding.values || !frame->buffers || !frame->scalars ||
      !frame->seconds)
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
}

/* From the weight on the device, which may have come from a checkpoint. */
static oar_status start_state(oar_context *context, size_t index, oar_error *error) {
  const oar_model *model = context->model;
  size_t weight = model->plan.states[index].initial_weight;
  size_t size = model->plan.artifact.weights[weight].size;
  if (size == 0)
    return OAR_OK;
  oar_side side = oar_home(model->plan.states[index].sides);
  const oar_driver *driver = oar_driver_on(model, side);
  OAR_TRY(oar_reserve_on_device(driver, &context->states[index], size, error));
  oar_device_buffer source = {model->weights[side][weight].memory, 0, size};
  oar_device_buffer destination = {context->states[index].memory, 0, size};
  oar_device_error cause;
  return oar_device_outcome(
      driver->api->copy(oar_queue_on(context, side), &source, &destination, &cause), &cause, error);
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
  if (plan->fallback.is_present)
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
