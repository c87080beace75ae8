/* A stream on which collectives or copies overlap a queue's work. It is made when first needed. */

#ifndef OAR_CUDA_SIDE_STREAM_H
#define OAR_CUDA_SIDE_STREAM_H

#include "gpu.h"

typedef struct oar_cuda_side_stream {
  CUstream stream;
  /* By ticket. Each first marks the work before its command, and then the command. */
  CUevent *events;
  size_t event_count;
  size_t event_capacity;
} oar_cuda_side_stream;

/* Runs the collective after what `origin` holds so far. */
oar_device_status oar_cuda_overlap(const oar_device *gpu, oar_cuda_side_stream *side,
                                   CUstream origin, const oar_device_collective *collective,
                                   oar_device_error *error);

/* The same for a copy to or from pinned memory. */
oar_device_status oar_cuda_overlap_copy(const oar_device *gpu, oar_cuda_side_stream *side,
                                        CUstream origin, const oar_device_host_copy *copy,
                                        oar_device_error *error);

void oar_cuda_destroy_side_stream(const oar_device *gpu, oar_cuda_side_stream *side);

#endif
