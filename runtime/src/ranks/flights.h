/* Runs a call's collectives: on the device if it can, and otherwise through MPI, either in place
 * or by way of the host.
 *
 * A rank on which the call has failed still takes part in each, with whatever its memory holds, so
 * that the others do not wait for it. A function here fails only if it breaks the job. */

#ifndef OAR_RANKS_FLIGHTS_H
#define OAR_RANKS_FLIGHTS_H

#include "progress.h"
#include "ranks/checksums.h"
#include "ranks/exchange.h"

/* What the collective that holds one ticket needs. Kept from call to call. */
typedef struct oar_flight {
  bool is_on_device;
  oar_device_buffer buffers[OAR_COLLECTIVE_BUFFERS];
  /* Their stand-ins on the host. */
  oar_block staged[OAR_COLLECTIVE_BUFFERS];
  /* Never written, since an upload may read it at any time. */
  oar_block zeros;
  oar_block transfers;
  oar_exchange exchange;
  oar_checksums checksums;
} oar_flight;

/* Before the call. It fails on this rank alone, and breaks nothing. */
oar_status oar_reserve_flights(oar_context *context, const oar_frame *frame, oar_error *error);
void oar_release_flight(oar_flight *flight);

/* `frame->buffers` holds the step's buffers. */
oar_status oar_start_collective(oar_context *context, const oar_frame *frame, const oar_step *step,
                                oar_progress *progress, oar_error *error);
oar_status oar_finish_collective(oar_context *context, const oar_frame *frame, const oar_step *step,
                                 oar_progress *progress, oar_error *error);

/* Between steps, for the overlapped collectives. */
oar_status oar_nudge_flights(oar_context *context, oar_error *error);

/* Waits, under the time-out, for the device's own collectives. Whatever blocks would otherwise
 * wait for ever behind one that a rank never joins. */
oar_status oar_settle_device(oar_context *context, oar_error *error);

/* Once the job is broken, so that the queue can finish. */
void oar_abort_flights(oar_context *context);

#endif
