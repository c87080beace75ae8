#include "ranks/flights.h"

#include <inttypes.h>
#include <string.h>

#include "corruption.h"
#include "error.h"
#include "ranks/waiting.h"

/* One step of one call. */
typedef struct trip {
  oar_context *context;
  const oar_driver *driver;
  oar_job *job;
  const oar_step *step;
  const oar_collective *collective;
  /* NULL if the model runs on one rank. */
  const oar_circle *circle;
  oar_flight *flight;
  size_t block_bytes;
  /* In a ragged all-to-all. */
  size_t row_bytes;
  size_t counts_per_member;
} trip;

static trip describe(oar_context *context, const oar_frame *frame, const oar_step *step) {
  const oar_model *model = context->model;
  const oar_collective *collective = step->collective;
  const int64_t *values = frame->binding.values;
  size_t members = (size_t)collective->group_size;
  trip t = {.context = context,
            .driver = &model->driver,
            .job = model->ranks.job,
            .step = step,
            .collective = collective,
            .circle = model->ranks.job ? &model->ranks.circles[collective->grouping->index] : NULL,
            .flight = &context->flights[collective->ticket],
            .block_bytes = (size_t)values[step->buffers[OAR_SOURCE].size]};
  if (collective->kind == OAR_REDUCE_SCATTER || collective->kind == OAR_ALL_TO_ALL)
    t.block_bytes /= members;
  if (collective->is_ragged) {
    t.row_bytes = (size_t)values[collective->row_bytes];
    t.counts_per_member =
        (size_t)values[step->buffers[OAR_SENT_COUNTS].size] / members / sizeof(int64_t);
  }
  return t;
}

static bool runs_on_device(const trip *t) {
  const oar_collective *collective = t->collective;
  return t->circle && t->circle->on_device &&
         (!oar_is_reduction(collective->kind) ||
          t->driver->collectives->can_reduce(oar_dtype_name(collective->dtype),
                                             oar_combiner_name(collective->combiner)));
}

/* The counts are always copied, so that they can be checked and mended. */
static bool is_staged(const trip *t, size_t buffer) {
  oar_collective_kind kind = t->collective->kind;
  if (oar_is_message(kind) && buffer != (kind == OAR_SEND ? OAR_SOURCE : OAR_DESTINATION))
    return false;
  return buffer >= OAR_SENT_COUNTS || !(t->driver->uses_host_memory || runs_on_device(t));
}

/* A ragged all-to-all on the device has none, since its counts arrive apart from its rows. */
static bool has_checksums(const trip *t) {
  return t->context->model->plan.check_period > 0 && oar_has_checksums(t->collective) &&
         !(t->collective->is_ragged && runs_on_device(t));
}

static oar_status reserve_zeros(oar_block *zeros, size_t size, oar_error *error) {
  if (size <= zeros->capacity)
    return OAR_OK;
  OAR_TRY(oar_reserve_on_host(zeros, size, error));
  memset(zeros->memory, 0, size);
  return OAR_OK;
}

static oar_status reserve(const trip *t, const int64_t *values, oar_error *error) {
  oar_flight *flight = t->flight;
  size_t members = (size_t)t->collective->group_size;
  if (t->collective->kind == OAR_PERMUTE && t->collective->pair_count < members)
    OAR_TRY(reserve_zeros(&flight->zeros, t->block_bytes, error));
  if (members == 1)
    return OAR_OK;
  if (has_checksums(t))
    OAR_TRY(oar_checksums_reserve(&flight->checksums, t->collective, t->block_bytes, error));
  for (size_t i = 0; i < t->step->buffer_count; ++i)
    if (is_staged(t, i) || (has_checksums(t) && runs_on_device(t)))
      OAR_TRY(
          oar_reserve_on_host(&flight->staged[i], (size_t)values[t->step->buffers[i].size], error));
  if (!runs_on_device(t))
    return oar_exchange_reserve(&flight->exchange, t->collective, t->block_bytes, error);
  OAR_TRY(oar_exchange_reserve(&flight->exchange, t->collective, 0, error));
  return oar_reserve_on_host(&flight->transfers, 2 * members * sizeof(oar_device_transfer), error);
}

oar_status oar_reserve_flights(oar_context *context, const oar_frame *frame, oar_error *error) {
  for (size_t i = 0; context->model->plan.grouping_count > 0 && i < frame->entry->step_count; ++i)
    if (frame->entry->steps[i].collective) {
      trip t = describe(context, frame, &frame->entry->steps[i]);
      OAR_TRY(reserve(&t, frame->binding.values, error));
    }
  return OAR_OK;
}

void oar_release_flight(oar_flight *flight) {
  /* After a time-out MPI may still write to them. */
  bool is_in_use = flight->exchange.requests_done < flight->exchange.request_count;
  for (size_t i = 0; i < OAR_COLLECTIVE_BUFFERS && !is_in_use; ++i)
    oar_release_on_host(&flight->staged[i]);
  oar_release_on_host(&flight->zeros);
  oar_release_on_host(&flight->transfers);
  oar_exchange_release(&flight->exchange);
  oar_checksums_release(&flight->checksums);
}

static void upload(const trip *t, const void *source, oar_device_buffer destination,
                   oar_progress *progress) {
  oar_device_error cause;
  if (progress->status == OAR_OK && destination.size > 0)
    oar_note_outcome(
        progress, t->driver->api->upload(t->context->queue, source, &destination, &cause), &cause);
}

static void download(const trip *t, size_t buffer, oar_progress *progress) {
  oar_flight *flight = t->flight;
  oar_device_error cause;
  if (progress->status == OAR_OK && flight->buffers[buffer].size > 0)
    oar_note_outcome(progress,
                     t->driver->api->download(t->context->queue, &flight->buffers[buffer],
                                              flight->staged[buffer].memory, &cause),
                     &cause);
}

static void copy(const trip *t, size_t from, size_t to, oar_progress *progress) {
  const oar_device_buffer *buffers = t->flight->buffers;
  oar_device_error cause;
  if (progress->status == OAR_OK && buffers[from].size > 0)
    oar_note_outcome(progress,
                     t->driver->api->copy(t->context->queue, &buffers[from], &buffers[to], &cause),
                     &cause);
}

static void run_alone(const trip *t, oar_progress *progress) {
  if (t->collective->kind == OAR_PERMUTE && t->collective->pair_count == 0)
    upload(t, t->flight->zeros.memory, t->flight->buffers[OAR_DESTINATION], progress);
  else
    copy(t, OAR_SOURCE, OAR_DESTINATION, progress);
  if (t->collective->is_ragged)
    copy(t, OAR_SENT_COUNTS, OAR_RECEIVED_COUNTS, progress);
}

static void check_counts(const trip *t, oar_progress *progress) {
  int64_t *sent = t->flight->staged[OAR_SENT_COUNTS].memory;
  int64_t most = t->row_bytes > 0 ? (int64_t)(t->block_bytes / t->row_bytes) : INT64_MAX, room = 0;
  size_t count = (size_t)t->collective->group_size * t->counts_per_member;
  for (size_t i = 0; i < count && progress->status == OAR_OK; ++i) {
    room = i % t->counts_per_member == 0 ? most : room - sent[i - 1];
    if (sent[i] < 0 || sent[i] > room)
      progress->status =
          oar_fail(&progress->cause, OAR_CHECK_FAILED,
                   "a block has room for 0 to %" PRId64 " rows, not %" PRId64 ", in %s", room,
                   sent[i], t->step->label);
  }
  if (progress->status != OAR_OK)
    memset(sent, 0, count * sizeof *sent);
}

static void *on_host(const trip *t, size_t index) {
  const oar_device_buffer *buffer = &t->flight->buffers[index];
  return is_staged(t, index) ? t->flight->staged[index].memory
                             : (void *)((uintptr_t)buffer->memory + buffer->offset);
}

/* If the device moves the rows of a ragged all-to-all, this moves only their counts. */
static oar_status start_on_host(const trip *t, oar_progress *progress, oar_error *error) {
  OAR_TRY(oar_settle_device(t->context, error));
  if (is_staged(t, OAR_SOURCE))
    download(t, OAR_SOURCE, progress);
  if (t->collective->is_ragged)
    download(t, OAR_SENT_COUNTS, progress);
  oar_synchronize(t->context, progress);
  if (t->collective->is_ragged)
    check_counts(t, progress);
  oar_order order = {.collective = t->collective,
                     .group = &t->circle->group,
                     .label = t->step->label,
                     .block_bytes = t->flight->is_on_device ? 0 : t->block_bytes,
                     .source = on_host(t, OAR_SOURCE),
                     .destination = on_host(t, OAR_DESTINATION),
                     .sent = on_host(t, OAR_SENT_COUNTS),
                     .received = on_host(t, OAR_RECEIVED_COUNTS),
                     .counts_per_member = t->counts_per_member,
                     .row_bytes = t->row_bytes};
  if (has_checksums(t))
    OAR_TRY(oar_checksums_start(t->job, &t->flight->checksums, &order, error));
  return oar_exchange_start(t->job, &t->flight->exchange, &order, error);
}

/* Even once the call has failed, or the other ranks would blame the hardware. */
static oar_status fetch_for_checksums(const trip *t, size_t buffer, oar_progress *progress,
                                      oar_error *error) {
  OAR_TRY(oar_settle_device(t->context, error));
  oar_progress own = {.status = OAR_OK};
  download(t, buffer, &own);
  oar_synchronize(t->context, &own);
  if (progress->status == OAR_OK) {
    progress->status = own.status;
    progress->cause = own.cause;
  }
  return OAR_OK;
}

/* That takes copies on the host, so it is done in only one call of each period. */
static oar_status start_checksums_of_device(const trip *t, oar_progress *progress,
                                            oar_error *error) {
  uint64_t period = (uint64_t)t->context->model->plan.check_period;
  if (!has_checksums(t) || t->context->calls % period != 0)
    return OAR_OK;
  OAR_TRY(fetch_for_checksums(t, OAR_SOURCE, progress, error));
  oar_order order = {.collective = t->collective,
                     .group = &t->circle->group,
                     .label = t->step->label,
                     .block_bytes = t->block_bytes,
                     .source = t->flight->staged[OAR_SOURCE].memory,
                     .destination = t->flight->staged[OAR_DESTINATION].memory};
  return oar_checksums_start(t->job, &t->flight->checksums, &order, error);
}

static oar_status finish_checksums(const trip *t, const oar_entry_point *entry,
                                   oar_progress *progress, oar_error *error) {
  oar_flight *flight = t->flight;
  if (!flight->checksums.is_under_way)
    return OAR_OK;
  if (flight->is_on_device)
    OAR_TRY(fetch_for_checksums(t, OAR_DESTINATION, progress, error));
  oar_verdict verdict;
  OAR_TRY(oar_checksums_finish(t->job, &flight->checksums, !flight->is_on_device, &verdict, error));
  if (verdict.has_mismatch && progress->status == OAR_OK)
    oar_report_collective(t->context, entry, t->step, verdict.sender, progress);
  return OAR_OK;
}

/* The part of a block that travels. */
static oar_device_buffer block_of(const trip *t, size_t buffer, int32_t member) {
  oar_device_buffer block = t->flight->buffers[buffer];
  const int64_t *rows = on_host(t, buffer == OAR_SOURCE ? OAR_SENT_COUNTS : OAR_RECEIVED_COUNTS);
  block.offset += (size_t)member * t->block_bytes;
  block.size = t->collective->is_ragged ? oar_ragged_bytes(&t->flight->exchange.order, rows, member)
                                        : t->block_bytes;
  return block;
}

static oar_status finish_on_host(const trip *t, oar_progress *progress, oar_error *error) {
  oar_flight *flight = t->flight;
  OAR_TRY(oar_exchange_finish(t->job, &flight->exchange, error));
  OAR_TRY(oar_settle_device(t->context, error));
  const char *arrived = on_host(t, OAR_DESTINATION);
  if (t->collective->is_ragged)
    upload(t, on_host(t, OAR_RECEIVED_COUNTS), flight->buffers[OAR_RECEIVED_COUNTS], progress);
  if (!is_staged(t, OAR_DESTINATION) || t->block_bytes == 0)
    return OAR_OK;
  if (!t->collective->is_ragged)
    upload(t, arrived, flight->buffers[OAR_DESTINATION], progress);
  for (int32_t member = 0; t->collective->is_ragged && member < t->collective->group_size; ++member)
    upload(t, arrived + (size_t)member * t->block_bytes, block_of(t, OAR_DESTINATION, member),
           progress);
  return OAR_OK;
}

static void list_transfers(const trip *t, oar_device_collective *command) {
  oar_device_transfer *transfers = t->flight->transfers.memory;
  size_t count = 0;
  if (t->collective->kind == OAR_PERMUTE || oar_is_message(t->collective->kind)) {
    oar_pair partners = oar_partners(t->collective, t->circle->group.position);
    if (partners.to >= 0)
      transfers[count++] = (oar_device_transfer){partners.to, true, command->source};
    if (partners.from >= 0)
      transfers[count++] = (oar_device_transfer){partners.from, false, command->destination};
  } else {
    for (int32_t member = 0; member < t->collective->group_size; ++member)
      for (size_t buffer = OAR_SOURCE; buffer <= OAR_DESTINATION; ++buffer) {
        transfers[count] =
            (oar_device_transfer){member, buffer == OAR_SOURCE, block_of(t, buffer, member)};
        count += transfers[count].buffer.size > 0;
      }
  }
  command->transfers = transfers;
  command->transfer_count = count;
}

static oar_status start_on_device(const trip *t, oar_progress *progress, oar_error *error) {
  static const oar_device_collective_kind KINDS[] = {
      [OAR_ALL_REDUCE] = OAR_DEVICE_ALL_REDUCE,         [OAR_ALL_GATHER] = OAR_DEVICE_ALL_GATHER,
      [OAR_REDUCE_SCATTER] = OAR_DEVICE_REDUCE_SCATTER, [OAR_ALL_TO_ALL] = OAR_DEVICE_SEND_RECEIVE,
      [OAR_PERMUTE] = OAR_DEVICE_SEND_RECEIVE,          [OAR_SEND] = OAR_DEVICE_SEND_RECEIVE,
      [OAR_RECEIVE] = OAR_DEVICE_SEND_RECEIVE};
  const oar_collective *collective = t->collective;
  if (collective->is_ragged) {
    OAR_TRY(start_on_host(t, progress, error));
    OAR_TRY(finish_on_host(t, progress, error));
  }
  if (collective->kind == OAR_PERMUTE &&
      oar_partners(collective, t->circle->group.position).from < 0) {
    OAR_TRY(oar_settle_device(t->context, error));
    upload(t, t->flight->zeros.memory, t->flight->buffers[OAR_DESTINATION], progress);
  }
  oar_device_collective command = {.struct_size = sizeof command,
                                   .communicator = t->circle->on_device,
                                   .kind = KINDS[collective->kind],
                                   .ticket = collective->ticket,
                                   .source = t->flight->buffers[OAR_SOURCE],
                                   .destination = t->flight->buffers[OAR_DESTINATION],
                                   .dtype = oar_dtype_name(collective->dtype),
                                   .combiner = oar_combiner_name(collective->combiner)};
  if (command.kind == OAR_DEVICE_SEND_RECEIVE)
    list_transfers(t, &command);
  oar_device_error cause;
  oar_device_status status = t->driver->collectives->submit(t->context->queue, &command, &cause);
  t->context->awaits_other_devices = true;
  return oar_break_on_failure(t->job, oar_device_outcome(status, &cause, error), error);
}

static bool is_empty(const trip *t) { return t->block_bytes == 0 && !t->collective->is_ragged; }

oar_status oar_start_collective(oar_context *context, const oar_frame *frame, const oar_step *step,
                                oar_progress *progress, oar_error *error) {
  trip t = describe(context, frame, step);
  if (is_empty(&t))
    return OAR_OK;
  memcpy(t.flight->buffers, frame->buffers, step->buffer_count * sizeof *frame->buffers);
  if (t.collective->group_size == 1) {
    run_alone(&t, progress);
    return OAR_OK;
  }
  t.flight->is_on_device = runs_on_device(&t);
  if (t.flight->is_on_device)
    OAR_TRY(start_checksums_of_device(&t, progress, error));
  return t.flight->is_on_device ? start_on_device(&t, progress, error)
                                : start_on_host(&t, progress, error);
}

oar_status oar_finish_collective(oar_context *context, const oar_frame *frame, const oar_step *step,
                                 oar_progress *progress, oar_error *error) {
  trip t = describe(context, frame, step);
  if (is_empty(&t) || t.collective->group_size == 1)
    return OAR_OK;
  if (!t.flight->is_on_device) {
    OAR_TRY(finish_on_host(&t, progress, error));
  } else if (step->is_overlapped) {
    oar_device_error cause;
    oar_device_status status =
        t.driver->collectives->wait(context->queue, t.collective->ticket, &cause);
    OAR_TRY(oar_break_on_failure(t.job, oar_device_outcome(status, &cause, error), error));
  }
  return finish_checksums(&t, frame->entry, progress, error);
}

oar_status oar_nudge_flights(oar_context *context, oar_error *error) {
  const oar_model *model = context->model;
  for (size_t ticket = 1; model->ranks.job && ticket <= model->plan.last_ticket; ++ticket)
    OAR_TRY(oar_exchange_nudge(model->ranks.job, &context->flights[ticket].exchange, error));
  return OAR_OK;
}

static oar_status poll_device(oar_job *job, void *subject, bool *is_done, oar_error *error) {
  (void)job;
  oar_context *context = subject;
  const oar_model *model = context->model;
  const oar_device_collectives *collectives = model->driver.collectives;
  oar_device_error cause;
  oar_device_status status = collectives->query(context->queue, is_done, &cause);
  for (size_t i = 0; i < model->ranks.circle_count && status == OAR_DEVICE_OK; ++i)
    if (model->ranks.circles[i].on_device)
      status = collectives->check_communicator(model->ranks.circles[i].on_device, &cause);
  OAR_TRY(oar_device_outcome(status, &cause, error));
  return oar_nudge_flights(context, error);
}

oar_status oar_settle_device(oar_context *context, oar_error *error) {
  if (!context->awaits_other_devices)
    return OAR_OK;
  context->awaits_other_devices = false;
  return oar_wait(context->model->ranks.job, poll_device, context, "the device's collectives",
                  error);
}

void oar_abort_flights(oar_context *context) {
  const oar_model *model = context->model;
  for (size_t i = 0; i < model->ranks.circle_count; ++i)
    if (model->ranks.circles[i].on_device)
      model->driver.collectives->abort_communicator(model->ranks.circles[i].on_device);
}
