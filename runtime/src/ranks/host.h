/* Divides a host's cores among the ranks that run on it. */

#ifndef OAR_RANKS_HOST_H
#define OAR_RANKS_HOST_H

#include <sched.h>

#include "ranks/job.h"

typedef struct oar_seat {
  uint64_t host;
  cpu_set_t cores;
} oar_seat;

/* The cores that fall to `seats[own]`, if each core is divided among the ranks that may use it,
 * and a quota of cores among all of the host's. */
double oar_share_of_cores(const oar_seat *seats, int32_t count, int32_t own, int quota);

/* Sets the job's `host_position`, `threads` and `lacks_a_core`. Every rank must call it. */
oar_status oar_share_host(oar_job *job, oar_error *error);

#endif
