/* MPI only moves bytes. A reduction brings its terms together, and combines them in the members'
 * order, so its result is the same on every rank and with every library. */

#include "ranks/exchange.h"

#include <string.h>

#include "dtype.h"
#include "error.h"
#include "ranks/combine.h"
#include "ranks/waiting.h"

enum {
  /* Up to this many bytes of terms, a second round of messages costs more than it saves. */
  FEW_TERMS = 64 << 10,
  DATA_TAG = 0,
};

static size_t message_count(size_t bytes) { return bytes / OAR_LARGEST_MESSAGE + 1; }

/* An all-reduce gives each member a slice to combine, and then gathers the results. What is left
 * over after the slices, every member combines for itself. This returns a slice's bytes. */
static size_t slice_bytes(const oar_collective *collective, size_t bytes) {
  size_t members = (size_t)collective->group_size, element = oar_dtype_size(collective->dtype);
  if (bytes <= FEW_TERMS / members)
    return 0;
  return bytes / element / members * element;
}

oar_status oar_exchange_reserve(oar_exchange *exchange, const oar_collective *collective,
                                size_t bytes, oar_error *error) {
  size_t members = (size_t)collective->group_size, terms = 0;
  /* The slices, each member's leftovers, and room for any smaller all-reduce. */
  if (collective->kind == OAR_ALL_REDUCE && slice_bytes(collective, bytes) > 0)
    terms = bytes + members * members * sizeof(int64_t) + FEW_TERMS;
  else if (oar_is_reduction(collective->kind))
    terms = members * bytes;
  OAR_TRY(oar_reserve_on_host(&exchange->terms, terms, error));
  /* A send and a receive with each member, for the blocks and for the counts or leftovers. */
  size_t requests = 2 * members * (message_count(bytes) + 1);
  return oar_reserve_on_host(&exchange->requests, requests * sizeof(oar_mpi_handle), error);
}

void oar_exchange_release(oar_exchange *exchange) {
  /* After a time-out MPI may still write to the terms. */
  if (exchange->requests_done == exchange->request_count)
    oar_release_on_host(&exchange->terms);
  oar_release_on_host(&exchange->requests);
}

static oar_mpi_handle *new_request(oar_exchange *exchange) {
  oar_mpi_handle *request = (oar_mpi_handle *)exchange->requests.memory + exchange->request_count++;
  *request = 0;
  return request;
}

static int message_bytes(size_t bytes, size_t start) {
  return bytes <= start                        ? 0
         : bytes - start < OAR_LARGEST_MESSAGE ? (int)(bytes - start)
                                               : OAR_LARGEST_MESSAGE;
}

/* The receiver knows only the `capacity`, so that decides the number of messages. */
static oar_status send_to(const oar_mpi *mpi, oar_exchange *exchange, int32_t peer,
                          const char *data, size_t bytes, size_t capacity, oar_error *error) {
  for (size_t start = 0; start < capacity; start += OAR_LARGEST_MESSAGE)
    OAR_TRY(OAR_MPI_CALL(mpi, error, MPI_Isend, data + start, message_bytes(bytes, start),
                         mpi->byte, peer, DATA_TAG, exchange->order.group->communicator,
                         new_request(exchange)));
  return OAR_OK;
}

static oar_status receive_from(const oar_mpi *mpi, oar_exchange *exchange, int32_t peer, char *data,
                               size_t capacity, oar_error *error) {
  for (size_t start = 0; start < capacity; start += OAR_LARGEST_MESSAGE)
    OAR_TRY(OAR_MPI_CALL(mpi, error, MPI_Irecv, data + start, message_bytes(capacity, start),
                         mpi->byte, peer, DATA_TAG, exchange->order.group->communicator,
                         new_request(exchange)));
  return OAR_OK;
}

size_t oar_ragged_bytes(const oar_order *order, const int64_t *counts, int32_t member) {
  size_t rows = 0;
  for (size_t i = 0; i < order->counts_per_member; ++i)
    rows += (size_t)counts[(size_t)member * order->counts_per_member + i];
  return rows * order->row_bytes;
}

/* A gather sends every member the same block, and a deal sends each its own. */
typedef enum pattern { GATHER, DEAL } pattern;

/* Whether a member copies its own block too. */
typedef enum reach { EVERYONE, OTHERS } reach;

/* For large and ragged blocks. With `rows`, only those of each block are sent. */
static oar_status move_in_pairs(const oar_mpi *mpi, oar_exchange *exchange, pattern way,
                                const char *source, char *destination, size_t bytes,
                                const int64_t *rows, reach whom, oar_error *error) {
  const oar_group *group = exchange->order.group;
  for (int32_t distance = whom == OTHERS; distance < group->size && bytes > 0; ++distance) {
    int32_t to = (group->position + distance) % group->size;
    int32_t from = (group->position + group->size - distance) % group->size;
    size_t sent = rows ? oar_ragged_bytes(&exchange->order, rows, to) : bytes;
    OAR_TRY(receive_from(mpi, exchange, from, destination + (size_t)from * bytes, bytes, error));
    OAR_TRY(send_to(mpi, exchange, to, source + (way == DEAL ? (size_t)to * bytes : 0), sent, bytes,
                    error));
  }
  return OAR_OK;
}

static oar_status move(const oar_mpi *mpi, oar_exchange *exchange, pattern way, const void *source,
                       void *destination, size_t bytes, oar_error *error) {
  const oar_group *group = exchange->order.group;
  if (bytes == 0 || bytes > OAR_LARGEST_MESSAGE / (size_t)group->size)
    return move_in_pairs(mpi, exchange, way, source, destination, bytes, NULL, EVERYONE, error);
  if (way == GATHER)
    return OAR_MPI_CALL(mpi, error, MPI_Iallgather, source, (int)bytes, mpi->byte, destination,
                        (int)bytes, mpi->byte, group->communicator, new_request(exchange));
  return OAR_MPI_CALL(mpi, error, MPI_Ialltoall, source, (int)bytes, mpi->byte, destination,
                      (int)bytes, mpi->byte, group->communicator, new_request(exchange));
}

oar_pair oar_partners(const oar_collective *collective, int32_t position) {
  oar_pair partners = {-1, -1};
  for (size_t i = 0; i < collective->pair_count; ++i) {
    if (collective->pairs[i].from == position && collective->kind != OAR_RECEIVE)
      partners.to = collective->pairs[i].to;
    if (collective->pairs[i].to == position && collective->kind != OAR_SEND)
      partners.from = collective->pairs[i].from;
  }
  return partners;
}

static oar_status start_permute(const oar_mpi *mpi, oar_exchange *exchange, oar_error *error) {
  const oar_order *order = &exchange->order;
  size_t bytes = order->block_bytes;
  oar_pair partners = oar_partners(order->collective, order->group->position);
  if (partners.from >= 0)
    OAR_TRY(receive_from(mpi, exchange, partners.from, order->destination, bytes, error));
  else if (order->collective->kind == OAR_PERMUTE)
    memset(order->destination, 0, bytes);
  return partners.to < 0 ? OAR_OK
                         : send_to(mpi, exchange, partners.to, order->source, bytes, bytes, error);
}

static oar_status start(const oar_mpi *mpi, oar_exchange *exchange, oar_error *error) {
  const oar_order *order = &exchange->order;
  const char *source = order->source;
  char *terms = exchange->terms.memory;
  size_t bytes = order->block_bytes;
  if (order->collective->is_ragged) {
    size_t count_bytes = order->counts_per_member * sizeof(int64_t);
    OAR_TRY(move(mpi, exchange, DEAL, order->sent, order->received, count_bytes, error));
    return move_in_pairs(mpi, exchange, DEAL, source, order->destination, bytes, order->sent,
                         EVERYONE, error);
  }
  switch (order->collective->kind) {
  case OAR_ALL_REDUCE: {
    size_t slice = slice_bytes(order->collective, bytes),
           sliced = slice * (size_t)order->group->size;
    OAR_TRY(move_in_pairs(mpi, exchange, DEAL, source, terms, slice, NULL, OTHERS, error));
    return move(mpi, exchange, GATHER, source + sliced, terms + sliced, bytes - sliced, error);
  }
  case OAR_ALL_GATHER:
    return move(mpi, exchange, GATHER, source, order->destination, bytes, error);
  case OAR_REDUCE_SCATTER:
    return move(mpi, exchange, DEAL, source, terms, bytes, error);
  case OAR_ALL_TO_ALL:
    return move(mpi, exchange, DEAL, source, order->destination, bytes, error);
  default:
    return start_permute(mpi, exchange, error);
  }
}

static size_t most_bytes(const oar_order *order) {
  return order->block_bytes * (size_t)order->group->size;
}

oar_status oar_exchange_start(oar_job *job, oar_exchange *exchange, const oar_order *order,
                              oar_error *error) {
  exchange->order = *order;
  job->travelling_bytes += most_bytes(order);
  exchange->request_count = exchange->requests_done = 0;
  return oar_break_on_failure(job, start(&job->mpi, exchange, error), error);
}

static oar_status poll_requests(oar_job *job, void *subject, bool *is_done, oar_error *error) {
  oar_exchange *exchange = subject;
  oar_mpi_handle *requests = exchange->requests.memory;
  int done = 1;
  while (done && exchange->requests_done < exchange->request_count) {
    OAR_TRY(OAR_MPI_CALL(&job->mpi, error, MPI_Test, &requests[exchange->requests_done], &done,
                         &(oar_mpi_status){0}));
    exchange->requests_done += done != 0;
  }
  *is_done = done;
  return OAR_OK;
}

oar_status oar_exchange_nudge(oar_job *job, oar_exchange *exchange, oar_error *error) {
  return oar_break_on_failure(job, poll_requests(job, exchange, &(bool){false}, error), error);
}

static oar_status wait_for_requests(oar_job *job, oar_exchange *exchange, oar_error *error) {
  OAR_TRY(oar_wait(job, poll_requests, exchange, exchange->order.label, error));
  exchange->request_count = exchange->requests_done = 0;
  return OAR_OK;
}

static oar_status finish(oar_job *job, oar_exchange *exchange, oar_error *error) {
  const oar_order *order = &exchange->order;
  const oar_collective *collective = order->collective;
  OAR_TRY(wait_for_requests(job, exchange, error));
  if (!oar_is_reduction(collective->kind))
    return OAR_OK;
  size_t members = (size_t)order->group->size, bytes = order->block_bytes;
  size_t slice = collective->kind == OAR_ALL_REDUCE ? slice_bytes(collective, bytes) : 0;
  size_t sliced = slice * members;
  char *terms = exchange->terms.memory, *destination = order->destination;
  oar_terms whole = {.blocks = terms + sliced, .count = members, .bytes = bytes - sliced};
  oar_combine(collective->dtype, collective->combiner, &whole, destination + sliced);
  if (slice == 0)
    return OAR_OK;
  size_t position = (size_t)order->group->position, own = position * slice;
  oar_terms slices = {terms, members, slice, (const char *)order->source + own, position};
  oar_combine(collective->dtype, collective->combiner, &slices, destination + own);
  oar_status started = move_in_pairs(&job->mpi, exchange, GATHER, destination + own, destination,
                                     slice, NULL, OTHERS, error);
  OAR_TRY(oar_break_on_failure(job, started, error));
  return wait_for_requests(job, exchange, error);
}

oar_status oar_exchange_finish(oar_job *job, oar_exchange *exchange, oar_error *error) {
  oar_status status = finish(job, exchange, error);
  job->travelling_bytes -= most_bytes(&exchange->order);
  return status;
}
