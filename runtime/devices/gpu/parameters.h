/* A launch, as the parameters of a GPU kernel. Each `memory` is an address on the device.
 *
 * The parameters are kept as words: the tensor maps, which need the most alignment, then the
 * buffers, `scratch`, `error` and the scalars. */

#ifndef OAR_GPU_PARAMETERS_H
#define OAR_GPU_PARAMETERS_H

#include "oarlock_gpu.h"

/* What a tensor map says, in the form that kernels take on the host. */
typedef struct oar_gpu_map {
  uint64_t address;
  uint64_t element_bytes;
  uint64_t swizzle_bytes;
  uint64_t extents[OAR_GPU_MAP_RANK];
  uint64_t strides[OAR_GPU_MAP_RANK - 1];
  uint64_t box[OAR_GPU_MAP_RANK];
  uint64_t zeros[2];
} oar_gpu_map;

/* The device's own memory that every kernel gets. */
typedef struct oar_gpu_workspace {
  uint64_t scratch;
  uint64_t error_words;
} oar_gpu_workspace;

static inline uint64_t oar_gpu_address(const oar_device_buffer *buffer) {
  return (uintptr_t)buffer->memory + buffer->offset;
}

/* Checks the launch against the kernel and the hardware's rules, and fills in its words. */
oar_device_status oar_gpu_fill_parameters(const oar_gpu_kernel *kernel,
                                          const oar_device_launch *launch,
                                          oar_gpu_workspace workspace, uint64_t *words,
                                          oar_device_error *error);

/* Gives the address of each parameter, in the kernel's order. */
void oar_gpu_point_to_parameters(const oar_gpu_kernel *kernel, uint64_t *words, void **parameters);

#endif
