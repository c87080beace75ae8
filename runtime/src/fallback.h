/* The part of a plan that runs on the CPU, because the artifact's backend did not take it. */

#ifndef OAR_FALLBACK_H
#define OAR_FALLBACK_H

#include "artifact.h"

typedef enum oar_side { OAR_ON_DEVICE, OAR_ON_HOST, OAR_SIDE_COUNT } oar_side;

/* Where the steps use a tensor. One that they write has a single side. */
typedef struct oar_sides {
  bool has[OAR_SIDE_COUNT];
} oar_sides;

static inline oar_side oar_home(oar_sides sides) {
  return sides.has[OAR_ON_HOST] ? OAR_ON_HOST : OAR_ON_DEVICE;
}

typedef struct oar_fallback {
  bool is_present;
  /* Kernels fall back, or steps offload. */
  bool uses_host;
  /* The plan's kernels from this one on are the host's. */
  size_t first_kernel;
  const char *architecture;
  const char **features;
  size_t feature_count;
  oar_region code;
  /* For each weight. */
  oar_sides *weights;
} oar_fallback;

struct oar_plan;

/* Reads the sections, if there are any, and finds each tensor's sides. */
oar_status oar_read_fallback(struct oar_plan *plan, oar_error *error);

/* Finds the sides again. Those of the states are the first variant's. */
oar_status oar_find_sides(struct oar_plan *plan, oar_error *error);

oar_side oar_side_of_kernel(const oar_fallback *fallback, size_t kernel);

/* The kernel's number in its own side's program. */
size_t oar_number_on_side(const oar_fallback *fallback, size_t kernel);

/* The end of the last buffer in the host's arena. The sizes have been checked. */
size_t oar_host_arena_bytes(const oar_entry_point *entry, const int64_t *values);

#endif
