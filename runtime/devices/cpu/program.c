#include "program.h"

#include <stdlib.h>

#include "failure.h"
#include "imports.h"
#include "processor.h"

static oar_device_status link_kernels(const oar_device_code *code, oar_device_program *program,
                                      oar_device_error *error) {
  OAR_DEVICE_TRY(oar_cpu_open_library(code->data, code->size, &program->library, error));
  OAR_DEVICE_TRY(oar_cpu_resolve_imports(&program->library, error));
  for (size_t i = 0; i < code->symbol_count; ++i) {
    void *kernel;
    OAR_DEVICE_TRY(oar_cpu_find_kernel(&program->library, code->symbols[i], &kernel, error));
    program->kernels[i] = (oar_cpu_kernel *)kernel;
  }
  return OAR_DEVICE_OK;
}

oar_device_status oar_cpu_load_program(oar_device *device, const oar_device_code *code,
                                       oar_device_program **program, oar_device_error *error) {
  oar_device_status status = oar_cpu_check_processor(code, error);
  if (status != OAR_DEVICE_OK)
    return status;
  size_t size = sizeof **program + code->symbol_count * sizeof(oar_cpu_kernel *);
  *program = calloc(1, size);
  if (!*program)
    return oar_device_fail_to_allocate(error, size);
  /* A plan of nothing but copies needs no code. */
  if (code->symbol_count > 0)
    status = link_kernels(code, *program, error);
  if (status != OAR_DEVICE_OK)
    oar_cpu_unload_program(device, *program);
  return status;
}

void oar_cpu_unload_program(oar_device *device, oar_device_program *program) {
  (void)device;
  oar_cpu_close_library(&program->library);
  free(program);
}
