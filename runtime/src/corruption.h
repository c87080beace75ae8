/* What the checks for silent data corruption share. docs/corruption.md describes them. */

#ifndef OAR_CORRUPTION_H
#define OAR_CORRUPTION_H

#include "progress.h"

/* Sets `plan->check_period`, if the artifact has the section "corruption". */
oar_status oar_read_check_period(oar_plan *plan, oar_error *error);

static inline bool oar_is_corruption(oar_status status) {
  return status == OAR_CORRUPT_RESULT || status == OAR_CORRUPT_STATE;
}

/* Puts the rank and the step before the cause of a mismatch. */
void oar_place_corruption(const oar_context *context, oar_progress *progress);

/* Fails the call for a collective. `sender` is a member of its group, or -1 if none is known. */
void oar_report_collective(const oar_context *context, const oar_entry_point *entry,
                           const oar_step *step, int32_t sender, oar_progress *progress);

#endif
