/* Devices, their memory, and the table of functions. */

#include "device.h"

#include <stdarg.h>

enum { MOST_PLATFORMS = 64, MOST_DEVICES = 256 };

oar_device_status fail(oar_device_error *error, oar_device_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return status;
}

oar_device_status outcome(cl_int result, const char *call, oar_device_error *error) {
  if (result == CL_SUCCESS)
    return OAR_DEVICE_OK;
  if (result == CL_OUT_OF_HOST_MEMORY || result == CL_MEM_OBJECT_ALLOCATION_FAILURE)
    return fail(error, OAR_DEVICE_OUT_OF_MEMORY, "out of memory in %s", call);
  return fail(error, OAR_DEVICE_FAILED, "%s failed with OpenCL's error %d", call, result);
}

/* Those of all platforms, in order. Returns their number. */
static cl_uint list_devices(cl_device_id ids[MOST_DEVICES]) {
  /* A driver that is still starting in one thread may show another no devices. */
  static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&listing);
  cl_platform_id platforms[MOST_PLATFORMS];
  cl_uint platform_count = 0, count = 0, found;
  clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count);
  for (cl_uint i = 0; i < platform_count && i < MOST_PLATFORMS; ++i) {
    cl_uint room = MOST_DEVICES - count;
    if (clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, room, ids + count, &found) == CL_SUCCESS)
      count += found < room ? found : room;
  }
  pthread_mutex_unlock(&listing);
  return count;
}

static oar_device_status open_device(const oar_device_options *options, oar_device **device,
                                     oar_device_error *error) {
  cl_device_id ids[MOST_DEVICES];
  cl_uint count = list_devices(ids);
  if ((cl_uint)options->index >= count)
    return fail(error, OAR_DEVICE_UNSUPPORTED, "there is no opencl:%d: OpenCL's drivers have %u %s",
                options->index, count, count ? "in all" : "devices; install one, such as PoCL");
  oar_device opened = {.id = ids[options->index]};
  TRY(CALL(clGetDeviceInfo, opened.id, CL_DEVICE_NAME, sizeof opened.name, opened.name, NULL));
  cl_int result;
  opened.context = clCreateContext(NULL, 1, &opened.id, NULL, NULL, &result);
  TRY(outcome(result, "clCreateContext", error));
  if (!(*device = malloc(sizeof opened))) {
    clReleaseContext(opened.context);
    return outcome(CL_OUT_OF_HOST_MEMORY, "malloc", error);
  }
  **device = opened;
  return OAR_DEVICE_OK;
}

static void close_device(oar_device *device) {
  clReleaseContext(device->context);
  free(device);
}

oar_device_status opencl_allocate(oar_device *device, size_t size, void **memory,
                                  oar_device_error *error) {
  cl_int result;
  *memory = clCreateBuffer(device->context, CL_MEM_READ_WRITE, size, NULL, &result);
  if (result == CL_INVALID_BUFFER_SIZE)
    return fail(error, OAR_DEVICE_OUT_OF_MEMORY, "out of memory: %s has no buffer of %zu bytes",
                device->name, size);
  return outcome(result, "clCreateBuffer", error);
}

/* OpenCL keeps a buffer until the commands that use it have finished. */
void opencl_deallocate(oar_device *device, void *memory) {
  (void)device;
  if (memory)
    clReleaseMemObject(memory);
}

const oar_device_api *oar_device_plugin(void) {
  static const oar_device_api API = {
      .struct_size = sizeof API,
      .abi_major = OAR_DEVICE_ABI_MAJOR,
      .abi_minor = OAR_DEVICE_ABI_MINOR,
      .extensions = &OPENCL_TIMING.extension,
      .name = "opencl",
      .flags = OAR_DEVICE_IS_NUMBERED,
      .open = open_device,
      .close = close_device,
      .load_program = opencl_load_program,
      .unload_program = opencl_unload_program,
      .allocate = opencl_allocate,
      .deallocate = opencl_deallocate,
      .create_queue = opencl_create_queue,
      .destroy_queue = opencl_destroy_queue,
      .launch = opencl_launch,
      .copy = opencl_copy,
      .upload = opencl_upload,
      .download = opencl_download,
      .synchronize = opencl_synchronize,
  };
  return &API;
}
