/* The decoded plan. It mirrors the compiler's artifact/plan.py, and every index in it is valid. */

#ifndef OAR_PLAN_H
#define OAR_PLAN_H

#include "artifact.h"
#include "fallback.h"
#include "generation/settings.h"
#include "oarlock_device.h"
#include "ranks/collective.h"
#include "variants.h"
#include "weights/recipe.h"

/* A row of the entry point's expression table. */
typedef size_t oar_expression_id;

typedef enum oar_operator {
  OAR_CONSTANT,
  OAR_DIMENSION,
  OAR_COORDINATE,
  OAR_ADD,
  OAR_MUL,
  OAR_FLOORDIV,
  OAR_MIN,
  OAR_MAX,
} oar_operator;

/* `left` is a constant's value, or the index of a dimension or a mesh axis; otherwise both name
 * earlier rows. */
typedef struct oar_expression {
  oar_operator kind;
  int64_t left;
  int64_t right;
  bool depends_on_rank;
} oar_expression;

/* Bound from an input: shape[axis] == scale * value + offset. */
typedef struct oar_dimension {
  const char *name;
  int64_t minimum;
  int64_t maximum;
  int64_t example;
  size_t input;
  size_t axis;
  int64_t scale;
  int64_t offset;
} oar_dimension;

typedef struct oar_tensor_spec {
  oar_tensor_info info;
  oar_expression_id shape[OAR_MAX_RANK];
  /* Starts with the bytes of the element that fills an input left out. */
  int64_t default_element;
  oar_sides sides;
} oar_tensor_spec;

typedef enum oar_space {
  OAR_INPUT,
  OAR_OUTPUT,
  OAR_WEIGHT,
  OAR_STATE,
  OAR_ARENA,
  OAR_SPACE_COUNT,
} oar_space;

typedef struct oar_buffer {
  oar_side side;
  oar_space space;
  size_t index;
  oar_expression_id offset;
  oar_expression_id size;
} oar_buffer;

typedef enum oar_step_kind {
  OAR_LAUNCH,
  OAR_COPY,
  OAR_COLLECTIVE,
  OAR_WAIT,
  OAR_TEST,
  OAR_JUMP,
  OAR_COMMIT,
  OAR_TURN,
  /* A wait whose step is a copy. */
  OAR_COPY_WAIT,
} oar_step_kind;

typedef struct oar_step {
  oar_step_kind kind;
  /* Whose queue it goes to. A copy between the sides is the device's. */
  oar_side side;
  /* A copy has two: its source and its destination. */
  oar_buffer *buffers;
  size_t buffer_count;
  /* NULL in any other kind of step. */
  oar_collective *collective;
  bool is_overlapped;
  /* Tells an overlapped copy from the others that are under way. */
  size_t ticket;
  /* The index of the step that a wait completes, or of the test that a jump goes by. */
  size_t awaited;
  /* A jump goes on at `target` if its test has read `when`. */
  bool when;
  size_t target;
  /* A turn skips the next step, a launch, unless the calls so far leave this remainder. */
  uint64_t period;
  uint64_t remainder;
  const char *label;
  /* The rest is a launch's. */
  size_t kernel;
  oar_expression_id *scalars;
  size_t scalar_count;
  oar_expression_id work;
  oar_expression_id grain;
  oar_expression_id scratch_bytes;
} oar_step;

struct oar_entry_point {
  const char *name;
  oar_dimension *dimensions;
  size_t dimension_count;
  oar_expression *expressions;
  size_t expression_count;
  oar_tensor_spec *inputs;
  size_t input_count;
  oar_tensor_spec *outputs;
  size_t output_count;
  oar_expression_id arena_bytes;
  oar_step *steps;
  size_t step_count;
  /* Under a memory limit: its number, the weights and state that it keeps on the device, and the
   * expression table at the planned sizes. */
  size_t variant;
  size_t stored_bytes;
  int64_t *planned_values;
};

typedef enum oar_check_kind {
  OAR_CHECK_INDEX,
  OAR_CHECK_DIVISOR,
  OAR_CHECK_FINITE,
  OAR_CHECK_STATUS,
  OAR_CHECK_SIZE,
  OAR_CHECK_CHECKSUM
} oar_check_kind;

typedef struct oar_check {
  oar_check_kind kind;
  const char *where;
} oar_check;

typedef struct oar_state {
  /* The shape and the size are one rank's. */
  oar_tensor_info info;
  size_t size;
  /* It starts as zeros, or else as a copy of `initial_weight`. */
  bool is_zeroed;
  size_t initial_weight;
  oar_sides sides;
} oar_state;

typedef struct oar_plan {
  oar_artifact artifact;
  /* Whose shards and coordinates these are, or OAR_EVERY_RANK. */
  int32_t rank;
  const char *target;
  const char *device;
  const char *architecture;
  const char **features;
  size_t feature_count;
  const char **kernels;
  size_t kernel_count;
  oar_check *checks;
  size_t check_count;
  oar_state *states;
  size_t state_count;
  oar_entry_point *entry_points;
  size_t entry_point_count;
  oar_grouping *groupings;
  size_t grouping_count;
  size_t last_ticket;
  oar_recipe recipe;
  oar_fallback fallback;
  oar_variants variants;
  oar_generation_settings generation;
  /* In calls. It is 0 unless the artifact detects corruption. */
  int64_t check_period;
} oar_plan;

/* Opens an artifact for any device and validates it, leaving its code alone. `plan` starts zeroed,
 * and must be closed whatever the status. */
oar_status oar_plan_open(const char *path, oar_plan *plan, oar_error *error);

/* The second half of oar_plan_open, once `plan->artifact` is open, and for one rank. */
oar_status oar_plan_read(oar_plan *plan, int32_t rank, oar_error *error);

/* Fails in the words of the check that a kernel has reported. */
oar_status oar_explain_fault(const oar_plan *plan, oar_device_fault fault, oar_error *error);

void oar_plan_close(oar_plan *plan);

#endif
