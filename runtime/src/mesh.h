/* The ranks that run an artifact, as a grid with named axes. A rank is a row-major position. */

#ifndef OAR_MESH_H
#define OAR_MESH_H

#include "reader.h"

enum { OAR_MAX_MESH_AXES = 16, OAR_MAX_RANKS = 1 << 16 };

typedef struct oar_mesh {
  size_t axis_count;
  const char *names[OAR_MAX_MESH_AXES];
  int32_t sizes[OAR_MAX_MESH_AXES];
} oar_mesh;

/* Some of a mesh's axes, major first. The unused items are zero. */
typedef struct oar_axes {
  uint8_t count;
  uint8_t items[OAR_MAX_MESH_AXES];
} oar_axes;

/* Adds an axis, from its name and size. */
void oar_read_mesh_axis(oar_reader *reader, oar_mesh *mesh);

oar_axes oar_read_axes(oar_reader *reader, const oar_mesh *mesh);

int32_t oar_rank_count(const oar_mesh *mesh);

int32_t oar_coordinate(const oar_mesh *mesh, int32_t rank, size_t axis);

/* A group is the ranks that differ only on `axes`, numbered row-major on those. */
int32_t oar_group_size(const oar_mesh *mesh, const oar_axes *axes);
int32_t oar_group_position(const oar_mesh *mesh, const oar_axes *axes, int32_t rank);
int32_t oar_first_of_group(const oar_mesh *mesh, const oar_axes *axes, int32_t rank);

/* As in "dp=2,tp=4", cut short if it does not fit. */
void oar_print_mesh(const oar_mesh *mesh, char *text, size_t capacity);

#endif
