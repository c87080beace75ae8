#include "program.h"

#include <stdlib.h>
#include <string.h>

#include "whole_elf.h"

/* A block gets more than this only if its kernel opts in. */
enum { DEFAULT_SHARED_BYTES = 48 * 1024 };

typedef struct architecture {
  const char *name;
  const char *target;
  int major;
  /* Code with an "a" in its name runs only on minor version 0. */
  bool runs_on_later_minors;
} architecture;

static const architecture ARCHITECTURES[] = {
    {"sm_80", "cuda:sm_80", 8, true},
    {"sm_90a", "cuda:sm_90", 9, false},
    {"sm_100a", "cuda:sm_100", 10, false},
    {"sm_120a", "cuda:sm_120", 12, false},
};

static oar_device_status check_architecture(const oar_device *gpu, const char *name,
                                            oar_device_error *error) {
  const architecture *wanted = NULL, *suitable = NULL;
  for (size_t i = 0; i < OAR_COUNT(ARCHITECTURES); ++i) {
    const architecture *known = &ARCHITECTURES[i];
    if (strcmp(name, known->name) == 0)
      wanted = known;
    if (gpu->major == known->major && (gpu->minor == 0 || known->runs_on_later_minors))
      suitable = known;
  }
  if (!wanted)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                           "the code is for the GPU architecture '%.100s', which this runtime does "
                           "not know; upgrade Oarlock",
                           name);
  if (wanted == suitable)
    return OAR_DEVICE_OK;
  return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                         "the code is for %s, but cuda:%d (%s) is sm_%d%d%s; compile the model "
                         "again with --target %s",
                         name, gpu->index, gpu->name, gpu->major, gpu->minor,
                         suitable ? "" : ", for which Oarlock has no target",
                         suitable ? suitable->target : "cpu");
}

static oar_device_status link_kernel(const oar_device *gpu, CUmodule module,
                                     const oar_gpu_kernel *kernel, CUfunction *function,
                                     oar_device_error *error) {
  if (kernel->shared_bytes > (size_t)gpu->most_shared_bytes)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                           "the kernel '%.200s' needs %zu bytes of shared memory, but cuda:%d (%s) "
                           "gives a block only %d",
                           kernel->symbol, kernel->shared_bytes, gpu->index, gpu->name,
                           gpu->most_shared_bytes);
  CUresult found = gpu->cuModuleGetFunction(function, module, kernel->symbol);
  if (found == CUDA_ERROR_NOT_FOUND)
    return oar_device_fail(error, OAR_DEVICE_FAILED, "the code lacks the kernel '%s'",
                           kernel->symbol);
  OAR_DEVICE_TRY(oar_cuda_outcome(gpu, found, "cuModuleGetFunction", error));
  if (kernel->shared_bytes > DEFAULT_SHARED_BYTES)
    OAR_CUDA_TRY(gpu, error, cuFuncSetAttribute, *function,
                 CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)kernel->shared_bytes);
  return OAR_DEVICE_OK;
}

static oar_device_status link_kernels(const oar_device *gpu, size_t count,
                                      oar_device_program *program, oar_device_error *error) {
  CUmodule module;
  OAR_CUDA_TRY(gpu, error, cuModuleLoadData, &module, program->image.module);
  program->module = module;
  for (size_t i = 0; i < count; ++i)
    OAR_DEVICE_TRY(
        link_kernel(gpu, module, &program->image.kernels[i], &program->functions[i], error));
  return OAR_DEVICE_OK;
}

static oar_device_status load(const oar_device *gpu, const oar_device_code *code,
                              oar_device_program *program, oar_device_error *error) {
  OAR_DEVICE_TRY(oar_gpu_read_image(code, &program->image, error));
  if (!oar_is_whole_elf(program->image.module, program->image.module_size))
    return oar_device_fail(error, OAR_DEVICE_FAILED, "the code is not a whole cubin");
  oar_cuda_visit visit;
  OAR_DEVICE_TRY(oar_cuda_enter(gpu, &visit, error));
  return oar_cuda_leave(gpu, &visit, link_kernels(gpu, code->symbol_count, program, error));
}

oar_device_status oar_cuda_load_program(oar_device *gpu, const oar_device_code *code,
                                        oar_device_program **program, oar_device_error *error) {
  OAR_DEVICE_TRY(check_architecture(gpu, code->architecture, error));
  size_t size = sizeof **program + code->symbol_count * sizeof(CUfunction);
  *program = calloc(1, size);
  if (!*program)
    return oar_device_fail_to_allocate(error, size);
  oar_device_status status =
      code->symbol_count > 0 ? load(gpu, code, *program, error) : OAR_DEVICE_OK;
  if (status != OAR_DEVICE_OK)
    oar_cuda_unload_program(gpu, *program);
  return status;
}

void oar_cuda_unload_program(oar_device *gpu, oar_device_program *program) {
  oar_cuda_visit visit;
  if (program->module && oar_cuda_enter(gpu, &visit, &(oar_device_error){0}) == OAR_DEVICE_OK) {
    gpu->cuModuleUnload(program->module);
    oar_cuda_leave(gpu, &visit, OAR_DEVICE_OK);
  }
  oar_gpu_free_image(&program->image);
  free(program);
}
