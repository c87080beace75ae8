/* Runs a call: binds its sizes, hands its steps to the device, and explains what went wrong. */

#include <inttypes.h>

#include "checksum.h"
#include "cpu/clock.h"
#include "error.h"
#include "host_copies.h"
#include "ranks/agreement.h"
#include "ranks/flights.h"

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
    return frame->arguments.items[buffer->index].memory[buffer->side];
  case OAR_OUTPUT:
    return frame->arguments.items[frame->entry->input_count + buffer->index].memory[buffer->side];
  case OAR_WEIGHT:
    return context->model->weights[buffer->side][buffer->index].memory;
  case OAR_STATE:
    return context->states[buffer->index].memory;
  default:
    return context->arenas[buffer->side].memory;
  }
}

static bool has_work(const oar_step *step, const int64_t *values) {
  return values[step->kind == OAR_LAUNCH ? step->work : step->buffers[0].size] > 0;
}

static void find_buffers(const oar_context *context, const oar_frame *frame, const oar_step *step) {
  const int64_t *values = frame->binding.values;
  for (size_t i = 0; i < step->buffer_count; ++i) {
    const oar_buffer *buffer = &step->buffers[i];
    size_t size = (size_t)values[buffer->size];
    frame->buffers[i] = (oar_device_buffer){space_memory(context, frame, buffer),
                                            size > 0 ? (size_t)values[buffer->offset] : 0, size};
  }
}

static oar_device_status submit_copy(const oar_context *context, const oar_step *step,
                                     const oar_device_buffer *source,
                                     const oar_device_buffer *destination,
                                     oar_device_error *cause) {
  const oar_device_api *api = oar_driver_on(context->model, step->side)->api;
  oar_device_queue *queue = oar_queue_on(context, step->side);
  if (step->buffers[0].side == step->buffers[1].side)
    return api->copy(queue, source, destination, cause);
  if (step->buffers[0].side == OAR_ON_HOST)
    return api->upload(queue, (char *)source->memory + source->offset, destination, cause);
  return api->download(queue, source, (char *)destination->memory + destination->offset, cause);
}

/* `seconds` is NULL unless the step is to be timed. */
static oar_device_status submit_step(const oar_context *context, const oar_frame *frame,
                                     const oar_step *step, double *seconds,
                                     oar_device_error *cause) {
  const oar_model *model = context->model;
  const oar_driver *driver = oar_driver_on(model, step->side);
  oar_device_queue *queue = oar_queue_on(context, step->side);
  const int64_t *values = frame->binding.values;
  find_buffers(context, frame, step);
  if (step->is_overlapped && driver->host_copies)
    return oar_overlap_copy(driver, queue, step, frame->buffers, false, cause);
  if (step->kind == OAR_COPY)
    return submit_copy(context, step, &frame->buffers[0], &frame->buffers[1], cause);

  for (size_t i = 0; i < step->scalar_count; ++i)
    frame->scalars[i] = values[step->scalars[i]];
  oar_device_launch launch = {.struct_size = sizeof launch,
                              .program = model->programs[step->side],
                              .kernel = oar_number_on_side(&model->plan.fallback, step->kernel),
                              .buffers = frame->buffers,
                              .buffer_count = step->buffer_count,
                              .scalars = frame->scalars,
                              .scalar_count = step->scalar_count,
                              .work = values[step->work],
                              .grain = values[step->grain] > 1 ? values[step->grain] : 1,
                              .scratch_bytes = (size_t)values[step->scratch_bytes]};
  return seconds ? driver->timing->timed_launch(queue, &launch, seconds, cause)
                 : driver->api->launch(queue, &launch, cause);
}

/* Starts a collective, finishes one, or both. Its time is how long that holds up the host. */
static oar_status communicate(oar_context *context, oar_frame *frame, size_t index, bool timed,
                              oar_progress *progress, oar_error *error) {
  const oar_step *steps = frame->entry->steps, *step = &steps[index];
  size_t subject = step->kind == OAR_WAIT ? step->awaited : index;
  if (timed) {
    OAR_TRY(oar_settle_device(context, error));
    oar_synchronize(context, progress);
  }
  int64_t start = timed ? oar_cpu_nanoseconds() : 0;
  if (step->kind == OAR_COLLECTIVE) {
    frame->seconds[index] = 0;
    find_buffers(context, frame, step);
    OAR_TRY(oar_start_collective(context, frame, step, progress, error));
  }
  if (!step->is_overlapped)
    OAR_TRY(oar_finish_collective(context, frame, &steps[subject], progress, error));
  if (timed) {
    OAR_TRY(oar_settle_device(context, error));
    frame->seconds[subject] += (double)(oar_cpu_nanoseconds() - start) * 1e-9;
  }
  return OAR_OK;
}

/* The two sides never work at once, so each sees all that the other has written. */
static oar_status take_turn(oar_context *context, oar_side side, oar_progress *progress,
                            oar_error *error) {
  if (side != context->turn) {
    OAR_TRY(oar_settle_device(context, error));
    oar_synchronize(context, progress);
    context->turn = side;
  }
  return OAR_OK;
}

static void agree(oar_job *job, oar_topic topic, uint64_t print, oar_progress *progress) {
  oar_vote vote = {
      .topic = topic, .status = progress->status, .step = progress->step, .fingerprint = print};
  progress->status = oar_agree(job, &vote, &progress->cause);
}

static void test(oar_context *context, oar_frame *frame, size_t index, oar_progress *progress) {
  oar_device_error cause;
  find_buffers(context, frame, &frame->entry->steps[index]);
  oar_device_status status = context->model->driver.api->download(context->queue, frame->buffers,
                                                                  &frame->truths[index], &cause);
  oar_note_outcome(progress, status, &cause);
  oar_synchronize(context, progress);
}

/* A device that cannot overlap the copy has made it in order. */
static void wait_for_copy(oar_context *context, oar_frame *frame, const oar_step *copy,
                          oar_progress *progress) {
  const oar_driver *driver = &context->model->driver;
  if (progress->status != OAR_OK || !driver->host_copies || !has_work(copy, frame->binding.values))
    return;
  oar_device_error cause;
  find_buffers(context, frame, copy);
  oar_note_outcome(progress,
                   oar_overlap_copy(driver, context->queue, copy, frame->buffers, true, &cause),
                   &cause);
}

/* A GPU runs on after a failed check, and so do the other ranks, unless they are stopped here. */
static oar_status commit(oar_context *context, oar_progress *progress, oar_error *error) {
  oar_job *job = context->model->ranks.job;
  OAR_TRY(oar_settle_device(context, error));
  oar_synchronize(context, progress);
  if (!job)
    return OAR_OK;
  oar_progress shared = *progress;
  agree(job, OAR_ENDING_A_CALL, 0, &shared);
  if (job->is_broken)
    return oar_fail(error, OAR_JOB_FAILED, "%s", shared.cause.message);
  /* The rank that failed first says why, when the call ends. */
  if (shared.status != OAR_OK && progress->status == OAR_OK) {
    *progress = shared;
    progress->step = INT64_MAX;
  }
  return OAR_OK;
}

/* A loop has waited for its test since the step last ran, so that duration is known by now. */
static double *start_timing(oar_frame *frame, size_t index) {
  if (frame->seconds[index] > 0)
    frame->earlier_seconds[index] += frame->seconds[index];
  frame->seconds[index] = 0;
  return &frame->seconds[index];
}

/* It fails only if the job breaks. Any other failure goes to `progress`. */
static oar_status submit_steps(oar_context *context, oar_frame *frame, bool timed,
                               oar_progress *progress, oar_error *error) {
  const oar_model *model = context->model;
  for (size_t i = 0; timed && i < frame->entry->step_count; ++i) {
    frame->seconds[i] = -1;
    frame->earlier_seconds[i] = 0;
  }
  for (size_t next = 0; next < frame->entry->step_count;) {
    size_t i = next++;
    const oar_step *step = &frame->entry->steps[i];
    if (step->kind == OAR_TURN) {
      next += context->calls % step->period != step->remainder;
      continue;
    }
    if (step->kind == OAR_JUMP) {
      if (progress->status == OAR_OK && (frame->truths[step->awaited] != 0) == step->when)
        next = step->target;
      continue;
    }
    OAR_TRY(take_turn(context, step->side, progress, error));
    progress->step += progress->status == OAR_OK;
    if (step->kind == OAR_COLLECTIVE || step->kind == OAR_WAIT) {
      OAR_TRY(communicate(context, frame, i, timed, progress, error));
    } else if (step->kind == OAR_COPY_WAIT) {
      wait_for_copy(context, frame, &frame->entry->steps[step->awaited], progress);
    } else if (step->kind == OAR_COMMIT) {
      OAR_TRY(commit(context, progress, error));
    } else if (progress->status == OAR_OK && step->kind == OAR_TEST) {
      test(context, frame, i, progress);
    } else if (progress->status == OAR_OK && has_work(step, frame->binding.values)) {
      oar_device_error cause;
      double *seconds = timed ? start_timing(frame, i) : NULL;
      oar_note_outcome(progress, submit_step(context, frame, step, seconds, &cause), &cause);
      if (model->plan.last_ticket > 0)
        OAR_TRY(oar_nudge_flights(context, error));
    }
  }
  OAR_TRY(take_turn(context, OAR_ON_DEVICE, progress, error));
  progress->step += progress->status == OAR_OK;
  OAR_TRY(oar_settle_device(context, error));
  if (progress->status == OAR_OK)
    progress->status =
        oar_arguments_fetch(&frame->arguments, &model->driver, context->queue, &progress->cause);
  return OAR_OK;
}

static void report_profile(const oar_plan *plan, const oar_frame *frame,
                           const oar_profile *profile) {
  for (size_t i = 0; i < frame->entry->step_count; ++i) {
    const oar_step *step = &frame->entry->steps[i];
    if (step->kind != OAR_COPY && frame->seconds[i] >= 0 && has_work(step, frame->binding.values))
      profile->report(profile->user_data,
                      step->collective ? oar_collective_name(step->collective->kind)
                                       : plan->kernels[step->kernel],
                      step->label, frame->earlier_seconds[i] + frame->seconds[i]);
  }
}

/* A call that is larger than planned may need a leaner variant, and then every rank takes that. */
static oar_status move_to_variant(oar_context *context, const oar_call *call, oar_status status,
                                  oar_frame **frame, oar_error *error) {
  const oar_plan *plan = &context->model->plan;
  oar_job *job = context->model->ranks.job;
  oar_frame *frames = context->frames;
  size_t index = 0;
  while (status == OAR_OK && index + 1 < plan->entry_point_count &&
         !oar_variant_fits(plan, frames[index].entry, frames[index].binding.values)) {
    ++index;
    status = oar_bind(plan, frames[index].entry, call->inputs, &frames[index].binding, error);
  }
  oar_vote vote = {.topic = OAR_STARTING_A_CALL, .status = status, .number = index};
  OAR_TRY(job ? oar_agree(job, &vote, error) : status);
  *frame = &frames[job ? vote.highest : index];
  context->variant = (*frame)->entry->variant;
  return OAR_OK;
}

/* All that can fail for want of memory or for a wrong argument, and so before any rank goes on. */
static oar_status prepare(oar_context *context, const oar_call *call, oar_frame *frame,
                          const oar_profile **profile, oar_error *error) {
  const oar_driver *driver = &context->model->driver;
  if (frame != context->frames && context->model->plan.variants.count > 0)
    OAR_TRY(oar_bind(&context->model->plan, frame->entry, call->inputs, &frame->binding, error));
  const int64_t *values = frame->binding.values;
  OAR_TRY(read_extensions(driver, call, profile, error));
  OAR_TRY(oar_arguments_accept(&frame->arguments, driver, call, values, error));
  OAR_TRY(oar_reserve_on_device(driver, &context->arenas[OAR_ON_DEVICE],
                                (size_t)values[frame->entry->arena_bytes], error));
  if (context->host_queue)
    OAR_TRY(oar_reserve_on_device(&context->model->host_driver, &context->arenas[OAR_ON_HOST],
                                  oar_host_arena_bytes(frame->entry, values), error));
  OAR_TRY(oar_reserve_flights(context, frame, error));
  return oar_arguments_send(&frame->arguments, driver, context->queue, error);
}

static uint64_t fingerprint(const oar_plan *plan, const oar_frame *frame) {
  const oar_entry_point *entry = frame->entry;
  const uint64_t parts[] = {
      plan->artifact.identity, (uint64_t)(entry - plan->entry_points),
      oar_checksum(frame->binding.dimensions, entry->dimension_count * sizeof(int64_t))};
  return oar_checksum(parts, sizeof parts);
}

static void run(oar_context *context, const oar_call *call, oar_progress *progress) {
  const oar_model *model = context->model;
  oar_job *job = model->ranks.job;
  oar_frame *frame = NULL;
  const oar_profile *profile = NULL;
  progress->status = bind_call(context, call, &frame, &progress->cause);
  if (model->plan.variants.count > 0 && model->plan.entry_point_count > 1) {
    progress->status = move_to_variant(context, call, progress->status, &frame, &progress->cause);
    if (progress->status != OAR_OK)
      return;
  }
  if (progress->status == OAR_OK)
    progress->status = prepare(context, call, frame, &profile, &progress->cause);
  if (job)
    agree(job, OAR_STARTING_A_CALL,
          progress->status == OAR_OK ? fingerprint(&model->plan, frame) : 0, progress);

  bool has_started = progress->status == OAR_OK;
  oar_error cause;
  if (has_started && submit_steps(context, frame, profile != NULL, progress, &cause) != OAR_OK) {
    oar_abort_flights(context);
    progress->status = OAR_JOB_FAILED;
    progress->cause = cause;
  }
  oar_synchronize(context, progress);
  if (job && has_started)
    agree(job, OAR_ENDING_A_CALL, 0, progress);
  if (progress->status != OAR_OK)
    return;
  ++context->calls;
  oar_arguments_write_back(&frame->arguments);
  if (profile)
    report_profile(&model->plan, frame, profile);
}

oar_status oar_run(oar_context *context, const oar_call *call, oar_error *error) {
  if (!context || !call)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the context or the call is NULL");
  const oar_membership *ranks = &context->model->ranks;
  if (ranks->job)
    OAR_TRY(oar_job_enter(ranks->job, ranks->timeout, error));
  oar_progress progress;
  progress.step = 0;
  run(context, call, &progress);
  if (ranks->job)
    oar_job_exit(ranks->job);
  if (progress.status != OAR_OK && error)
    *error = progress.cause;
  return progress.status;
}
