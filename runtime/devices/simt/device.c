/* A GPU played by the host's threads. A queue runs each command at once. */

#include "device.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/clock.h"
#include "cpu/cores.h"
#include "cpu/pool.h"
#include "failure.h"
#include "gpu/parameters.h"
#include "list.h"
#include "memory.h"
#include "program.h"

/* Few enough blocks that the kernels' loops over them go round in small tests too. */
enum { FEWEST_MULTIPROCESSORS = 4, BLOCKS_PER_MULTIPROCESSOR = 7 };

enum { MESSAGE_BYTES = 512 };

struct oar_device {
  int threads;
  int cores;
  int multiprocessors;
};

struct oar_device_queue {
  oar_device *device;
  oar_pool *pool;
  void *scratch;
  size_t scratch_capacity;
  /* By ticket, the copies that have started. A slot that is free has no `host`. */
  oar_device_host_copy *copies;
  size_t copy_capacity;
  alignas(64) int64_t error_words[3];

  /* The launch being run. */
  alignas(64) const oar_gpu_kernel *kernel;
  oar_simt_kernel *function;
  int64_t grid;
  int64_t seed;
  int64_t region_count;
  atomic_bool has_failed;
  char message[MESSAGE_BYTES];
  alignas(128) uint64_t words[OAR_GPU_MAX_WORDS];
  void *parameters[OAR_GPU_MAX_WORDS];
  uint64_t regions[2 * OAR_GPU_MAX_WORDS];
};

static oar_device_status open_device(const oar_device_options *options, oar_device **device,
                                     oar_device_error *error) {
  *device = malloc(sizeof **device);
  if (!*device)
    return oar_device_fail_to_allocate(error, sizeof **device);
  int cores = oar_cpu_available_cores();
  int threads = options->threads ? options->threads : cores;
  **device = (oar_device){threads, cores,
                          threads > FEWEST_MULTIPROCESSORS ? threads : FEWEST_MULTIPROCESSORS};
  return OAR_DEVICE_OK;
}

static void close_device(oar_device *device) { free(device); }

static oar_device_status create_queue(oar_device *device, oar_device_queue **queue,
                                      oar_device_error *error) {
  *queue = aligned_alloc(alignof(oar_device_queue), sizeof **queue);
  oar_pool *pool = *queue ? oar_pool_create(device->threads, device->cores) : NULL;
  if (!pool) {
    free(*queue);
    return oar_device_fail_to_allocate(error, sizeof **queue);
  }
  memset(*queue, 0, offsetof(oar_device_queue, words));
  (*queue)->device = device;
  (*queue)->pool = pool;
  return OAR_DEVICE_OK;
}

static void destroy_queue(oar_device_queue *queue) {
  oar_pool_destroy(queue->pool);
  oar_simt_deallocate(queue->device, queue->scratch);
  free(queue->copies);
  free(queue);
}

static oar_device_status reserve_scratch(oar_device_queue *queue, size_t size,
                                         oar_device_error *error) {
  if (size <= queue->scratch_capacity)
    return OAR_DEVICE_OK;
  oar_simt_deallocate(queue->device, queue->scratch);
  queue->scratch = NULL;
  queue->scratch_capacity = 0;
  OAR_DEVICE_TRY(oar_simt_allocate(queue->device, size, &queue->scratch, error));
  queue->scratch_capacity = size;
  return OAR_DEVICE_OK;
}

static void permit(oar_device_queue *queue, const void *address, size_t size) {
  uint64_t *region = &queue->regions[2 * queue->region_count++];
  region[0] = (uintptr_t)address;
  region[1] = size;
}

static void permit_buffer(oar_device_queue *queue, const oar_device_buffer *buffer) {
  if (buffer->size > 0)
    permit(queue, oar_simt_use(buffer), buffer->size);
}

static void run_blocks(void *job, int64_t first, int64_t stop, int thread) {
  (void)thread;
  oar_device_queue *queue = job;
  if (atomic_load(&queue->has_failed))
    return;
  const int64_t launch[] = {queue->grid,
                            (int64_t)queue->kernel->threads,
                            (int64_t)queue->kernel->shared_bytes,
                            first,
                            stop,
                            queue->seed,
                            queue->region_count};
  char message[MESSAGE_BYTES] = "";
  if (queue->function(queue->parameters, launch, queue->regions, message) != 0 &&
      !atomic_exchange(&queue->has_failed, true))
    memcpy(queue->message, message, sizeof message);
}

static oar_device_status launch(oar_device_queue *queue, const oar_device_launch *launch,
                                oar_device_error *error) {
  const oar_gpu_kernel *kernel = &launch->program->image.kernels[launch->kernel];
  OAR_DEVICE_TRY(reserve_scratch(queue, launch->scratch_bytes, error));
  oar_gpu_workspace workspace = {(uintptr_t)queue->scratch, (uintptr_t)queue->error_words};
  OAR_DEVICE_TRY(oar_gpu_fill_parameters(kernel, launch, workspace, queue->words, error));
  oar_gpu_point_to_parameters(kernel, queue->words, queue->parameters);

  queue->region_count = 0;
  for (size_t i = 0; i < launch->buffer_count; ++i)
    permit_buffer(queue, &launch->buffers[i]);
  permit_buffer(queue, &(oar_device_buffer){queue->scratch, 0, launch->scratch_bytes});
  permit(queue, queue->error_words, sizeof queue->error_words);

  int64_t multiprocessors = queue->device->multiprocessors;
  queue->kernel = kernel;
  queue->function = launch->program->functions[launch->kernel];
  queue->grid = oar_gpu_grid(kernel, launch->work, multiprocessors,
                             multiprocessors * BLOCKS_PER_MULTIPROCESSOR);
  /* A count, so that a failure comes back when the calls are made again. */
  queue->seed += 1;
  oar_pool_run(queue->pool, run_blocks, queue, queue->grid, 1);
  if (atomic_exchange(&queue->has_failed, false))
    return oar_device_fail(error, OAR_DEVICE_FAILED, "the kernel '%.100s' failed: %.*s",
                           kernel->symbol, MESSAGE_BYTES, queue->message);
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
  (void)queue, (void)error;
  memmove(oar_simt_overwrite(destination), source, destination->size);
  return OAR_DEVICE_OK;
}

static oar_device_status copy(oar_device_queue *queue, const oar_device_buffer *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  return upload(queue, oar_simt_use(source), destination, error);
}

static oar_device_status download(oar_device_queue *queue, const oar_device_buffer *source,
                                  void *destination, oar_device_error *error) {
  (void)queue, (void)error;
  memcpy(destination, oar_simt_use(source), source->size);
  return OAR_DEVICE_OK;
}

static oar_device_status allocate_on_host(oar_device *device, size_t size, void **memory,
                                          oar_device_error *error) {
  (void)device;
  return posix_memalign(memory, 64, size) == 0 ? OAR_DEVICE_OK
                                               : oar_device_fail_to_allocate(error, size);
}

static void deallocate_on_host(oar_device *device, void *memory) {
  (void)device;
  free(memory);
}

/* The destination is spoiled as early as a GPU may write it, and filled as late. */
static oar_device_status start_copy(oar_device_queue *queue, const oar_device_host_copy *started,
                                    oar_device_error *error) {
  OAR_DEVICE_TRY(oar_device_reserve(&queue->copies, &queue->copy_capacity, started->ticket + 1,
                                    sizeof *queue->copies, error));
  queue->copies[started->ticket] = *started;
  memset(started->is_upload ? oar_simt_overwrite(&started->buffer) : started->host, 0xFF,
         started->buffer.size);
  return OAR_DEVICE_OK;
}

static void complete_copy(oar_device_queue *queue, size_t ticket) {
  oar_device_host_copy *started = &queue->copies[ticket];
  if (started->host && started->is_upload)
    upload(queue, started->host, &started->buffer, NULL);
  else if (started->host)
    download(queue, &started->buffer, started->host, NULL);
  started->host = NULL;
}

static oar_device_status wait_for_copy(oar_device_queue *queue, const oar_device_host_copy *awaited,
                                       oar_device_error *error) {
  (void)error;
  if (awaited->ticket < queue->copy_capacity)
    complete_copy(queue, awaited->ticket);
  return OAR_DEVICE_OK;
}

static oar_device_status synchronize(oar_device_queue *queue, oar_device_fault *fault,
                                     oar_device_error *error) {
  (void)error;
  for (size_t ticket = 0; ticket < queue->copy_capacity; ++ticket)
    complete_copy(queue, ticket);
  oar_pool_rest(queue->pool);
  *fault = (oar_device_fault){queue->error_words[0], queue->error_words[1], queue->error_words[2]};
  memset(queue->error_words, 0, sizeof queue->error_words);
  return OAR_DEVICE_OK;
}

static const oar_device_host_copies HOST_COPIES = {
    .extension = {.struct_size = sizeof HOST_COPIES, .type = OAR_DEVICE_EXTENSION_HOST_COPIES},
    .allocate_on_host = allocate_on_host,
    .deallocate_on_host = deallocate_on_host,
    .start = start_copy,
    .wait = wait_for_copy,
};

static const oar_device_memory MEMORY = {
    .extension = {.struct_size = sizeof MEMORY,
                  .type = OAR_DEVICE_EXTENSION_MEMORY,
                  .next = &HOST_COPIES.extension},
    .page_bytes = 1,
    .free_bytes = oar_simt_free_bytes,
};

static const oar_device_timing TIMING = {
    .extension = {.struct_size = sizeof TIMING,
                  .type = OAR_DEVICE_EXTENSION_TIMING,
                  .next = &MEMORY.extension},
    .timed_launch = timed_launch,
};

const oar_device_api oar_simt_device = {
    .struct_size = sizeof oar_simt_device,
    .abi_major = OAR_DEVICE_ABI_MAJOR,
    .abi_minor = OAR_DEVICE_ABI_MINOR,
    .extensions = &TIMING.extension,
    .name = "simt",
    .open = open_device,
    .close = close_device,
    .load_program = oar_simt_load_program,
    .unload_program = oar_simt_unload_program,
    .allocate = oar_simt_allocate,
    .deallocate = oar_simt_deallocate,
    .create_queue = create_queue,
    .destroy_queue = destroy_queue,
    .launch = launch,
    .copy = copy,
    .upload = upload,
    .download = download,
    .synchronize = synchronize,
};
