/* A collective step of the plan: its decoding, and the rules that it must keep. */

#ifndef OAR_RANKS_COLLECTIVE_H
#define OAR_RANKS_COLLECTIVE_H

#include "mesh.h"

typedef enum oar_collective_kind {
  OAR_ALL_REDUCE,
  OAR_ALL_GATHER,
  OAR_REDUCE_SCATTER,
  OAR_ALL_TO_ALL,
  OAR_PERMUTE,
  /* The two ends of a permute of one pair. Each has one buffer, as source and destination. */
  OAR_SEND,
  OAR_RECEIVE,
} oar_collective_kind;

typedef enum oar_combiner { OAR_SUM, OAR_PRODUCT, OAR_MAXIMUM, OAR_MINIMUM } oar_combiner;

/* The step's buffers. Only a ragged all-to-all has the counts. */
enum { OAR_SOURCE, OAR_DESTINATION, OAR_SENT_COUNTS, OAR_RECEIVED_COUNTS, OAR_COLLECTIVE_BUFFERS };

/* In bytes. MPI counts in ints, and gains nothing from more. A step's counts must fit in one. */
enum { OAR_LARGEST_MESSAGE = 32 << 20 };

/* Each distinct list of axes that collectives use. */
typedef struct oar_grouping {
  oar_axes axes;
  size_t index;
  struct oar_grouping *next;
} oar_grouping;

typedef struct oar_pair {
  int32_t from;
  int32_t to;
} oar_pair;

typedef struct oar_collective {
  oar_collective_kind kind;
  const oar_grouping *grouping;
  int32_t group_size;
  oar_dtype dtype;
  oar_combiner combiner;
  oar_pair *pairs;
  size_t pair_count;
  bool is_ragged;
  /* A row of the expression table. */
  size_t row_bytes;
  /* 0 unless it is overlapped. Collectives that are under way together differ in it. */
  size_t ticket;
} oar_collective;

struct oar_plan;
struct oar_step;

const char *oar_collective_name(oar_collective_kind kind);
const char *oar_combiner_name(oar_combiner combiner);

bool oar_is_reduction(oar_collective_kind kind);

static inline bool oar_is_message(oar_collective_kind kind) {
  return kind == OAR_SEND || kind == OAR_RECEIVE;
}

/* Reads what precedes the step's buffers. */
oar_collective *oar_read_collective(oar_reader *reader, struct oar_plan *plan);

/* Pairs each overlapped collective with its wait, and gives out the tickets. */
void oar_match_waits(oar_reader *reader, struct oar_plan *plan, oar_entry_point *entry);

/* What is wrong with the step's sizes, or NULL. Its buffers lie inside their spaces. */
const char *oar_collective_problem(const struct oar_step *step, const int64_t *values);

#endif
