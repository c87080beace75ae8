/* One collective over the host's memory, through MPI. A failure breaks the job. */

#ifndef OAR_RANKS_EXCHANGE_H
#define OAR_RANKS_EXCHANGE_H

#include "driver.h"
#include "ranks/collective.h"
#include "ranks/job.h"

typedef struct oar_order {
  const oar_collective *collective;
  const oar_group *group;
  const char *label;
  /* All of an all-reduce or a permute, and one member's part of the others. */
  size_t block_bytes;
  const void *source;
  void *destination;
  /* In a ragged all-to-all. The rows that a member's counts add up to fit in a block. */
  const int64_t *sent;
  int64_t *received;
  size_t counts_per_member;
  size_t row_bytes;
} oar_order;

/* Kept from call to call, for the sake of its blocks. */
typedef struct oar_exchange {
  oar_order order;
  /* The terms of a reduction. */
  oar_block terms;
  oar_block requests;
  size_t request_count;
  size_t requests_done;
} oar_exchange;

/* Makes room for an order of these sizes, so that starting one allocates nothing. */
oar_status oar_exchange_reserve(oar_exchange *exchange, const oar_collective *collective,
                                size_t block_bytes, oar_error *error);
void oar_exchange_release(oar_exchange *exchange);

oar_status oar_exchange_start(oar_job *job, oar_exchange *exchange, const oar_order *order,
                              oar_error *error);

/* MPI moves data only while it is being called. Does nothing unless the exchange is under way. */
oar_status oar_exchange_nudge(oar_job *job, oar_exchange *exchange, oar_error *error);

oar_status oar_exchange_finish(oar_job *job, oar_exchange *exchange, oar_error *error);

/* The bytes of a member's block that travel. `counts` are the order's sent or received ones. */
size_t oar_ragged_bytes(const oar_order *order, const int64_t *counts, int32_t member);

/* In a permute, the member's receiver and its sender. Each is -1 if it has none. */
oar_pair oar_partners(const oar_collective *collective, int32_t position);

#endif
