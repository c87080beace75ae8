/* Waits for other ranks without hogging a core, and names those that never come.
 *
 * A failure here breaks the job. No `error` may be NULL. */

#ifndef OAR_RANKS_WAITING_H
#define OAR_RANKS_WAITING_H

#include "ranks/job.h"

/* Makes progress without blocking. */
typedef oar_status oar_poll(oar_job *job, void *subject, bool *is_done, oar_error *error);

/* Polls until the job's time-out. `what` completes "it waited for". */
oar_status oar_wait(oar_job *job, oar_poll *poll, void *subject, const char *what,
                    oar_error *error);

oar_status oar_wait_for_request(oar_job *job, oar_mpi_handle *request, const char *what,
                                oar_error *error);

oar_status oar_gather_from_all(oar_job *job, const void *own, void *all, size_t bytes,
                               const char *what, oar_error *error);

oar_status oar_broadcast(oar_job *job, const oar_group *group, int32_t root, void *data,
                         size_t bytes, const char *what, oar_error *error);

/* For a failure after which this rank cannot keep step: it breaks the job on every rank that is
 * waiting, and adds to the message the ranks that are not. */
oar_status oar_break_on_failure(oar_job *job, oar_status status, oar_error *error);

#endif
