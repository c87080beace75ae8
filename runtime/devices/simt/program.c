#include "program.h"

#include <stdlib.h>
#include <string.h>

#include "cpu/processor.h"
#include "failure.h"

static oar_device_status link_kernels(const oar_device_code *code, oar_device_program *program,
                                      oar_device_error *error) {
  oar_gpu_image *image = &program->image;
  OAR_DEVICE_TRY(oar_gpu_read_image(code, image, error));
  OAR_DEVICE_TRY(oar_cpu_open_library(image->module, image->module_size, &program->library, error));
  for (size_t i = 0; i < code->symbol_count; ++i) {
    char *name;
    if (asprintf(&name, "%s_on_host", code->symbols[i]) < 0)
      return oar_device_fail_to_allocate(error, strlen(code->symbols[i]));
    void *function;
    oar_device_status status = oar_cpu_find_kernel(&program->library, name, &function, error);
    free(name);
    OAR_DEVICE_TRY(status);
    program->functions[i] = (oar_simt_kernel *)function;
  }
  return OAR_DEVICE_OK;
}

oar_device_status oar_simt_load_program(oar_device *device, const oar_device_code *code,
                                        oar_device_program **program, oar_device_error *error) {
  OAR_DEVICE_TRY(oar_cpu_check_processor(code, error));
  size_t size = sizeof **program + code->symbol_count * sizeof(oar_simt_kernel *);
  *program = calloc(1, size);
  if (!*program)
    return oar_device_fail_to_allocate(error, size);
  oar_device_status status =
      code->symbol_count > 0 ? link_kernels(code, *program, error) : OAR_DEVICE_OK;
  if (status != OAR_DEVICE_OK)
    oar_simt_unload_program(device, *program);
  return status;
}

void oar_simt_unload_program(oar_device *device, oar_device_program *program) {
  (void)device;
  oar_cpu_close_library(&program->library);
  oar_gpu_free_image(&program->image);
  free(program);
}
