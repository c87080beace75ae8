/* Runs CPU kernels in memory of its own, and does nothing until it is synchronized. */

#include <stdlib.h>
#include <string.h>

#include "cpu/program.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

enum { MOST = 64 };

/* Uploads, downloads and live allocations, for the tests to read. */
__attribute__((visibility("default"))) int64_t lazy_counts[3];

typedef struct command {
  oar_cpu_kernel *kernel;
  /* Without a kernel, a copy of `work` bytes from the first to the second. */
  void *buffers[MOST];
  int64_t scalars[MOST];
  int64_t work;
  size_t scratch_bytes;
} command;

struct oar_device_queue {
  command *commands;
  size_t count;
};

static void *flip(const void *pointer) { return (void *)~(uintptr_t)pointer; }

static void *address(const oar_device_buffer *buffer) {
  return (char *)flip(buffer->memory) + buffer->offset;
}

static oar_device_status push(oar_device_queue *queue, command next) {
  queue->commands = realloc(queue->commands, (queue->count + 1) * sizeof next);
  queue->commands[queue->count++] = next;
  return OAR_DEVICE_OK;
}

static oar_device_status open_device(const oar_device_options *options, oar_device **device,
                                     oar_device_error *error) {
  *device = NULL;
  return OAR_DEVICE_OK;
}

static void close_device(oar_device *device) {}

static oar_device_status allocate(oar_device *device, size_t size, void **memory,
                                  oar_device_error *error) {
  if (posix_memalign(memory, 64, size) != 0)
    abort();
  *memory = flip(memset(*memory, 0xff, size));
  ++lazy_counts[2];
  return OAR_DEVICE_OK;
}

static void deallocate(oar_device *device, void *memory) {
  free(flip(memory));
  --lazy_counts[2];
}

static oar_device_status create_queue(oar_device *device, oar_device_queue **queue,
                                      oar_device_error *error) {
  *queue = calloc(1, sizeof **queue);
  return OAR_DEVICE_OK;
}

static void destroy_queue(oar_device_queue *queue) {
  free(queue->commands);
  free(queue);
}

static oar_device_status launch(oar_device_queue *queue, const oar_device_launch *launch,
                                oar_device_error *error) {
  command next = {.kernel = launch->program->kernels[launch->kernel],
                  .work = launch->work,
                  .scratch_bytes = launch->scratch_bytes};
  if (launch->buffer_count > MOST || launch->scalar_count > MOST)
    abort();
  for (size_t i = 0; i < launch->buffer_count; ++i)
    next.buffers[i] = address(&launch->buffers[i]);
  memcpy(next.scalars, launch->scalars, launch->scalar_count * sizeof(int64_t));
  return push(queue, next);
}

static oar_device_status copy(oar_device_queue *queue, const oar_device_buffer *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  return push(queue, (command){.buffers = {address(source), address(destination)},
                               .work = (int64_t)source->size});
}

static oar_device_status upload(oar_device_queue *queue, const void *source,
                                const oar_device_buffer *destination, oar_device_error *error) {
  ++lazy_counts[0];
  return copy(queue, &(oar_device_buffer){flip(source), 0, destination->size}, destination, error);
}

static oar_device_status download(oar_device_queue *queue, const oar_device_buffer *source,
                                  void *destination, oar_device_error *error) {
  ++lazy_counts[1];
  return copy(queue, source, &(oar_device_buffer){flip(destination), 0, source->size}, error);
}

static oar_device_status synchronize(oar_device_queue *queue, oar_device_fault *fault,
                                     oar_device_error *error) {
  int64_t words[3] = {0};
  for (const command *next = queue->commands; next < queue->commands + queue->count; ++next) {
    void *scratch = aligned_alloc(64, (next->scratch_bytes / 64 + 1) * 64);
    if (next->kernel)
      next->kernel(next->buffers, next->scalars, 0, next->work, scratch, words);
    else
      memmove(next->buffers[1], next->buffers[0], (size_t)next->work);
    free(scratch);
  }
  queue->count = 0;
  *fault = (oar_device_fault){words[0], words[1], words[2]};
  return OAR_DEVICE_OK;
}

const oar_device_api *oar_device_plugin(void) {
  static const oar_device_api API = {.struct_size = sizeof API,
                                     .abi_major = OAR_DEVICE_ABI_MAJOR,
                                     .name = "lazy",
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
  return &API;
}
