/* Communicators and collectives through NCCL, which is opened when a sharded model loads. */

#ifndef OAR_CUDA_COMMUNICATOR_H
#define OAR_CUDA_COMMUNICATOR_H

#include "gpu.h"

/* These are as in oar_device_collectives, and enter the GPU's context by themselves. */
oar_device_status oar_nccl_prepare(oar_device *gpu, oar_device_error *error);
oar_device_status oar_nccl_get_unique_id(oar_device *gpu, oar_device_unique_id *id,
                                         oar_device_error *error);
oar_device_status oar_nccl_create(oar_device *gpu, const oar_device_unique_id *id, int32_t size,
                                  int32_t position, oar_device_communicator **communicator,
                                  oar_device_error *error);
oar_device_status oar_nccl_check(oar_device_communicator *communicator, oar_device_error *error);
void oar_nccl_abort(oar_device_communicator *communicator);
void oar_nccl_destroy(oar_device_communicator *communicator);
bool oar_nccl_can_reduce(const char *dtype, const char *combiner);

oar_device_status oar_nccl_enqueue(const oar_device_collective *collective, CUstream stream,
                                   oar_device_error *error);

#endif
