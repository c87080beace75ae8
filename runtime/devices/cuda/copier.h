/* Copies on the GPU, with any strides and alignment. A kernel does them, so they join the batch. */

#ifndef OAR_CUDA_COPIER_H
#define OAR_CUDA_COPIER_H

#include "batch.h"

/* Starts zeroed, and is loaded when first used. */
typedef struct oar_cuda_copier {
  CUmodule module;
  CUfunction function;
} oar_cuda_copier;

/* The two sides share no byte. This enters by itself. */
oar_device_status oar_cuda_append_copy(const oar_device *gpu, oar_cuda_copier *copier,
                                       const oar_device_strided_copy *copy, oar_cuda_batch *batch,
                                       oar_device_error *error);

void oar_cuda_destroy_copier(const oar_device *gpu, oar_cuda_copier *copier);

#endif
