/* Tests a collective from end to end. Checksums of its source go through a small collective of the
 * same kind, and must come out as those of its result.
 *
 * Data that is only moved has a hash for each block. A sum of floats has, for each short run of
 * elements, their sum and that of their magnitudes, which bounds the rounding. */

#ifndef OAR_RANKS_CHECKSUMS_H
#define OAR_RANKS_CHECKSUMS_H

#include "ranks/exchange.h"

/* Kept from call to call, for the sake of its blocks. */
typedef struct oar_checksums {
  bool is_under_way;
  /* Of the data, in the host's memory. */
  oar_order order;
  /* That of the checksums. */
  oar_collective collective;
  oar_block sent, received;
  oar_exchange exchange;
} oar_checksums;

/* Every kind has, but reductions other than sums of floats with 16 bits or more. */
bool oar_has_checksums(const oar_collective *collective);

oar_status oar_checksums_reserve(oar_checksums *self, const oar_collective *collective,
                                 size_t block_bytes, oar_error *error);
void oar_checksums_release(oar_checksums *self);

/* Before the data starts. A failure of this or the next breaks the job. */
oar_status oar_checksums_start(oar_job *job, oar_checksums *self, const oar_order *order,
                               oar_error *error);

typedef struct oar_verdict {
  bool has_mismatch;
  /* The member whose block has changed on its way, or -1 in a sum. */
  int32_t sender;
} oar_verdict;

/* Once the data has arrived. `rounds_once` says that narrow floats were summed in float32. */
oar_status oar_checksums_finish(oar_job *job, oar_checksums *self, bool rounds_once,
                                oar_verdict *verdict, oar_error *error);

#endif
