#include "ranks/checksums.h"

#include <float.h>

#include "checksum.h"
#include "dtype.h"
#include "error.h"
#include "narrow_floats.h"

/* A run's rounding hides a wrong element that is smaller, so narrow floats have shorter runs. */
enum { WIDE_RUN = 256, NARROW_RUN = 32, LANES = 8 };

typedef struct run_sums {
  double values;
  double magnitudes;
} run_sums;

typedef struct float_format {
  size_t run;
  /* The largest relative error of one rounding. */
  double unit;
  double least_normal;
  double largest;
} float_format;

/* Zeros for a dtype whose sums are not tested. */
static float_format format_of(oar_dtype dtype) {
  switch (dtype) {
  case OAR_FLOAT64:
    return (float_format){WIDE_RUN, 0x1p-53, DBL_MIN, DBL_MAX};
  case OAR_FLOAT32:
    return (float_format){WIDE_RUN, 0x1p-24, FLT_MIN, FLT_MAX};
  case OAR_BFLOAT16:
    return (float_format){NARROW_RUN, 0x1p-8, FLT_MIN, 0x1.fep127};
  case OAR_FLOAT16:
    return (float_format){NARROW_RUN, 0x1p-11, 0x1p-14, 65504};
  default:
    return (float_format){0};
  }
}

bool oar_has_checksums(const oar_collective *collective) {
  return !oar_is_reduction(collective->kind) ||
         (collective->combiner == OAR_SUM && format_of(collective->dtype).run > 0);
}

static size_t run_count(oar_dtype dtype, size_t bytes) {
  size_t run_bytes = format_of(dtype).run * oar_dtype_size(dtype);
  return (bytes + run_bytes - 1) / run_bytes;
}

/* Of one block's checksums. */
static size_t checksum_bytes(const oar_collective *collective, size_t block_bytes) {
  return oar_is_reduction(collective->kind)
             ? run_count(collective->dtype, block_bytes) * sizeof(run_sums)
             : sizeof(uint64_t);
}

static int32_t source_blocks(const oar_collective *collective) {
  bool is_dealt = collective->kind == OAR_REDUCE_SCATTER || collective->kind == OAR_ALL_TO_ALL;
  return is_dealt ? collective->group_size : 1;
}

static int32_t destination_blocks(const oar_collective *collective) {
  bool is_collected = collective->kind == OAR_ALL_GATHER || collective->kind == OAR_ALL_TO_ALL;
  return is_collected ? collective->group_size : 1;
}

static oar_collective carrier_of(const oar_collective *collective) {
  oar_collective carrier = *collective;
  carrier.dtype = oar_is_reduction(collective->kind) ? OAR_FLOAT64 : OAR_UINT64;
  carrier.is_ragged = false;
  return carrier;
}

oar_status oar_checksums_reserve(oar_checksums *self, const oar_collective *collective,
                                 size_t block_bytes, oar_error *error) {
  size_t bytes = checksum_bytes(collective, block_bytes);
  oar_collective carrier = carrier_of(collective);
  OAR_TRY(oar_reserve_on_host(&self->sent, (size_t)source_blocks(collective) * bytes, error));
  OAR_TRY(
      oar_reserve_on_host(&self->received, (size_t)destination_blocks(collective) * bytes, error));
  return oar_exchange_reserve(&self->exchange, &carrier, bytes, error);
}

void oar_checksums_release(oar_checksums *self) {
  /* After a time-out MPI may still use them. */
  if (self->exchange.requests_done == self->exchange.request_count) {
    oar_release_on_host(&self->sent);
    oar_release_on_host(&self->received);
  }
  oar_exchange_release(&self->exchange);
}

/* In lanes, since the compiler may not reorder a sum to vectorize it. */
#define DEFINE_SUMS(name, type)                                                                    \
  static run_sums name(const type *elements, size_t count) {                                       \
    double values[LANES] = {0}, magnitudes[LANES] = {0};                                           \
    size_t whole = count / LANES * LANES;                                                          \
    for (size_t start = 0; start < whole; start += LANES)                                          \
      for (size_t lane = 0; lane < LANES; ++lane) {                                                \
        values[lane] += elements[start + lane];                                                    \
        magnitudes[lane] += __builtin_fabs(elements[start + lane]);                                \
      }                                                                                            \
    run_sums sums = {0};                                                                           \
    for (size_t lane = 0; lane < LANES; ++lane) {                                                  \
      double last = whole + lane < count ? elements[whole + lane] : 0;                             \
      sums.values += values[lane] + last;                                                          \
      sums.magnitudes += magnitudes[lane] + __builtin_fabs(last);                                  \
    }                                                                                              \
    return sums;                                                                                   \
  }

DEFINE_SUMS(sum_float32, float)
DEFINE_SUMS(sum_float64, double)

static run_sums sum_run(const oar_order *order, const char *block, size_t run) {
  oar_dtype dtype = order->collective->dtype;
  size_t element = oar_dtype_size(dtype), length = format_of(dtype).run;
  size_t left = order->block_bytes / element - run * length, count = left < length ? left : length;
  const void *first = block + run * length * element;
  if (dtype == OAR_FLOAT64)
    return sum_float64(first, count);
  if (dtype == OAR_FLOAT32)
    return sum_float32(first, count);
  float widened[NARROW_RUN];
  oar_widen(dtype, first, count, widened);
  return sum_float32(widened, count);
}

/* `counts` are those of the same side, in a ragged all-to-all. */
static uint64_t hash_block(const oar_order *order, const char *blocks, const int64_t *counts,
                           int32_t index) {
  const char *block = blocks + (size_t)index * order->block_bytes;
  if (!order->collective->is_ragged)
    return oar_checksum(block, order->block_bytes);
  /* A count that was damaged on its way must not lead past the block. */
  size_t bytes = oar_ragged_bytes(order, counts, index), each = order->counts_per_member;
  return oar_checksum(block, bytes <= order->block_bytes ? bytes : 0) ^
         oar_checksum(counts + (size_t)index * each, each * sizeof *counts);
}

oar_status oar_checksums_start(oar_job *job, oar_checksums *self, const oar_order *order,
                               oar_error *error) {
  const oar_collective *collective = order->collective;
  int32_t blocks = collective->kind == OAR_RECEIVE ? 0 : source_blocks(collective);
  for (int32_t index = 0; index < blocks; ++index) {
    if (!oar_is_reduction(collective->kind)) {
      ((uint64_t *)self->sent.memory)[index] = hash_block(order, order->source, order->sent, index);
      continue;
    }
    size_t runs = run_count(collective->dtype, order->block_bytes);
    run_sums *sums = (run_sums *)self->sent.memory + (size_t)index * runs;
    for (size_t run = 0; run < runs; ++run)
      sums[run] =
          sum_run(order, (const char *)order->source + (size_t)index * order->block_bytes, run);
  }
  self->is_under_way = true;
  self->order = *order;
  self->collective = carrier_of(collective);
  oar_order own = {.collective = &self->collective,
                   .group = order->group,
                   .label = order->label,
                   .block_bytes = checksum_bytes(collective, order->block_bytes),
                   .source = self->sent.memory,
                   .destination = self->received.memory};
  return oar_exchange_start(job, &self->exchange, &own, error);
}

static bool sums_match(const oar_checksums *self, bool rounds_once) {
  const oar_order *order = &self->order;
  oar_dtype dtype = order->collective->dtype;
  float_format format = format_of(dtype);
  double members = order->collective->group_size, run_length = (double)format.run;
  /* The worst case in any order, and as much again for the checksums' own sums on both sides. */
  double growth = 1 + format.unit;
  for (int32_t member = 1; member < order->collective->group_size; ++member)
    growth *= 1 + (rounds_once && format.run == NARROW_RUN ? 0x1p-24 : format.unit);
  double share = growth - 1 + 2 * (run_length + members) * DBL_EPSILON;
  /* A device may flush each subnormal term and sum to zero. */
  double least = 2 * members * run_length * format.least_normal;

  const run_sums *expected = self->received.memory;
  for (size_t run = 0, runs = run_count(dtype, order->block_bytes); run < runs; ++run) {
    /* Otherwise a term is not finite, or a sum may have overflowed. */
    bool is_bounded = expected[run].magnitudes * (1 + share) < format.largest;
    double found = sum_run(order, order->destination, run).values;
    if (is_bounded &&
        !(__builtin_fabs(found - expected[run].values) <= share * expected[run].magnitudes + least))
      return false;
  }
  return true;
}

static oar_verdict compare_hashes(const oar_checksums *self) {
  const oar_order *order = &self->order;
  const oar_collective *collective = order->collective;
  bool has_pairs = collective->kind == OAR_PERMUTE || oar_is_message(collective->kind);
  for (int32_t index = 0; index < destination_blocks(collective); ++index) {
    int32_t sender = has_pairs ? oar_partners(collective, order->group->position).from : index;
    if (sender >= 0 && hash_block(order, order->destination, order->received, index) !=
                           ((const uint64_t *)self->received.memory)[index])
      return (oar_verdict){true, sender};
  }
  return (oar_verdict){false, -1};
}

oar_status oar_checksums_finish(oar_job *job, oar_checksums *self, bool rounds_once,
                                oar_verdict *verdict, oar_error *error) {
  self->is_under_way = false;
  OAR_TRY(oar_exchange_finish(job, &self->exchange, error));
  *verdict = oar_is_reduction(self->collective.kind)
                 ? (oar_verdict){!sums_match(self, rounds_once), -1}
                 : compare_hashes(self);
  return OAR_OK;
}
