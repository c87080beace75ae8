#include "stopwatch.h"

#include "list.h"

oar_device_status oar_cuda_time(const oar_device *gpu, oar_cuda_stopwatch *stopwatch,
                                const CUDA_KERNEL_NODE_PARAMS *launch, CUstream stream,
                                double *seconds, oar_device_error *error) {
  OAR_DEVICE_TRY(oar_device_reserve(&stopwatch->laps, &stopwatch->capacity, stopwatch->count + 1,
                                    sizeof *stopwatch->laps, error));
  oar_cuda_lap *lap = &stopwatch->laps[stopwatch->count];
  for (size_t i = 0; i < 2; ++i) {
    CUevent event = lap->events[i];
    if (!event)
      OAR_CUDA_TRY(gpu, error, cuEventCreate, &event, CU_EVENT_DEFAULT);
    lap->events[i] = event;
  }
  OAR_CUDA_TRY(gpu, error, cuEventRecord, lap->events[0], stream);
  OAR_CUDA_TRY(gpu, error, cuLaunchKernel, launch->func, launch->gridDimX, 1, 1, launch->blockDimX,
               1, 1, launch->sharedMemBytes, stream, launch->kernelParams, NULL);
  OAR_CUDA_TRY(gpu, error, cuEventRecord, lap->events[1], stream);
  lap->seconds = seconds;
  stopwatch->count += 1;
  return OAR_DEVICE_OK;
}

oar_device_status oar_cuda_read_laps(const oar_device *gpu, const oar_cuda_stopwatch *stopwatch,
                                     oar_device_error *error) {
  for (size_t i = 0; i < stopwatch->count; ++i) {
    const oar_cuda_lap *lap = &stopwatch->laps[i];
    float milliseconds;
    OAR_CUDA_TRY(gpu, error, cuEventElapsedTime, &milliseconds, lap->events[0], lap->events[1]);
    *lap->seconds = milliseconds * 1e-3;
  }
  return OAR_DEVICE_OK;
}

void oar_cuda_destroy_stopwatch(const oar_device *gpu, oar_cuda_stopwatch *stopwatch) {
  for (size_t i = 0; i < stopwatch->capacity; ++i)
    for (size_t j = 0; j < 2; ++j)
      if (stopwatch->laps[i].events[j])
        gpu->cuEventDestroy(stopwatch->laps[i].events[j]);
  free(stopwatch->laps);
}
