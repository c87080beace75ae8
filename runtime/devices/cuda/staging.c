#include "staging.h"

#include <string.h>

enum { ALIGNMENT = 256 };

oar_device_status oar_cuda_create_staging(const oar_device *gpu, CUstream stream,
                                          oar_cuda_staging *staging, oar_device_error *error) {
  staging->gpu = gpu;
  staging->stream = stream;
  void *pinned;
  OAR_CUDA_TRY(gpu, error, cuMemHostAlloc, &pinned, 2 * OAR_CUDA_HALF_BYTES, 0);
  staging->pinned = pinned;
  for (size_t i = 0; i < 2; ++i) {
    CUevent done;
    OAR_CUDA_TRY(gpu, error, cuEventCreate, &done, CU_EVENT_DISABLE_TIMING);
    staging->halves[i].done = done;
  }
  return OAR_DEVICE_OK;
}

void oar_cuda_destroy_staging(const oar_device *gpu, oar_cuda_staging *staging) {
  for (size_t i = 0; i < 2; ++i)
    if (staging->halves[i].done)
      gpu->cuEventDestroy(staging->halves[i].done);
  if (staging->pinned)
    gpu->cuMemFreeHost(staging->pinned);
}

/* The GPU has finished with the half. */
static void empty(oar_cuda_half *half) {
  for (size_t i = 0; i < half->download_count; ++i)
    memcpy(half->downloads[i].destination, half->downloads[i].staged, half->downloads[i].size);
  half->used = half->download_count = 0;
}

void oar_cuda_abandon_staging(oar_cuda_staging *staging) {
  staging->halves[0].download_count = staging->halves[1].download_count = 0;
  staging->is_unsettled = true;
}

oar_device_status oar_cuda_finish_staging(oar_cuda_staging *staging, oar_device_error *error) {
  oar_device_status status =
      OAR_CUDA_CALL(staging->gpu, error, cuStreamSynchronize, staging->stream);
  if (status != OAR_DEVICE_OK) {
    oar_cuda_abandon_staging(staging);
    return status;
  }
  empty(&staging->halves[1 - staging->current]);
  empty(&staging->halves[staging->current]);
  staging->is_unsettled = false;
  return OAR_DEVICE_OK;
}

static oar_device_status change_halves(oar_cuda_staging *staging, oar_device_error *error) {
  oar_cuda_half *full = &staging->halves[staging->current];
  oar_cuda_half *other = &staging->halves[1 - staging->current];
  OAR_CUDA_TRY(staging->gpu, error, cuEventRecord, full->done, staging->stream);
  if (other->used > 0)
    OAR_CUDA_TRY(staging->gpu, error, cuEventSynchronize, other->done);
  empty(other);
  staging->current = 1 - staging->current;
  return OAR_DEVICE_OK;
}

/* Finds room in the current half for as many of the `wanted` bytes as fit, at least one. */
static oar_device_status take(oar_cuda_staging *staging, size_t wanted, char **staged, size_t *size,
                              oar_device_error *error) {
  if (staging->is_unsettled)
    OAR_DEVICE_TRY(oar_cuda_finish_staging(staging, error));
  oar_cuda_half *half = &staging->halves[staging->current];
  if (half->used == OAR_CUDA_HALF_BYTES || half->download_count == OAR_CUDA_DOWNLOADS_PER_HALF)
    OAR_DEVICE_TRY(change_halves(staging, error));
  half = &staging->halves[staging->current];
  size_t room = OAR_CUDA_HALF_BYTES - half->used;
  *staged = staging->pinned + staging->current * OAR_CUDA_HALF_BYTES + half->used;
  *size = wanted < room ? wanted : room;
  half->used += (*size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  return OAR_DEVICE_OK;
}

oar_device_status oar_cuda_stage_upload(oar_cuda_staging *staging, const char *source,
                                        CUdeviceptr destination, size_t size,
                                        oar_device_error *error) {
  /* An earlier download may be what writes the source. */
  if (staging->halves[0].download_count + staging->halves[1].download_count > 0)
    OAR_DEVICE_TRY(oar_cuda_finish_staging(staging, error));
  for (size_t done = 0, piece; done < size; done += piece) {
    char *staged;
    OAR_DEVICE_TRY(take(staging, size - done, &staged, &piece, error));
    memcpy(staged, source + done, piece);
    OAR_CUDA_TRY(staging->gpu, error, cuMemcpyHtoDAsync, destination + done, staged, piece,
                 staging->stream);
  }
  return OAR_DEVICE_OK;
}

oar_device_status oar_cuda_stage_download(oar_cuda_staging *staging, CUdeviceptr source,
                                          char *destination, size_t size, oar_device_error *error) {
  for (size_t done = 0, piece; done < size; done += piece) {
    char *staged;
    OAR_DEVICE_TRY(take(staging, size - done, &staged, &piece, error));
    OAR_CUDA_TRY(staging->gpu, error, cuMemcpyDtoHAsync, staged, source + done, piece,
                 staging->stream);
    oar_cuda_half *half = &staging->halves[staging->current];
    half->downloads[half->download_count++] =
        (oar_cuda_download){destination + done, staged, piece};
  }
  return OAR_DEVICE_OK;
}
