#include "parameters.h"

#include <string.h>

#include "failure.h"

_Static_assert(sizeof(oar_gpu_map) == OAR_GPU_MAP_WORDS * sizeof(uint64_t), "a map is 16 words");

enum { ALIGNMENT = 16, SCALARS_PER_MAP = 2 * OAR_GPU_MAP_RANK };

/* A kernel's coordinates are signed 32-bit numbers. */
static const uint64_t MAX_EXTENT = UINT64_C(1) << 31;
static const uint64_t STRIDE_LIMIT = UINT64_C(1) << 40;

/* `scalars` are the offset, the extents and the strides. Returns the broken rule, or NULL. */
static const char *describe_map(const oar_gpu_map_spec *spec, const oar_device_buffer *buffer,
                                const int64_t *scalars, uint64_t spare_address, oar_gpu_map *map) {
  *map = (oar_gpu_map){.element_bytes = spec->element_bytes, .swizzle_bytes = spec->swizzle_bytes};
  bool is_empty = false;
  for (size_t axis = 0; axis < OAR_GPU_MAP_RANK; ++axis) {
    map->box[axis] = spec->box[axis];
    is_empty |= scalars[1 + axis] == 0;
  }
  /* No map can describe an empty tensor, but neither does a kernel have a box of it to move. */
  const int64_t one_element[SCALARS_PER_MAP] = {0, 1, 1, 1, 1, ALIGNMENT, ALIGNMENT, ALIGNMENT};
  scalars = is_empty ? one_element : scalars;
  uint64_t offset = (uint64_t)scalars[0];
  map->address = is_empty ? spare_address : oar_gpu_address(buffer) + offset;
  memcpy(map->extents, scalars + 1, sizeof map->extents);
  memcpy(map->strides, scalars + 1 + OAR_GPU_MAP_RANK, sizeof map->strides);

  if (offset % ALIGNMENT != 0)
    return "does not start at a multiple of 16 bytes";
  unsigned __int128 end = (unsigned __int128)offset + map->element_bytes;
  for (size_t axis = 0; axis < OAR_GPU_MAP_RANK; ++axis) {
    uint64_t stride = axis == 0 ? map->element_bytes : map->strides[axis - 1];
    if (map->extents[axis] > MAX_EXTENT)
      return "has an extent that is negative or above 2^31";
    if (axis > 0 && (stride % ALIGNMENT != 0 || stride >= STRIDE_LIMIT))
      return "has a stride that is not a multiple of 16 bytes below 2^40";
    end += (unsigned __int128)(map->extents[axis] - 1) * stride;
  }
  return is_empty || end <= buffer->size ? NULL : "reaches outside its buffer";
}

oar_device_status oar_gpu_fill_parameters(const oar_gpu_kernel *kernel,
                                          const oar_device_launch *launch,
                                          oar_gpu_workspace workspace, uint64_t *words,
                                          oar_device_error *error) {
  OAR_DEVICE_TRY(oar_gpu_check_launch(kernel, launch, error));
  for (size_t i = 0; i < kernel->map_count; ++i, words += OAR_GPU_MAP_WORDS) {
    const oar_gpu_map_spec *spec = &kernel->maps[i];
    const int64_t *scalars = launch->scalars + kernel->scalar_count + i * SCALARS_PER_MAP;
    oar_gpu_map map;
    const char *problem =
        describe_map(spec, &launch->buffers[spec->buffer], scalars, workspace.error_words, &map);
    if (problem)
      return oar_device_fail(error, OAR_DEVICE_FAILED, "tensor map %zu of the kernel '%.200s' %s",
                             i, kernel->symbol, problem);
    memcpy(words, &map, sizeof map);
  }
  for (size_t i = 0; i < kernel->buffer_count; ++i) {
    uint64_t address = oar_gpu_address(&launch->buffers[i]);
    if (address % ALIGNMENT != 0)
      return oar_device_fail(error, OAR_DEVICE_FAILED,
                             "buffer %zu of the kernel '%.200s' is not aligned to 16 bytes", i,
                             kernel->symbol);
    *words++ = address;
  }
  *words++ = workspace.scratch;
  *words++ = workspace.error_words;
  for (size_t i = 0; i < kernel->scalar_count; ++i)
    *words++ = (uint64_t)launch->scalars[i];
  return OAR_DEVICE_OK;
}

void oar_gpu_point_to_parameters(const oar_gpu_kernel *kernel, uint64_t *words, void **parameters) {
  uint64_t *next = words + kernel->map_count * OAR_GPU_MAP_WORDS;
  for (size_t i = 0; i < kernel->buffer_count + 2; ++i)
    *parameters++ = next++;
  for (size_t i = 0; i < kernel->map_count; ++i)
    *parameters++ = words + i * OAR_GPU_MAP_WORDS;
  for (size_t i = 0; i < kernel->scalar_count; ++i)
    *parameters++ = next++;
}
