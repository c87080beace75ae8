/* Transfers between the GPU and ordinary host memory, through a pinned buffer of two halves: the
 * host fills or empties one while the GPU works on the other. */

#ifndef OAR_CUDA_STAGING_H
#define OAR_CUDA_STAGING_H

#include <stdbool.h>

#include "gpu.h"

enum { OAR_CUDA_HALF_BYTES = 4 << 20, OAR_CUDA_DOWNLOADS_PER_HALF = 64 };

/* Bytes that the host must copy out once the GPU has written them. */
typedef struct oar_cuda_download {
  void *destination;
  const void *staged;
  size_t size;
} oar_cuda_download;

typedef struct oar_cuda_half {
  size_t used;
  /* Follows the last transfer, in the half that is not current. */
  CUevent done;
  oar_cuda_download downloads[OAR_CUDA_DOWNLOADS_PER_HALF];
  size_t download_count;
} oar_cuda_half;

typedef struct oar_cuda_staging {
  const oar_device *gpu;
  CUstream stream;
  char *pinned;
  oar_cuda_half halves[2];
  size_t current;
  /* A wait has failed, so transfers that have been forgotten may still be under way. */
  bool is_unsettled;
} oar_cuda_staging;

/* `staging` starts zeroed, and must be destroyed whatever the status. */
oar_device_status oar_cuda_create_staging(const oar_device *gpu, CUstream stream,
                                          oar_cuda_staging *staging, oar_device_error *error);

/* The stream is idle. */
void oar_cuda_destroy_staging(const oar_device *gpu, oar_cuda_staging *staging);

oar_device_status oar_cuda_stage_upload(oar_cuda_staging *staging, const char *source,
                                        CUdeviceptr destination, size_t size,
                                        oar_device_error *error);

oar_device_status oar_cuda_stage_download(oar_cuda_staging *staging, CUdeviceptr source,
                                          char *destination, size_t size, oar_device_error *error);

/* Waits for the stream and completes the downloads. If it fails, they are dropped. */
oar_device_status oar_cuda_finish_staging(oar_cuda_staging *staging, oar_device_error *error);

/* Drops the downloads, without the driver. */
void oar_cuda_abandon_staging(oar_cuda_staging *staging);

#endif
