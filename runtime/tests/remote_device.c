/* A plug-in that runs CPU kernels but, like an accelerator, has memory of its own: its handles are
 * not addresses, and a download lands only when the queue is synchronized. */

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/program.h"

enum { MOST = 8 };

struct oar_device {
  int allocations;
};

struct oar_device_queue {
  int64_t fault[3];
  size_t download_count;
  oar_device_buffer download_sources[MOST];
  void *download_destinations[MOST];
};

static void *flip(const void *pointer) { return (void *)~(uintptr_t)pointer; }

static void *address(const oar_device_buffer *buffer) {
  return (char *)flip(buffer->memory) + buffer->offset;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

static oar_device_status open_device(const oar_device_options *options, oar_device **device,
                                     oar_device_error *error) {
  *device = calloc(1, sizeof **device);
  return OAR_DEVICE_OK;
}

static void close_device(oar_device *device) {
  if (device->allocations != 0)
    abort();
  free(device);
}

static oar_device_status allocate(oar_device *device, size_t size, void **memory,
                                  oar_device_error *error) {
  if (size == 0 || posix_memalign(memory, 64, size) != 0)
    abort();
  *memory = flip(*memory);
  ++device->allocations;
  return OAR_DEVICE_OK;
}

static void deallocate(oar_device *device, void *memory) {
  free(flip(memory));
  --device->allocations;
}

static oar_device_status create_queue(oar_device *device, oar_device_queue **queue,
                                      oar_device_error *error) {
  *queue = calloc(1, sizeof **queue);
  return OAR_DEVICE_OK;
}

static void destroy_queue(oar_device_queue *queue) { free(queue); }

static oar_device_status launch(oar_device_queue *queue, const oar_device_launch *launch,
                                oar_device_error *error) {
  if (launch->work > 1000) {
    strcpy(error->message, "the launch is too large");
    return OAR_DEVICE_FAILED;
  }
  alignas(64) char scratch[64];
  void *buffers[MOST];
  for (size_t i = 0; i < launch->buffer_count; ++i)
    buffers[i] = address(&launch->buffers[i]);
  launch->program->kernels[launch->kernel](buffers, launch->scalars, 0, launch->work, scratch,
                                           queue->fault);
  return OAR_DEVICE_OK;
}

static oar_device_status upload(oar_device_queue *queue, const void *source,
                                const oar_device_buffer *destination, oar_device_error *error) {
  if (queue->fault[0] == 0)
    memmove(address(destination), source, destination->size);
  return OAR_DEVICE_OK;
}

static oar_device_status copy(oar_device_queue *queue, const oar_device_buffer *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  return upload(queue, address(source), destination, error);
}

static oar_device_status download(oar_device_queue *queue, const oar_device_buffer *source,
                                  void *destination, oar_device_error *error) {
  queue->download_sources[queue->download_count] = *source;
  queue->download_destinations[queue->download_count++] = destination;
  return OAR_DEVICE_OK;
}

static oar_device_status synchronize(oar_device_queue *queue, oar_device_fault *fault,
                                     oar_device_error *error) {
  for (size_t i = 0; i < queue->download_count; ++i)
    memcpy(queue->download_destinations[i], address(&queue->download_sources[i]),
           queue->download_sources[i].size);
  *fault = (oar_device_fault){queue->fault[0], queue->fault[1], queue->fault[2]};
  memset(queue, 0, sizeof *queue);
  return OAR_DEVICE_OK;
}

#ifdef NO_SYMBOL
#define oar_device_plugin misnamed_plugin
#endif

const oar_device_api *oar_device_plugin(void) {
  static const oar_device_extension FROM_THE_FUTURE = {sizeof FROM_THE_FUTURE, 1000, NULL};
  static oar_device_api api = {.struct_size = sizeof api,
                               .abi_major = OAR_DEVICE_ABI_MAJOR,
                               .abi_minor = OAR_DEVICE_ABI_MINOR + 1,
                               .extensions = &FROM_THE_FUTURE,
                               .name = "remote",
                               .open = open_device,
                               .close = close_device,
                               .load_program = oar_cpu_load_program,
                               .unload_program = oar_cpu_unload_program,
                               .allocate = allocate,
                               .deallocate = deallocate,
                               .create_queue = create_queue,
                               .destroy_queue = destroy_queue,
                               .launch = launch,
                               .copy = copy,
                               .upload = upload,
                               .download = download,
                               .synchronize = synchronize};
#ifdef NEWER_MAJOR
  api.abi_major = OAR_DEVICE_ABI_MAJOR + 1;
#endif
#ifdef SHORT_TABLE
  api.struct_size = offsetof(oar_device_api, synchronize);
#endif
  return &api;
}
