#include "gpu.h"

#include <dlfcn.h>
#include <stdlib.h>

enum { OLDEST_DRIVER = 13000 };

static const char OTHER_TARGETS[] = "compile the model with --target cpu or --target simt";

oar_device_status oar_cuda_outcome(const oar_device *gpu, CUresult result, const char *function,
                                   oar_device_error *error) {
  if (result == CUDA_SUCCESS)
    return OAR_DEVICE_OK;
  const char *name = NULL, *meaning = NULL;
  gpu->cuGetErrorName(result, &name);
  gpu->cuGetErrorString(result, &meaning);
  return oar_device_fail(
      error, result == CUDA_ERROR_OUT_OF_MEMORY ? OAR_DEVICE_OUT_OF_MEMORY : OAR_DEVICE_FAILED,
      "%s failed with %s (%u): %s%s", function, name ? name : "an unknown error", result,
      meaning ? meaning : "the driver does not explain it",
      result == CUDA_ERROR_NOT_INITIALIZED ? "; a child of fork cannot use CUDA if its parent has"
                                           : "");
}

static oar_device_status refuse_without_driver(const char *cause, oar_device_error *error) {
  return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                         "no NVIDIA driver was found (%.250s); install driver 580 or later, or %s",
                         cause, OTHER_TARGETS);
}

static oar_device_status link_driver(void *library, oar_device *gpu, oar_device_error *error) {
  const char *missing = NULL;
#define LINK(name, suffix, parameters)                                                             \
  gpu->name = (CUresult(*) parameters)dlsym(library, #name suffix);                                \
  missing = gpu->name ? missing : #name suffix;
  OAR_CUDA_FUNCTIONS(LINK)
#undef LINK
  /* An older driver lacks some of the functions, and its version is the better explanation. */
  int version = 0;
  if (!gpu->cuDriverGetVersion || gpu->cuDriverGetVersion(&version) != CUDA_SUCCESS)
    return refuse_without_driver("libcuda.so.1 is only a stub", error);
  if (version < OLDEST_DRIVER)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                           "the NVIDIA driver supports CUDA %d.%d, but the code needs CUDA 13.0; "
                           "install driver 580 or later, or %s",
                           version / 1000, version % 1000 / 10, OTHER_TARGETS);
  if (missing)
    return oar_device_fail(error, OAR_DEVICE_FAILED,
                           "libcuda.so.1 lacks %s; install the NVIDIA driver again", missing);
  return OAR_DEVICE_OK;
}

static oar_device_status load_driver(oar_device *gpu, oar_device_error *error) {
  /* The driver starts threads and registers handlers, so it must never be unloaded. */
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (!library)
    return refuse_without_driver(dlerror(), error);
  oar_device_status status = link_driver(library, gpu, error);
  dlclose(library);
  return status;
}

static oar_device_status find_gpu(oar_device *gpu, oar_device_error *error) {
  int count = 0;
  CUresult started = gpu->cuInit(0);
  if (started == CUDA_ERROR_STUB_LIBRARY)
    return refuse_without_driver("libcuda.so.1 is only a stub", error);
  if (started != CUDA_ERROR_NO_DEVICE) {
    OAR_DEVICE_TRY(oar_cuda_outcome(gpu, started, "cuInit", error));
    OAR_CUDA_TRY(gpu, error, cuDeviceGetCount, &count);
  }
  if (count == 0)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                           "the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES, or %s",
                           OTHER_TARGETS);
  if (gpu->index >= count)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                           "there is no GPU 'cuda:%d'; the last is 'cuda:%d'", gpu->index,
                           count - 1);
  return OAR_CUDA_CALL(gpu, error, cuDeviceGet, &gpu->handle, gpu->index);
}

static oar_device_status describe_gpu(oar_device *gpu, oar_device_error *error) {
  const struct {
    int *value;
    CUdevice_attribute attribute;
  } facts[] = {
      {&gpu->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
      {&gpu->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
      {&gpu->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
      {&gpu->largest_grid, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X},
      {&gpu->most_shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
  };
  for (size_t i = 0; i < sizeof facts / sizeof *facts; ++i)
    OAR_CUDA_TRY(gpu, error, cuDeviceGetAttribute, facts[i].value, facts[i].attribute, gpu->handle);
  return OAR_CUDA_CALL(gpu, error, cuDeviceGetName, gpu->name, sizeof gpu->name - 1, gpu->handle);
}

static oar_device_status start(oar_device *gpu, oar_device_error *error) {
  OAR_DEVICE_TRY(load_driver(gpu, error));
  OAR_DEVICE_TRY(find_gpu(gpu, error));
  OAR_DEVICE_TRY(describe_gpu(gpu, error));
  /* The context that PyTorch and the CUDA runtime use too, so their tensors are within reach. */
  return OAR_CUDA_CALL(gpu, error, cuDevicePrimaryCtxRetain, &gpu->context, gpu->handle);
}

oar_device_status oar_cuda_open(const oar_device_options *options, oar_device **gpu,
                                oar_device_error *error) {
  *gpu = calloc(1, sizeof **gpu);
  if (!*gpu)
    return oar_device_fail_to_allocate(error, sizeof **gpu);
  (*gpu)->index = options->index;
  oar_device_status status = start(*gpu, error);
  if (status != OAR_DEVICE_OK)
    free(*gpu);
  return status;
}

void oar_cuda_close(oar_device *gpu) {
  gpu->cuDevicePrimaryCtxRelease(gpu->handle);
  free(gpu);
}

oar_device_status oar_cuda_enter(const oar_device *gpu, oar_cuda_visit *visit,
                                 oar_device_error *error) {
  OAR_CUDA_TRY(gpu, error, cuCtxPushCurrent, gpu->context);
  /* Otherwise allocating or waiting would ruin a graph that the application is capturing. */
  visit->capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  oar_device_status status =
      OAR_CUDA_CALL(gpu, error, cuThreadExchangeStreamCaptureMode, &visit->capture_mode);
  if (status != OAR_DEVICE_OK)
    gpu->cuCtxPopCurrent(&(CUcontext){NULL});
  return status;
}

oar_device_status oar_cuda_leave(const oar_device *gpu, oar_cuda_visit *visit,
                                 oar_device_status status) {
  gpu->cuThreadExchangeStreamCaptureMode(&visit->capture_mode);
  gpu->cuCtxPopCurrent(&(CUcontext){NULL});
  return status;
}

oar_device_status oar_cuda_allocate(oar_device *gpu, size_t size, void **memory,
                                    oar_device_error *error) {
  oar_cuda_visit visit;
  OAR_DEVICE_TRY(oar_cuda_enter(gpu, &visit, error));
  CUdeviceptr address;
  oar_device_status status = OAR_CUDA_CALL(gpu, error, cuMemAlloc, &address, size);
  if (status == OAR_DEVICE_OK)
    *memory = (void *)address;
  if (status == OAR_DEVICE_OUT_OF_MEMORY)
    oar_device_fail(error, status, "out of memory: cannot allocate %zu bytes on cuda:%d (%s)", size,
                    gpu->index, gpu->name);
  return oar_cuda_leave(gpu, &visit, status);
}

void oar_cuda_deallocate(oar_device *gpu, void *memory) {
  oar_cuda_visit visit;
  if (oar_cuda_enter(gpu, &visit, &(oar_device_error){0}) != OAR_DEVICE_OK)
    return;
  gpu->cuMemFree((uintptr_t)memory);
  oar_cuda_leave(gpu, &visit, OAR_DEVICE_OK);
}

oar_device_status oar_cuda_free_bytes(oar_device *gpu, size_t *bytes, oar_device_error *error) {
  size_t total;
  OAR_CUDA_RETURN_FROM_VISIT(gpu, OAR_CUDA_CALL(gpu, error, cuMemGetInfo, bytes, &total), error);
}

oar_device_status oar_cuda_allocate_pinned(oar_device *gpu, size_t size, void **memory,
                                           oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(gpu, OAR_CUDA_CALL(gpu, error, cuMemHostAlloc, memory, size, 0),
                             error);
}

void oar_cuda_deallocate_pinned(oar_device *gpu, void *memory) {
  oar_cuda_visit visit;
  if (oar_cuda_enter(gpu, &visit, &(oar_device_error){0}) != OAR_DEVICE_OK)
    return;
  gpu->cuMemFreeHost(memory);
  oar_cuda_leave(gpu, &visit, OAR_DEVICE_OK);
}
