/* Builds all of a model's kernels as one program. */

#include "device.h"

static oar_device_status refuse_source(const oar_device *device, cl_program built,
                                       oar_device_error *error) {
  size_t size = 0;
  clGetProgramBuildInfo(built, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
  char *log = calloc(size + 1, 1);
  if (log)
    clGetProgramBuildInfo(built, device->id, CL_PROGRAM_BUILD_LOG, size, log, NULL);
  fail(error, OAR_DEVICE_UNSUPPORTED, "%s cannot build the kernels: %s", device->name,
       log ? log : "");
  free(log);
  return OAR_DEVICE_UNSUPPORTED;
}

static oar_device_status build(const oar_device *device, oar_device_program *program,
                               oar_device_error *error) {
  const char *source = program->image.module;
  /* OpenCL would take a size of 0 to mean that the text ends in a zero. */
  if (program->image.module_size == 0)
    return fail(error, OAR_DEVICE_FAILED, "the artifact is damaged: it has no OpenCL source");
  cl_int result;
  program->built =
      clCreateProgramWithSource(device->context, 1, &source, &program->image.module_size, &result);
  TRY(outcome(result, "clCreateProgramWithSource", error));
  cl_device_fp_config floats;
  TRY(CALL(clGetDeviceInfo, device->id, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL));
  const char *options = floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
                            ? "-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt"
                            : "-cl-std=CL1.2 -w";
  result = clBuildProgram(program->built, 1, &device->id, options, NULL, NULL);
  if (result == CL_BUILD_PROGRAM_FAILURE)
    return refuse_source(device, program->built, error);
  return outcome(result, "clBuildProgram", error);
}

static oar_device_status link_kernel(const oar_device *device, cl_program built,
                                     const oar_gpu_kernel *kernel, cl_kernel *linked,
                                     oar_device_error *error) {
  cl_int result;
  *linked = clCreateKernel(built, kernel->symbol, &result);
  if (result == CL_INVALID_KERNEL_NAME)
    return fail(error, OAR_DEVICE_FAILED, "the code lacks the kernel '%s'", kernel->symbol);
  TRY(outcome(result, "clCreateKernel", error));
  size_t threads;
  cl_ulong bytes;
  TRY(CALL(clGetKernelWorkGroupInfo, *linked, device->id, CL_KERNEL_WORK_GROUP_SIZE, sizeof threads,
           &threads, NULL));
  TRY(CALL(clGetDeviceInfo, device->id, CL_DEVICE_LOCAL_MEM_SIZE, sizeof bytes, &bytes, NULL));
  if (kernel->threads > threads || kernel->shared_bytes > bytes)
    return fail(error, OAR_DEVICE_UNSUPPORTED,
                "the kernel '%.100s' needs %zu threads and %zu bytes of local memory, but %s gives "
                "a work-group %zu and %zu",
                kernel->symbol, kernel->threads, kernel->shared_bytes, device->name, threads,
                (size_t)bytes);
  return OAR_DEVICE_OK;
}

static oar_device_status load(const oar_device *device, const oar_device_code *code,
                              oar_device_program *program, oar_device_error *error) {
  TRY(oar_gpu_read_image(code, &program->image, error));
  if (code->symbol_count > 0)
    TRY(build(device, program, error));
  for (size_t i = 0; i < code->symbol_count; ++i)
    TRY(link_kernel(device, program->built, &program->image.kernels[i], &program->kernels[i],
                    error));
  return OAR_DEVICE_OK;
}

oar_device_status opencl_load_program(oar_device *device, const oar_device_code *code,
                                      oar_device_program **program, oar_device_error *error) {
  if (strcmp(code->architecture, "CL1.2") != 0 || code->feature_count > 0)
    return fail(error, OAR_DEVICE_UNSUPPORTED,
                "the code needs '%.100s', but this library builds only plain CL1.2",
                code->feature_count > 0 ? code->features[0] : code->architecture);
  if (!(*program = calloc(1, sizeof **program + code->symbol_count * sizeof(cl_kernel))))
    return outcome(CL_OUT_OF_HOST_MEMORY, "calloc", error);
  (*program)->kernel_count = code->symbol_count;
  pthread_mutex_init(&(*program)->launching, NULL);
  oar_device_status status = load(device, code, *program, error);
  if (status != OAR_DEVICE_OK)
    opencl_unload_program(device, *program);
  return status;
}

void opencl_unload_program(oar_device *device, oar_device_program *program) {
  (void)device;
  for (size_t i = 0; i < program->kernel_count && program->kernels[i]; ++i)
    clReleaseKernel(program->kernels[i]);
  if (program->built)
    clReleaseProgram(program->built);
  pthread_mutex_destroy(&program->launching);
  oar_gpu_free_image(&program->image);
  free(program);
}
