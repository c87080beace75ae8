/* GPU kernels that were built for the host. */

#ifndef OAR_SIMT_PROGRAM_H
#define OAR_SIMT_PROGRAM_H

#include "cpu/library.h"
#include "oarlock_gpu.h"

/* `launch` is {grid, threads, shared bytes, first block, stop block, seed, regions}. */
typedef int oar_simt_kernel(void *const *parameters, const int64_t *launch, const uint64_t *memory,
                            char *message);

struct oar_device_program {
  oar_gpu_image image;
  oar_cpu_library library;
  oar_simt_kernel *functions[];
};

oar_device_status oar_simt_load_program(oar_device *device, const oar_device_code *code,
                                        oar_device_program **program, oar_device_error *error);

void oar_simt_unload_program(oar_device *device, oar_device_program *program);

#endif
