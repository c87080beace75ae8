/* A training step under a memory limit has several plans, each slower and leaner than the last. */

#ifndef OAR_VARIANTS_H
#define OAR_VARIANTS_H

#include "oarlock.h"

typedef struct oar_variants {
  /* 0 if there is no limit. */
  size_t count;
  size_t limit;
  /* The number of the first entry point's. Any further entry points are the next variants. */
  size_t first;
  /* What the device had free when the model was loaded. */
  size_t free_bytes;
} oar_variants;

struct oar_plan;

/* It needs only the artifact to be open. */
bool oar_has_variants(const struct oar_plan *plan);

/* Reads the section, if there is one, while the plan still has all of its entry points. */
oar_status oar_read_variants(struct oar_plan *plan, oar_error *error);

/* Leaves the plan the fastest variant that fits on every rank, and those after it whose state lies
 * in the same places. Every rank must call it, with the outcome of its loading so far. */
oar_status oar_choose_variant(oar_model *model, oar_status status, oar_error *error);

/* Whether a call of these sizes stays within both the limit and the free memory. */
bool oar_variant_fits(const struct oar_plan *plan, const oar_entry_point *entry,
                      const int64_t *values);

#endif
