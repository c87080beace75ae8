#include "mesh.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

void oar_read_mesh_axis(oar_reader *reader, oar_mesh *mesh) {
  const char *name = oar_read_string(reader);
  int64_t size = oar_read_integer(reader);
  oar_require(reader, mesh->axis_count < OAR_MAX_MESH_AXES, "its mesh has too many axes");
  oar_require(reader, size >= 1 && size <= OAR_MAX_RANKS / oar_rank_count(mesh),
              "its mesh is empty or too large");
  for (size_t axis = 0; axis < mesh->axis_count; ++axis)
    oar_require(reader, strcmp(name, mesh->names[axis]) != 0, "two mesh axes have one name");
  if (reader->status != OAR_OK)
    return;
  mesh->names[mesh->axis_count] = name;
  mesh->sizes[mesh->axis_count++] = (int32_t)size;
}

oar_axes oar_read_axes(oar_reader *reader, const oar_mesh *mesh) {
  static const char PROBLEM[] = "it names a mesh axis that it lacks, or names one twice";
  oar_axes axes = {.count = (uint8_t)oar_read_index(reader, mesh->axis_count + 1, PROBLEM)};
  for (size_t i = 0; i < axes.count; ++i) {
    axes.items[i] = (uint8_t)oar_read_index(reader, mesh->axis_count, PROBLEM);
    oar_require(reader, !memchr(axes.items, axes.items[i], i), PROBLEM);
  }
  return reader->status == OAR_OK ? axes : (oar_axes){0};
}

/* How many ranks the axes from `first` on span. */
static int32_t span(const oar_mesh *mesh, size_t first) {
  int32_t count = 1;
  for (size_t axis = first; axis < mesh->axis_count; ++axis)
    count *= mesh->sizes[axis];
  return count;
}

int32_t oar_rank_count(const oar_mesh *mesh) { return span(mesh, 0); }

int32_t oar_coordinate(const oar_mesh *mesh, int32_t rank, size_t axis) {
  return rank / span(mesh, axis + 1) % mesh->sizes[axis];
}

int32_t oar_group_size(const oar_mesh *mesh, const oar_axes *axes) {
  int32_t size = 1;
  for (size_t i = 0; i < axes->count; ++i)
    size *= mesh->sizes[axes->items[i]];
  return size;
}

int32_t oar_group_position(const oar_mesh *mesh, const oar_axes *axes, int32_t rank) {
  int32_t position = 0;
  for (size_t i = 0; i < axes->count; ++i)
    position = position * mesh->sizes[axes->items[i]] + oar_coordinate(mesh, rank, axes->items[i]);
  return position;
}

int32_t oar_first_of_group(const oar_mesh *mesh, const oar_axes *axes, int32_t rank) {
  for (size_t i = 0; i < axes->count; ++i)
    rank -= oar_coordinate(mesh, rank, axes->items[i]) * span(mesh, axes->items[i] + 1u);
  return rank;
}

void oar_print_mesh(const oar_mesh *mesh, char *text, size_t capacity) {
  text[0] = '\0';
  for (size_t axis = 0; axis < mesh->axis_count; ++axis) {
    size_t used = strlen(text);
    snprintf(text + used, capacity - used, "%s%s=%" PRId32, axis > 0 ? "," : "", mesh->names[axis],
             mesh->sizes[axis]);
  }
}
