/* The CPU as a device. A queue runs each command at once, and skips all that follow a fault. */

#include "device.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "clock.h"
#include "cores.h"
#include "failure.h"
#include "pool.h"
#include "program.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

struct oar_device {
  int threads;
  int cores;
};

typedef struct reserve {
  void *memory;
  size_t capacity;
} reserve;

struct oar_device_queue {
  /* The launch being run. */
  alignas(CACHE_LINE) oar_cpu_kernel *kernel;
  const int64_t *scalars;
  reserve addresses;
  reserve scratch;
  size_t scratch_stride;

  alignas(CACHE_LINE) int64_t fault[3];
  oar_device *device;
  oar_pool *pool;
};

static oar_device_status open_device(const oar_device_options *options, oar_device **device,
                                     oar_device_error *error) {
  *device = malloc(sizeof **device);
  if (!*device)
    return oar_device_fail_to_allocate(error, sizeof **device);
  int cores = oar_cpu_available_cores();
  **device = (oar_device){.threads = options->threads ? options->threads : cores, .cores = cores};
  return OAR_DEVICE_OK;
}

static void close_device(oar_device *device) { free(device); }

static oar_device_status allocate(oar_device *device, size_t size, void **memory,
                                  oar_device_error *error) {
  (void)device;
  if (posix_memalign(memory, size >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, size) != 0)
    return oar_device_fail_to_allocate(error, size);
  if (size >= HUGE_PAGE)
    madvise(*memory, size / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
  return OAR_DEVICE_OK;
}

static void deallocate(oar_device *device, void *memory) {
  (void)device;
  free(memory);
}

static oar_device_status grow(reserve *block, size_t size, oar_device_error *error) {
  if (size <= block->capacity)
    return OAR_DEVICE_OK;
  void *memory;
  oar_device_status status = allocate(NULL, size, &memory, error);
  if (status == OAR_DEVICE_OK) {
    free(block->memory);
    *block = (reserve){memory, size};
  }
  return status;
}

static oar_device_status create_queue(oar_device *device, oar_device_queue **queue,
                                      oar_device_error *error) {
  *queue = aligned_alloc(alignof(oar_device_queue), sizeof **queue);
  oar_pool *pool = *queue ? oar_pool_create(device->threads, device->cores) : NULL;
  if (!pool) {
    free(*queue);
    return oar_device_fail_to_allocate(error, sizeof **queue);
  }
  **queue = (oar_device_queue){.device = device, .pool = pool};
  return OAR_DEVICE_OK;
}

static void destroy_queue(oar_device_queue *queue) {
  oar_pool_destroy(queue->pool);
  free(queue->addresses.memory);
  free(queue->scratch.memory);
  free(queue);
}

/* By integers, since empty memory may be NULL. */
static void *address(const void *memory, size_t offset) {
  return (void *)((uintptr_t)memory + offset);
}

static void run_range(void *job, int64_t begin, int64_t end, int thread) {
  oar_device_queue *queue = job;
  void *scratch = address(queue->scratch.memory, (size_t)thread * queue->scratch_stride);
  queue->kernel(queue->addresses.memory, queue->scalars, begin, end, scratch, queue->fault);
}

/* The stride only grows, so that a thread's scratch stays in its own core's cache. */
static oar_device_status reserve_scratch(oar_device_queue *queue, size_t bytes,
                                         oar_device_error *error) {
  if (bytes <= queue->scratch_stride)
    return OAR_DEVICE_OK;
  size_t stride = (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE, total;
  if (__builtin_mul_overflow(stride, (size_t)queue->device->threads, &total))
    return oar_device_fail_to_allocate(error, bytes);
  oar_device_status status = grow(&queue->scratch, total, error);
  if (status == OAR_DEVICE_OK)
    queue->scratch_stride = stride;
  return status;
}

static oar_device_status launch(oar_device_queue *queue, const oar_device_launch *launch,
                                oar_device_error *error) {
  if (queue->fault[0] != 0)
    return OAR_DEVICE_OK;
  oar_device_status status = reserve_scratch(queue, launch->scratch_bytes, error);
  if (status == OAR_DEVICE_OK)
    status = grow(&queue->addresses, launch->buffer_count * sizeof(void *), error);
  if (status != OAR_DEVICE_OK)
    return status;
  void **addresses = queue->addresses.memory;
  for (size_t i = 0; i < launch->buffer_count; ++i)
    addresses[i] = address(launch->buffers[i].memory, launch->buffers[i].offset);
  queue->kernel = launch->program->kernels[launch->kernel];
  queue->scalars = launch->scalars;
  oar_pool_run(queue->pool, run_range, queue, launch->work, launch->grain);
  return OAR_DEVICE_OK;
}

static oar_device_status timed_launch(oar_device_queue *queue, const oar_device_launch *timed,
                                      double *seconds, oar_device_error *error) {
  int64_t start = oar_cpu_nanoseconds();
  oar_device_status status = launch(queue, timed, error);
  *seconds = (double)(oar_cpu_nanoseconds() - start) * 1e-9;
  return status;
}

static oar_device_status upload(oar_device_queue *queue, const void *source,
                                const oar_device_buffer *destination, oar_device_error *error) {
  (void)error;
  if (queue->fault[0] == 0)
    memmove(address(destination->memory, destination->offset), source, destination->size);
  return OAR_DEVICE_OK;
}

static oar_device_status copy(oar_device_queue *queue, const oar_device_buffer *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  return upload(queue, address(source->memory, source->offset), destination, error);
}

static oar_device_status download(oar_device_queue *queue, const oar_device_buffer *source,
                                  void *destination, oar_device_error *error) {
  return copy(queue, source, &(oar_device_buffer){destination, 0, source->size}, error);
}

static oar_device_status synchronize(oar_device_queue *queue, oar_device_fault *fault,
                                     oar_device_error *error) {
  (void)error;
  oar_pool_rest(queue->pool);
  *fault = (oar_device_fault){queue->fault[0], queue->fault[1], queue->fault[2]};
  memset(queue->fault, 0, sizeof queue->fault);
  return OAR_DEVICE_OK;
}

static const oar_device_timing TIMING = {
    .extension = {.struct_size = sizeof TIMING, .type = OAR_DEVICE_EXTENSION_TIMING},
    .timed_launch = timed_launch,
};

const oar_device_api oar_cpu_device = {
    .struct_size = sizeof oar_cpu_device,
    .abi_major = OAR_DEVICE_ABI_MAJOR,
    .abi_minor = OAR_DEVICE_ABI_MINOR,
    .extensions = &TIMING.extension,
    .name = "cpu",
    .flags = OAR_DEVICE_USES_HOST_MEMORY,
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
    .synchronize = synchronize,
};
