/* How far a call has come. Its first failure sticks. */

#ifndef OAR_PROGRESS_H
#define OAR_PROGRESS_H

#include "context.h"

typedef struct oar_progress {
  oar_status status;
  /* The step being run, or the one at which the failure showed. */
  int64_t step;
  oar_error cause;
} oar_progress;

void oar_note_outcome(oar_progress *progress, oar_device_status status,
                      const oar_device_error *cause);

/* Waits for the queue whose turn it is, and notes its failure or a kernel's failed check. */
void oar_synchronize(oar_context *context, oar_progress *progress);

#endif
