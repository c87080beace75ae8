/* Runs a call: binds its sizes, hands its steps to the device, and explains what went wrong. */

#include <inttypes.h>

#include "context.h"
#include "error.h"

static oar_frame *find_frame(const oar_context *context, const oar_entry_point *entry) {
  for (size_t i = 0; i < context->model->plan.entry_point_count; ++i)
    if (!entry || entry == context->frames[i].entry)
      return &context->frames[i];
  return NULL;
}

static oar_status bind_call(oar_context *context, const oar_call *call, oar_frame **frame,
                            oar_error *error) {
  if (!context || !call)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the context or the call is NULL");
  if (call->struct_size != sizeof *call)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "oar_call.struct_size is %zu, but this runtime knows only %zu",
                    call->struct_size, sizeof *call);
  *frame = find_frame(context, call->entry_point);
  if (!*frame)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the entry point belongs to another model");
  const oar_entry_point *entry = (*frame)->entry;
  size_t inputs = call->inputs ? call->input_count : 0;
  size_t outputs = call->outputs ? call->output_count : 0;
  if (inputs != entry->input_count || outputs != entry->output_count || inputs != call->input_count)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "the call has %zu inputs and %zu outputs, but '%s' has %zu and %zu", inputs,
                    outputs, entry->name, entry->input_count, entry->output_count);
  return oar_bind(&context->model->plan, entry, call->inputs, &(*frame)->binding, error);
}

oar_status oar_infer_outputs(oar_context *context, const oar_call *call, oar_error *error) {
  oar_frame *frame = NULL;
  OAR_TRY(bind_call(context, call, &frame, error));
  for (size_t i = 0; i < frame->entry->output_count; ++i) {
    oar_tensor resolved = oar_resolve_tensor(&frame->entry->outputs[i], frame->binding.values);
    resolved.data = call->outputs[i].data;
    resolved.on_device = call->outputs[i].on_device;
    call->outputs[i] = resolved;
  }
  return OAR_OK;
}

static oar_status read_extensions(const oar_driver *driver, const oar_call *call,
                                  const oar_profile **profile, oar_error *error) {
  for (const oar_extension *link = call->extensions; link; link = link->next) {
    if (link->type != OAR_EXTENSION_PROFILE || link->struct_size != sizeof **profile)
      return oar_fail(error, OAR_UNSUPPORTED,
                      "this runtime knows no extension of type %" PRIu32 " and size %zu",
                      link->type, link->struct_size);
    *profile = (const oar_profile *)link;
    if (!(*profile)->report)
      return oar_fail(error, OAR_INVALID_ARGUMENT, "oar_profile.report is NULL");
    if (!driver->timing)
      return oar_fail(error, OAR_UNSUPPORTED, "the device '%s' cannot time launches",
                      driver->api->name);
  }
  return OAR_OK;
}

static void *space_memory(const oar_context *context, const oar_frame *frame,
                          const oar_buffer *buffer) {
  switch (buffer->space) {
  case OAR_INPUT:
    return frame->arguments.items[buffer->index].memory;
  case OAR_OUTPUT:
    return frame->arguments.items[frame->entry->input_count + buffer->index].memory;
  case OAR_WEIGHT:
    return context->model->weights[buffer->index].memory;
  case OAR_STATE:
    return context->states[buffer->index].memory;
  default:
    return context->arena.memory;
  }
}

static bool has_work(const oar_step *step, const int64_t *values) {
  return values[step->kind == OAR_LAUNCH ? step->work : step->buffers[0].size] > 0;
}

/* `seconds` is NULL unless the step is to be timed. */
static oar_device_status submit_step(const oar_context *context, const oar_frame *frame,
                                     const oar_step *step, double *seconds,
                                     oar_device_error *cause) {
  const oar_driver *driver = &context->model->driver;
  const int64_t *values = frame->binding.values;
  for (size_t i = 0; i < step->buffer_count; ++i) {
    const oar_buffer *buffer = &step->buffers[i];
    size_t size = (size_t)values[buffer->size];
    frame->buffers[i] = (oar_device_buffer){space_memory(context, frame, buffer),
                                            size > 0 ? (size_t)values[buffer->offset] : 0, size};
  }
  if (step->kind == OAR_COPY)
    return driver->api->copy(context->queue, &frame->buffers[0], &frame->buffers[1], cause);

  for (size_t i = 0; i < step->scalar_count; ++i)
    frame->scalars[i] = values[step->scalars[i]];
  oar_device_launch launch = {.struct_size = sizeof launch,
                              .program = context->model->program,
                              .kernel = step->kernel,
                              .buffers = frame->buffers,
                              .buffer_count = step->buffer_count,
                              .scalars = frame->scalars,
                              .scalar_count = step->scalar_count,
                              .work = values[step->work],
                              .grain = values[step->grain] > 1 ? values[step->grain] : 1,
                              .scratch_bytes = (size_t)values[step->scratch_bytes]};
  return seconds ? driver->timing->timed_launch(context->queue, &launch, seconds, cause)
                 : driver->api->launch(context->queue, &launch, cause);
}

static oar_status submit_call(oar_context *context, oar_frame *frame, bool timed,
                              oar_error *error) {
  const oar_driver *driver = &context->model->driver;
  OAR_TRY(oar_arguments_send(&frame->arguments, driver, context->queue, error));
  for (size_t i = 0; i < frame->entry->step_count; ++i) {
    const oar_step *step = &frame->entry->steps[i];
    oar_device_error cause;
    if (has_work(step, frame->binding.values))
      OAR_TRY(oar_device_outcome(
          submit_step(context, frame, step, timed ? &frame->seconds[i] : NULL, &cause), &cause,
          error));
  }
  return oar_arguments_fetch(&frame->arguments, driver, context->queue, error);
}

static void report_profile(const oar_plan *plan, const oar_frame *frame,
                           const oar_profile *profile) {
  for (size_t i = 0; i < frame->entry->step_count; ++i) {
    const oar_step *step = &frame->entry->steps[i];
    if (step->kind == OAR_LAUNCH && has_work(step, frame->binding.values))
      profile->report(profile->user_data, plan->kernels[step->kernel], step->label,
                      frame->seconds[i]);
  }
}

oar_status oar_run(oar_context *context, const oar_call *call, oar_error *error) {
  oar_frame *frame = NULL;
  OAR_TRY(bind_call(context, call, &frame, error));
  const oar_model *model = context->model;
  const int64_t *values = frame->binding.values;
  const oar_profile *profile = NULL;
  OAR_TRY(read_extensions(&model->driver, call, &profile, error));
  OAR_TRY(oar_arguments_accept(&frame->arguments, &model->driver, call, values, error));
  OAR_TRY(oar_reserve_on_device(&model->driver, &context->arena,
                                (size_t)values[frame->entry->arena_bytes], error));

  oar_device_fault fault = {0};
  oar_status submitted = submit_call(context, frame, profile != NULL, error);
  OAR_TRY(oar_finish_queue(&model->driver, context->queue, submitted, &fault, error));
  if (fault.code != 0)
    return oar_explain_fault(&model->plan, fault, error);
  oar_arguments_write_back(&frame->arguments);
  if (profile)
    report_profile(&model->plan, frame, profile);
  return OAR_OK;
}
