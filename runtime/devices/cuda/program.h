/* A cubin, loaded on a GPU that can run it. */

#ifndef OAR_CUDA_PROGRAM_H
#define OAR_CUDA_PROGRAM_H

#include "gpu.h"
#include "oarlock_gpu.h"

struct oar_device_program {
  oar_gpu_image image;
  CUmodule module;
  CUfunction functions[];
};

/* These enter by themselves. */
oar_device_status oar_cuda_load_program(oar_device *gpu, const oar_device_code *code,
                                        oar_device_program **program, oar_device_error *error);
void oar_cuda_unload_program(oar_device *gpu, oar_device_program *program);

#endif
