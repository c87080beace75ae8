/* Launches one kernel at a time, between two events. */

#ifndef OAR_CUDA_STOPWATCH_H
#define OAR_CUDA_STOPWATCH_H

#include "gpu.h"

typedef struct oar_cuda_lap {
  CUevent events[2];
  double *seconds;
} oar_cuda_lap;

/* Starts zeroed. The events are kept from call to call. */
typedef struct oar_cuda_stopwatch {
  oar_cuda_lap *laps;
  size_t count;
  size_t capacity;
} oar_cuda_stopwatch;

oar_device_status oar_cuda_time(const oar_device *gpu, oar_cuda_stopwatch *stopwatch,
                                const CUDA_KERNEL_NODE_PARAMS *launch, CUstream stream,
                                double *seconds, oar_device_error *error);

/* Stores each lap's seconds. The stream is idle. */
oar_device_status oar_cuda_read_laps(const oar_device *gpu, const oar_cuda_stopwatch *stopwatch,
                                     oar_device_error *error);

void oar_cuda_destroy_stopwatch(const oar_device *gpu, oar_cuda_stopwatch *stopwatch);

#endif
