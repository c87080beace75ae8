/* The table of kernels that precedes a GPU module. See "GPU code" in docs/artifact-format.md. */

#ifndef OAR_GPU_IMAGE_H
#define OAR_GPU_IMAGE_H

#include "oarlock_device.h"
#include "reader.h"

enum {
  OAR_GPU_MAP_RANK = 4,
  OAR_GPU_MAP_WORDS = 16,
  /* A GPU takes 32,764 bytes of parameters, of which aligning the tensor maps may waste some. */
  OAR_GPU_MAX_WORDS = 4080,
};

/* What is fixed of a tensor map. */
typedef struct oar_gpu_map_spec {
  size_t buffer;
  size_t element_bytes;
  size_t swizzle_bytes;
  size_t box[OAR_GPU_MAP_RANK];
} oar_gpu_map_spec;

typedef struct oar_gpu_kernel {
  const char *symbol;
  size_t threads;
  size_t shared_bytes;
  bool is_persistent;
  size_t buffer_count;
  size_t scalar_count;
  oar_gpu_map_spec *maps;
  size_t map_count;
} oar_gpu_kernel;

typedef struct oar_gpu_image {
  /* One for each of the code's symbols, in their order. */
  oar_gpu_kernel *kernels;
  /* Points into the code, and is borrowed as that is. */
  const void *module;
  size_t module_size;
  oar_allocation *allocations;
} oar_gpu_image;

/* `image` starts zeroed, and must be freed whatever the status. */
oar_device_status oar_gpu_read_image(const oar_device_code *code, oar_gpu_image *image,
                                     oar_device_error *error);

void oar_gpu_free_image(oar_gpu_image *image);

/* The size of a kernel's parameters, in 64-bit words. At most OAR_GPU_MAX_WORDS. */
static inline size_t oar_gpu_word_count(const oar_gpu_kernel *kernel) {
  return kernel->map_count * OAR_GPU_MAP_WORDS + kernel->buffer_count + 2 + kernel->scalar_count;
}

#endif
