/* Launches that have been noted, but not yet given to the driver. */

#ifndef OAR_CUDA_BATCH_H
#define OAR_CUDA_BATCH_H

#include "gpu.h"
#include "gpu/parameters.h"

typedef struct oar_cuda_launch {
  const oar_gpu_kernel *kernel;
  CUfunction function;
  unsigned grid;
  /* Where its parameters start among the batch's words. */
  size_t first_word;
} oar_cuda_launch;

typedef struct oar_cuda_batch {
  oar_cuda_launch *launches;
  size_t count;
  size_t capacity;
  uint64_t *words;
  size_t word_count;
  size_t word_capacity;
} oar_cuda_batch;

/* Room for one launch in the form that the driver takes. */
typedef struct oar_cuda_node {
  CUDA_KERNEL_NODE_PARAMS description;
  CUtensorMap maps[OAR_GPU_MAX_WORDS / OAR_GPU_MAP_WORDS];
  void *parameters[OAR_GPU_MAX_WORDS];
} oar_cuda_node;

/* Adds a launch, whose `words` the caller then fills in. */
oar_device_status oar_cuda_append(oar_cuda_batch *batch, const oar_gpu_kernel *kernel,
                                  CUfunction function, int64_t grid, uint64_t **words,
                                  oar_device_error *error);

/* Keeps only the first `count` launches. */
void oar_cuda_truncate(oar_cuda_batch *batch, size_t count);

void oar_cuda_free_batch(oar_cuda_batch *batch);

/* A hash of the kernels, their grids and their scalars, but of no address. */
uint64_t oar_cuda_hash_shape(const oar_cuda_batch *batch);

/* Encodes the launch's tensor maps. `node` then points into the batch. */
oar_device_status oar_cuda_describe(const oar_device *gpu, const oar_cuda_batch *batch,
                                    size_t index, oar_cuda_node *node, oar_device_error *error);

#endif
