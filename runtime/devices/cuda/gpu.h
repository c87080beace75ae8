/* An open GPU: the driver's functions, the primary context, and memory. */

#ifndef OAR_CUDA_GPU_H
#define OAR_CUDA_GPU_H

#include "declarations.h"
#include "failure.h"
#include "reader.h"

#define OAR_CUDA_DECLARE_FUNCTION(name, suffix, parameters) CUresult(*name) parameters;

struct oar_device {
  OAR_CUDA_FUNCTIONS(OAR_CUDA_DECLARE_FUNCTION)
  int index;
  CUdevice handle;
  CUcontext context;
  char name[128];
  int major;
  int minor;
  int multiprocessors;
  int largest_grid;
  int most_shared_bytes;
};

oar_device_status oar_cuda_open(const oar_device_options *options, oar_device **gpu,
                                oar_device_error *error);
void oar_cuda_close(oar_device *gpu);

oar_device_status oar_cuda_outcome(const oar_device *gpu, CUresult result, const char *function,
                                   oar_device_error *error);

#define OAR_CUDA_CALL(gpu, error, function, ...)                                                   \
  oar_cuda_outcome(gpu, (gpu)->function(__VA_ARGS__), #function, error)

#define OAR_CUDA_TRY(...) OAR_DEVICE_TRY(OAR_CUDA_CALL(__VA_ARGS__))

/* What the calling thread had before it entered. */
typedef struct oar_cuda_visit {
  CUstreamCaptureMode capture_mode;
} oar_cuda_visit;

/* Each function of the device's table calls the driver only between these two, and every other
 * function in this folder relies on that. */
oar_device_status oar_cuda_enter(const oar_device *gpu, oar_cuda_visit *visit,
                                 oar_device_error *error);
/* Returns `status`. */
oar_device_status oar_cuda_leave(const oar_device *gpu, oar_cuda_visit *visit,
                                 oar_device_status status);

/* Returns the status of `call`, which is made with the GPU's context current. */
#define OAR_CUDA_RETURN_FROM_VISIT(gpu, call, error)                                               \
  do {                                                                                             \
    oar_cuda_visit visit;                                                                          \
    OAR_DEVICE_TRY(oar_cuda_enter(gpu, &visit, error));                                            \
    return oar_cuda_leave(gpu, &visit, call);                                                      \
  } while (0)

/* These enter by themselves. */
oar_device_status oar_cuda_allocate(oar_device *gpu, size_t size, void **memory,
                                    oar_device_error *error);
void oar_cuda_deallocate(oar_device *gpu, void *memory);
oar_device_status oar_cuda_free_bytes(oar_device *gpu, size_t *bytes, oar_device_error *error);
oar_device_status oar_cuda_allocate_pinned(oar_device *gpu, size_t size, void **memory,
                                           oar_device_error *error);
void oar_cuda_deallocate_pinned(oar_device *gpu, void *memory);

#endif
