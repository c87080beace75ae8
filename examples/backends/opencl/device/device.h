/* What the files of this library share. Each `memory` is a cl_mem. */

#ifndef OPENCL_DEVICE_H
#define OPENCL_DEVICE_H

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <oarlock_gpu.h>
#include <pthread.h>

struct oar_device {
  cl_device_id id;
  cl_context context;
  char name[256];
};

struct oar_device_program {
  oar_gpu_image image;
  cl_program built;
  /* A cl_kernel holds its arguments, so one thread at a time sets them and launches it. */
  pthread_mutex_t launching;
  size_t kernel_count;
  cl_kernel kernels[];
};

__attribute__((format(printf, 3, 4))) oar_device_status fail(oar_device_error *error,
                                                             oar_device_status status,
                                                             const char *format, ...);

/* The status for what OpenCL has returned from `call`. */
oar_device_status outcome(cl_int result, const char *call, oar_device_error *error);

#define TRY(expression)                                                                            \
  do {                                                                                             \
    oar_device_status tried = (expression);                                                        \
    if (tried != OAR_DEVICE_OK)                                                                    \
      return tried;                                                                                \
  } while (0)
#define CALL(function, ...) outcome(function(__VA_ARGS__), #function, error)

/* The entries of the table in device.c. */
#define ENTRY(name) __typeof__(*((oar_device_api *)0)->name) opencl_##name
ENTRY(load_program);
ENTRY(unload_program);
ENTRY(allocate);
ENTRY(deallocate);
ENTRY(create_queue);
ENTRY(destroy_queue);
ENTRY(launch);
ENTRY(copy);
ENTRY(upload);
ENTRY(download);
ENTRY(synchronize);
extern const oar_device_timing OPENCL_TIMING;

#endif
