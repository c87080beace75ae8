/* The decoded section "binding": how a checkpoint's tensors become an artifact's weights. It
 * mirrors the compiler's artifact/binding.py, and every index and view in it is valid. */

#ifndef OAR_WEIGHTS_RECIPE_H
#define OAR_WEIGHTS_RECIPE_H

#include "artifact.h"
#include "weights/checkpoint.h"

/* In elements of a dense tensor. */
typedef struct oar_view {
  int64_t offset;
  int64_t strides[OAR_MAX_RANK];
} oar_view;

/* Elements of a checkpoint's tensor, and their places in a parameter. */
typedef struct oar_piece {
  /* The first of these that the checkpoint has names the tensor. */
  const char **names;
  size_t name_count;
  oar_shape stored_shape;
  oar_shape extents;
  oar_view source;
  oar_view destination;
} oar_piece;

/* One way in which a checkpoint may hold all of a parameter. */
typedef struct oar_form {
  oar_piece *pieces;
  size_t piece_count;
} oar_form;

typedef struct oar_parameter {
  const char *name;
  oar_dtype dtype;
  oar_shape shape;
  size_t size;
  /* A checkpoint may leave it out. */
  bool optional;
  oar_form *forms;
  size_t form_count;
} oar_parameter;

typedef struct oar_parameters {
  oar_parameter *items;
  size_t count;
  /* Names that only the checkpoint of a deeper model has. */
  const char **surplus;
  size_t surplus_count;
} oar_parameters;

typedef struct oar_fixed_launch {
  size_t kernel;
  /* The operands, and then the results. */
  size_t *slots;
  size_t slot_count;
  int64_t *scalars;
  size_t scalar_count;
  int64_t work;
  int64_t grain;
  size_t scratch_bytes;
} oar_fixed_launch;

/* A tensor on the device: one of the artifact's weights, or after those a temporary. */
typedef struct oar_slot {
  size_t size;
  /* What fills it: a parameter, a launch, or else the artifact's own bytes. */
  const oar_parameter *parameter;
  bool is_computed;
  /* NULL if no launch uses it. */
  const oar_fixed_launch *last_use;
} oar_slot;

typedef struct oar_recipe {
  oar_parameters parameters;
  /* NULL if the artifact has no such section. */
  oar_slot *slots;
  size_t slot_count;
  oar_fixed_launch *launches;
  size_t launch_count;
} oar_recipe;

/* Reads the first part of the section, which does not refer to the artifact. */
void oar_read_parameters(oar_reader *reader, oar_parameters *parameters);

/* `recipe` starts zeroed. Its memory joins the artifact's allocations. */
oar_status oar_read_recipe(oar_artifact *artifact, size_t kernel_count, int32_t rank,
                           oar_recipe *recipe, oar_error *error);

/* -1 if the count overflows. */
int64_t oar_element_count(const oar_shape *shape);

#endif
