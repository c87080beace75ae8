/* CPU kernels: the functions of one shared object. */

#ifndef OAR_CPU_PROGRAM_H
#define OAR_CPU_PROGRAM_H

#include "library.h"

/* The kernel signature of format version 1. `error` is {code, value, bound}. */
typedef void oar_cpu_kernel(void *const *buffers, const int64_t *scalars, int64_t begin,
                            int64_t end, void *scratch, int64_t *error);

struct oar_device_program {
  oar_cpu_library library;
  oar_cpu_kernel *kernels[];
};

oar_device_status oar_cpu_load_program(oar_device *device, const oar_device_code *code,
                                       oar_device_program **program, oar_device_error *error);

void oar_cpu_unload_program(oar_device *device, oar_device_program *program);

#endif
