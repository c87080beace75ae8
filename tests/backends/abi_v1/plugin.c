/* A plug-in for version 1.0 of the header, whose copy beside this file never changes.
 * Its one kernel adds the device's number, plus one, to each byte. FAULT is a statement that
 * spoils the table. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "oarlock_device.h"

#ifndef FAULT
#define FAULT
#endif

struct oar_device {
  int32_t index;
};

struct oar_device_queue {
  int32_t index;
};

/* Shows that the library was loaded at all. */
__attribute__((constructor)) static void leave_trace(void) {
  const char *path = getenv("PLUGIN_TRACE");
  if (path)
    fclose(fopen(path, "w"));
}

static char *address(const oar_device_buffer *buffer) {
  return (char *)buffer->memory + buffer->offset;
}

static oar_device_status open_device(const oar_device_options *options, oar_device **device,
                                     oar_device_error *error) {
  if (options->index > 2) {
    strcpy(error->message, "the machine has three chips");
    return OAR_DEVICE_UNSUPPORTED;
  }
  *device = malloc(sizeof **device);
  (*device)->index = options->index;
  return OAR_DEVICE_OK;
}

static void close_device(oar_device *device) { free(device); }

static oar_device_status load_program(oar_device *device, const oar_device_code *code,
                                      oar_device_program **program, oar_device_error *error) {
  *program = malloc(1);
  bool is_known = code->size == 4 && memcmp(code->data, "code", 4) == 0 &&
                  code->symbol_count == 1 && strcmp(code->symbols[0], "increase") == 0 &&
                  code->feature_count == 0 && strcmp(code->architecture, "first") == 0;
  strcpy(error->message, "the code is unknown");
  return is_known ? OAR_DEVICE_OK : OAR_DEVICE_FAILED;
}

static void unload_program(oar_device *device, oar_device_program *program) { free(program); }

static oar_device_status allocate(oar_device *device, size_t size, void **memory,
                                  oar_device_error *error) {
  return posix_memalign(memory, 64, size) ? OAR_DEVICE_OUT_OF_MEMORY : OAR_DEVICE_OK;
}

static void deallocate(oar_device *device, void *memory) { free(memory); }

static oar_device_status create_queue(oar_device *device, oar_device_queue **queue,
                                      oar_device_error *error) {
  *queue = malloc(sizeof **queue);
  (*queue)->index = device->index;
  return OAR_DEVICE_OK;
}

static void destroy_queue(oar_device_queue *queue) { free(queue); }

static oar_device_status launch(oar_device_queue *queue, const oar_device_launch *launch,
                                oar_device_error *error) {
  for (int64_t i = 0; i < launch->work; ++i)
    address(&launch->buffers[1])[i] =
        (char)(address(&launch->buffers[0])[i] + queue->index + launch->scalars[0]);
  return OAR_DEVICE_OK;
}

static oar_device_status timed_launch(oar_device_queue *queue, const oar_device_launch *timed,
                                      double *seconds, oar_device_error *error) {
  *seconds = 0.25;
  return launch(queue, timed, error);
}

static oar_device_status upload(oar_device_queue *queue, const void *source,
                                const oar_device_buffer *destination, oar_device_error *error) {
  memmove(address(destination), source, destination->size);
  return OAR_DEVICE_OK;
}

static oar_device_status copy(oar_device_queue *queue, const oar_device_buffer *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  return upload(queue, address(source), destination, error);
}

static oar_device_status download(oar_device_queue *queue, const oar_device_buffer *source,
                                  void *destination, oar_device_error *error) {
  memcpy(destination, address(source), source->size);
  return OAR_DEVICE_OK;
}

static oar_device_status synchronize(oar_device_queue *queue, oar_device_fault *fault,
                                     oar_device_error *error) {
  *fault = (oar_device_fault){0};
  return OAR_DEVICE_OK;
}

const oar_device_api *oar_device_plugin(void) {
  static oar_device_timing timing = {{sizeof timing, OAR_DEVICE_EXTENSION_TIMING, NULL},
                                     timed_launch};
  static oar_device_api api = {
      .struct_size = sizeof api,
      .abi_major = OAR_DEVICE_ABI_MAJOR,
      .abi_minor = OAR_DEVICE_ABI_MINOR,
      .extensions = &timing.extension,
      .name = "old",
      .flags = OAR_DEVICE_IS_NUMBERED,
      .open = open_device,
      .close = close_device,
      .load_program = load_program,
      .unload_program = unload_program,
      .allocate = allocate,
      .deallocate = deallocate,
      .create_queue = create_queue,
      .destroy_queue = destroy_queue,
      .launch = launch,
      .copy = copy,
      .upload = upload,
      .download = download,
      .synchronize = synchronize,
  };
  FAULT;
  return &api;
}
