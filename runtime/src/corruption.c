#include "corruption.h"

#include <inttypes.h>
#include <stdio.h>

#include "error.h"

enum { VERSION = 1 };

oar_status oar_read_check_period(oar_plan *plan, oar_error *error) {
  const oar_region *section = oar_find_section(&plan->artifact, "corruption");
  if (!section)
    return OAR_OK;
  oar_reader reader = oar_region_reader(&plan->artifact, section, error);
  if (oar_read_integer(&reader) > VERSION)
    oar_refuse(&reader, "ability", "newer checks for corruption");
  plan->check_period = oar_read_integer(&reader);
  oar_require(&reader, plan->check_period > 0, "the period of its checks is not positive");
  return reader.status;
}

void oar_place_corruption(const oar_context *context, oar_progress *progress) {
  const oar_job *job = context->model->ranks.job;
  oar_error cause = progress->cause;
  oar_fail(&progress->cause, progress->status,
           "silent data corruption on rank %" PRId32 " at step %" PRIu64 ": %s",
           job ? job->all.position : 0, context->calls + 1, cause.message);
  /* No other failure can have caused it, but it may cause others. */
  progress->step = -1;
}

static bool may_end_after_a_write(const oar_plan *plan, const oar_entry_point *entry,
                                  const oar_step *collective) {
  size_t index = (size_t)(collective - entry->steps);
  bool is_complete = !collective->is_overlapped;
  for (const oar_step *step = collective; step < entry->steps + entry->step_count; ++step) {
    is_complete |= step->kind == OAR_WAIT && step->awaited == index;
    if (is_complete && step->kind == OAR_COMMIT)
      return false;
  }
  return plan->state_count > 0;
}

void oar_report_collective(const oar_context *context, const oar_entry_point *entry,
                           const oar_step *step, int32_t sender, oar_progress *progress) {
  bool is_late = may_end_after_a_write(&context->model->plan, entry, step);
  char origin[64] = "";
  if (sender >= 0)
    snprintf(origin, sizeof origin, ", in what member %" PRId32 " of its group sent", sender);
  progress->status = oar_fail(&progress->cause, is_late ? OAR_CORRUPT_STATE : OAR_CORRUPT_RESULT,
                              "the checksum of the %s for %s does not match%s",
                              oar_collective_name(step->collective->kind), step->label, origin);
  oar_place_corruption(context, progress);
}
