/* The arithmetic of a reduction. It is done here, not by MPI, which lacks the narrow floats, may
 * drop NaN from a maximum, and promises no order of summation. */

#ifndef OAR_RANKS_COMBINE_H
#define OAR_RANKS_COMBINE_H

#include "ranks/collective.h"

/* Adjacent blocks of `bytes` each, one from each member. */
typedef struct oar_terms {
  const char *blocks;
  size_t count;
  size_t bytes;
  /* Unless it is NULL, it takes the place of the block `own_index`. */
  const char *own;
  size_t own_index;
} oar_terms;

/* Combines them first to last. Narrow floats are combined in float32 and rounded once. `result`
 * may be one of the terms. */
void oar_combine(oar_dtype dtype, oar_combiner combiner, const oar_terms *terms, void *result);

#endif
