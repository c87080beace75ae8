/* An NVIDIA GPU as a device. A queue is a stream. It only notes launches and copies, and runs them
 * as one graph when a transfer, a collective or `synchronize` follows. */

#include "device.h"

#include "communicator.h"
#include "copier.h"
#include "graphs.h"
#include "list.h"
#include "program.h"
#include "side_stream.h"
#include "staging.h"
#include "stopwatch.h"

typedef struct block {
  void *memory;
  size_t capacity;
} block;

struct oar_device_queue {
  oar_device *gpu;
  CUstream stream;
  oar_cuda_batch batch;
  oar_cuda_graphs graphs;
  oar_cuda_staging staging;
  oar_cuda_copier copier;
  oar_cuda_stopwatch stopwatch;
  oar_cuda_side_stream side;
  /* For downloads and for uploads, which the bus carries at the same time. */
  oar_cuda_side_stream copies[2];

  block scratch;
  /* Where a copy whose sides overlap stops on its way. */
  block stopover;
  /* Blocks that have been outgrown, but that earlier launches of this call still use. */
  void **outgrown;
  size_t outgrown_count;
  size_t outgrown_capacity;

  void *error_words;
  bool error_words_are_clear;
  bool has_launched;

  CUevent application_work;
  bool follows_application;

  oar_cuda_node node;
};

static void release_outgrown(oar_device_queue *queue) {
  while (queue->outgrown_count > 0)
    oar_cuda_deallocate(queue->gpu, queue->outgrown[--queue->outgrown_count]);
}

static void release_on_gpu(oar_device_queue *queue) {
  oar_device *gpu = queue->gpu;
  if (queue->stream)
    gpu->cuStreamSynchronize(queue->stream);
  oar_cuda_destroy_side_stream(gpu, &queue->side);
  for (size_t i = 0; i < OAR_COUNT(queue->copies); ++i)
    oar_cuda_destroy_side_stream(gpu, &queue->copies[i]);
  oar_cuda_destroy_graphs(gpu, &queue->graphs);
  oar_cuda_destroy_staging(gpu, &queue->staging);
  oar_cuda_destroy_copier(gpu, &queue->copier);
  oar_cuda_destroy_stopwatch(gpu, &queue->stopwatch);
  release_outgrown(queue);
  void *allocations[] = {queue->scratch.memory, queue->stopover.memory, queue->error_words};
  for (size_t i = 0; i < OAR_COUNT(allocations); ++i)
    if (allocations[i])
      oar_cuda_deallocate(gpu, allocations[i]);
  if (queue->application_work)
    gpu->cuEventDestroy(queue->application_work);
  if (queue->stream)
    gpu->cuStreamDestroy(queue->stream);
}

static void destroy_queue(oar_device_queue *queue) {
  /* Without the context the driver refuses each call, but the host's memory is still freed. */
  oar_cuda_visit visit;
  bool has_entered = oar_cuda_enter(queue->gpu, &visit, &(oar_device_error){0}) == OAR_DEVICE_OK;
  release_on_gpu(queue);
  if (has_entered)
    oar_cuda_leave(queue->gpu, &visit, OAR_DEVICE_OK);
  oar_cuda_free_batch(&queue->batch);
  free(queue->outgrown);
  free(queue);
}

static oar_device_status create_on_gpu(oar_device_queue *queue, oar_device_error *error) {
  oar_device *gpu = queue->gpu;
  CUstream stream;
  OAR_CUDA_TRY(gpu, error, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  queue->stream = stream;
  CUevent event;
  OAR_CUDA_TRY(gpu, error, cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  queue->application_work = event;
  OAR_DEVICE_TRY(oar_cuda_allocate(gpu, sizeof(oar_device_fault), &queue->error_words, error));
  return oar_cuda_create_staging(gpu, stream, &queue->staging, error);
}

static oar_device_status create_queue(oar_device *gpu, oar_device_queue **queue,
                                      oar_device_error *error) {
  *queue = aligned_alloc(alignof(oar_device_queue), sizeof **queue);
  if (!*queue)
    return oar_device_fail_to_allocate(error, sizeof **queue);
  memset(*queue, 0, offsetof(oar_device_queue, node));
  (*queue)->gpu = gpu;
  oar_cuda_visit visit;
  oar_device_status status = oar_cuda_enter(gpu, &visit, error);
  if (status == OAR_DEVICE_OK)
    status = oar_cuda_leave(gpu, &visit, create_on_gpu(*queue, error));
  if (status != OAR_DEVICE_OK)
    destroy_queue(*queue);
  return status;
}

static oar_device_status grow(oar_device_queue *queue, block *grown, size_t size,
                              oar_device_error *error) {
  if (size <= grown->capacity)
    return OAR_DEVICE_OK;
  OAR_DEVICE_TRY(oar_device_reserve(&queue->outgrown, &queue->outgrown_capacity,
                                    queue->outgrown_count + 1, sizeof *queue->outgrown, error));
  void *memory;
  OAR_DEVICE_TRY(oar_cuda_allocate(queue->gpu, size, &memory, error));
  if (grown->memory)
    queue->outgrown[queue->outgrown_count++] = grown->memory;
  *grown = (block){memory, size};
  return OAR_DEVICE_OK;
}

static oar_device_status launch(oar_device_queue *queue, const oar_device_launch *launch,
                                oar_device_error *error) {
  const oar_gpu_kernel *kernel = &launch->program->image.kernels[launch->kernel];
  OAR_DEVICE_TRY(grow(queue, &queue->scratch, launch->scratch_bytes, error));
  int64_t grid =
      oar_gpu_grid(kernel, launch->work, queue->gpu->multiprocessors, queue->gpu->largest_grid);
  uint64_t *words;
  OAR_DEVICE_TRY(oar_cuda_append(&queue->batch, kernel, launch->program->functions[launch->kernel],
                                 grid, &words, error));
  /* A kernel that has no use for scratch need not be updated when that moves. */
  oar_gpu_workspace workspace = {launch->scratch_bytes > 0 ? (uintptr_t)queue->scratch.memory : 0,
                                 (uintptr_t)queue->error_words};
  oar_device_status status = oar_gpu_fill_parameters(kernel, launch, workspace, words, error);
  if (status != OAR_DEVICE_OK)
    oar_cuda_truncate(&queue->batch, queue->batch.count - 1);
  return status;
}

static oar_device_status copy_strided(oar_device_queue *queue, const oar_device_strided_copy *copy,
                                      oar_device_error *error) {
  return oar_cuda_append_copy(queue->gpu, &queue->copier, copy, &queue->batch, error);
}

static oar_device_status copy_apart(oar_device_queue *queue, uint64_t from, uint64_t to,
                                    size_t size, oar_device_error *error) {
  oar_device_strided_copy whole = {.struct_size = sizeof whole,
                                   .source = (void *)from,
                                   .destination = (void *)to,
                                   .element_bytes = size};
  return copy_strided(queue, &whole, error);
}

static oar_device_status copy(oar_device_queue *queue, const oar_device_buffer *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  uint64_t from = oar_gpu_address(source), to = oar_gpu_address(destination);
  size_t size = source->size;
  if (from == to)
    return OAR_DEVICE_OK;
  if (from + size <= to || to + size <= from)
    return copy_apart(queue, from, to, size, error);
  OAR_DEVICE_TRY(grow(queue, &queue->stopover, size, error));
  OAR_DEVICE_TRY(copy_apart(queue, from, (uintptr_t)queue->stopover.memory, size, error));
  return copy_apart(queue, (uintptr_t)queue->stopover.memory, to, size, error);
}

static oar_device_status prepare_for_kernels(oar_device_queue *queue, oar_device_error *error) {
  if (!queue->has_launched && !queue->error_words_are_clear)
    OAR_CUDA_TRY(queue->gpu, error, cuMemsetD8Async, (uintptr_t)queue->error_words, 0,
                 sizeof(oar_device_fault), queue->stream);
  queue->has_launched = true;
  queue->error_words_are_clear = false;
  return OAR_DEVICE_OK;
}

static oar_device_status flush(oar_device_queue *queue, oar_device_error *error) {
  if (queue->batch.count == 0)
    return OAR_DEVICE_OK;
  oar_device_status status = prepare_for_kernels(queue, error);
  if (status == OAR_DEVICE_OK)
    status = oar_cuda_replay(queue->gpu, &queue->graphs, &queue->batch, &queue->node, queue->stream,
                             error);
  oar_cuda_truncate(&queue->batch, 0);
  return status;
}

static oar_device_status time_launch(oar_device_queue *queue, const oar_device_launch *timed,
                                     double *seconds, oar_device_error *error) {
  OAR_DEVICE_TRY(flush(queue, error));
  OAR_DEVICE_TRY(prepare_for_kernels(queue, error));
  OAR_DEVICE_TRY(launch(queue, timed, error));
  oar_device_status status = oar_cuda_describe(queue->gpu, &queue->batch, 0, &queue->node, error);
  if (status == OAR_DEVICE_OK)
    status = oar_cuda_time(queue->gpu, &queue->stopwatch, &queue->node.description, queue->stream,
                           seconds, error);
  oar_cuda_truncate(&queue->batch, 0);
  return status;
}

static oar_device_status timed_launch(oar_device_queue *queue, const oar_device_launch *timed,
                                      double *seconds, oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, time_launch(queue, timed, seconds, error), error);
}

static oar_device_status send(oar_device_queue *queue, const void *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  OAR_DEVICE_TRY(flush(queue, error));
  return oar_cuda_stage_upload(&queue->staging, source, oar_gpu_address(destination),
                               destination->size, error);
}

static oar_device_status upload(oar_device_queue *queue, const void *source,
                                const oar_device_buffer *destination, oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, send(queue, source, destination, error), error);
}

static oar_device_status fetch(oar_device_queue *queue, const oar_device_buffer *source,
                               void *destination, oar_device_error *error) {
  OAR_DEVICE_TRY(flush(queue, error));
  return oar_cuda_stage_download(&queue->staging, oar_gpu_address(source), destination,
                                 source->size, error);
}

static oar_device_status download(oar_device_queue *queue, const oar_device_buffer *source,
                                  void *destination, oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, fetch(queue, source, destination, error), error);
}

static oar_device_status branch_off(oar_device_queue *queue, const oar_device_host_copy *copy,
                                    oar_device_error *error) {
  OAR_DEVICE_TRY(flush(queue, error));
  return oar_cuda_overlap_copy(queue->gpu, &queue->copies[copy->is_upload], queue->stream, copy,
                               error);
}

static oar_device_status start_copy(oar_device_queue *queue, const oar_device_host_copy *copy,
                                    oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, branch_off(queue, copy, error), error);
}

static oar_device_status rejoin(oar_device_queue *queue, const oar_cuda_side_stream *side,
                                size_t ticket, oar_device_error *error) {
  OAR_DEVICE_TRY(flush(queue, error));
  if (ticket >= side->event_count)
    return OAR_DEVICE_OK;
  return OAR_CUDA_CALL(queue->gpu, error, cuStreamWaitEvent, queue->stream, side->events[ticket],
                       0);
}

static oar_device_status wait_for_copy(oar_device_queue *queue, const oar_device_host_copy *copy,
                                       oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(
      queue->gpu, rejoin(queue, &queue->copies[copy->is_upload], copy->ticket, error), error);
}

static oar_device_status finish(oar_device_queue *queue, oar_device_fault *fault,
                                oar_device_error *error) {
  oar_device_status status = flush(queue, error);
  for (size_t i = 0; i < OAR_COUNT(queue->copies); ++i) {
    CUstream stream = queue->copies[i].stream;
    CUresult result = stream ? queue->gpu->cuStreamSynchronize(stream) : CUDA_SUCCESS;
    if (status == OAR_DEVICE_OK)
      status = oar_cuda_outcome(queue->gpu, result, "cuStreamSynchronize", error);
  }
  if (status == OAR_DEVICE_OK && queue->has_launched)
    status = fetch(queue, &(oar_device_buffer){queue->error_words, 0, sizeof *fault}, fault, error);
  /* Even after a failure, nothing may be left running on the caller's memory. */
  if (status != OAR_DEVICE_OK) {
    oar_cuda_finish_staging(&queue->staging, &(oar_device_error){0});
    return status;
  }
  OAR_DEVICE_TRY(oar_cuda_finish_staging(&queue->staging, error));
  if (queue->has_launched)
    queue->error_words_are_clear = fault->code == 0;
  release_outgrown(queue);
  return oar_cuda_read_laps(queue->gpu, &queue->stopwatch, error);
}

static oar_device_status synchronize(oar_device_queue *queue, oar_device_fault *fault,
                                     oar_device_error *error) {
  *fault = (oar_device_fault){0};
  oar_cuda_visit visit;
  oar_device_status status = oar_cuda_enter(queue->gpu, &visit, error);
  if (status == OAR_DEVICE_OK)
    status = oar_cuda_leave(queue->gpu, &visit, finish(queue, fault, error));
  else
    oar_cuda_abandon_staging(&queue->staging);
  oar_cuda_truncate(&queue->batch, 0);
  queue->stopwatch.count = 0;
  queue->has_launched = queue->follows_application = false;
  return status;
}

static oar_device_status check_address(const oar_device *gpu, uintptr_t address,
                                       oar_device_error *error) {
  unsigned type = 0;
  int index = 0;
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void *values[] = {&type, &index};
  OAR_CUDA_TRY(gpu, error, cuPointerGetAttributes, OAR_COUNT(values), attributes, values, address);
  if (type != CU_MEMORYTYPE_DEVICE)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED, "does not lie in the memory of a GPU");
  if (index != gpu->index)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                           "is on cuda:%d, but the model is on cuda:%d; move it, or load the model "
                           "with the device 'cuda:%d'",
                           index, gpu->index, index);
  return OAR_DEVICE_OK;
}

static oar_device_status admit(oar_device_queue *queue, uintptr_t address, size_t size,
                               oar_device_error *error) {
  const oar_device *gpu = queue->gpu;
  OAR_DEVICE_TRY(check_address(gpu, address, error));
  OAR_DEVICE_TRY(check_address(gpu, address + size - 1, error));
  if (!queue->follows_application) {
    OAR_CUDA_TRY(gpu, error, cuEventRecord, queue->application_work, OAR_CUDA_LEGACY_STREAM);
    OAR_CUDA_TRY(gpu, error, cuStreamWaitEvent, queue->stream, queue->application_work, 0);
    queue->follows_application = true;
  }
  return OAR_DEVICE_OK;
}

static oar_device_status borrow(oar_device_queue *queue, const void *address, size_t size,
                                oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, admit(queue, (uintptr_t)address, size, error), error);
}

static oar_device_status communicate(oar_device_queue *queue,
                                     const oar_device_collective *collective,
                                     oar_device_error *error) {
  OAR_DEVICE_TRY(flush(queue, error));
  if (collective->ticket == 0)
    return oar_nccl_enqueue(collective, queue->stream, error);
  return oar_cuda_overlap(queue->gpu, &queue->side, queue->stream, collective, error);
}

static oar_device_status submit(oar_device_queue *queue, const oar_device_collective *collective,
                                oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, communicate(queue, collective, error), error);
}

static oar_device_status wait_for(oar_device_queue *queue, size_t ticket, oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, rejoin(queue, &queue->side, ticket, error), error);
}

static oar_device_status look(oar_device_queue *queue, bool *is_idle, oar_device_error *error) {
  OAR_DEVICE_TRY(flush(queue, error));
  CUresult result = queue->gpu->cuStreamQuery(queue->stream);
  if (result == CUDA_SUCCESS && queue->side.stream)
    result = queue->gpu->cuStreamQuery(queue->side.stream);
  *is_idle = result == CUDA_SUCCESS;
  return result == CUDA_ERROR_NOT_READY
             ? OAR_DEVICE_OK
             : oar_cuda_outcome(queue->gpu, result, "cuStreamQuery", error);
}

static oar_device_status query(oar_device_queue *queue, bool *is_idle, oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, look(queue, is_idle, error), error);
}

static const oar_device_host_copies HOST_COPIES = {
    .extension = {.struct_size = sizeof HOST_COPIES, .type = OAR_DEVICE_EXTENSION_HOST_COPIES},
    .allocate_on_host = oar_cuda_allocate_pinned,
    .deallocate_on_host = oar_cuda_deallocate_pinned,
    .start = start_copy,
    .wait = wait_for_copy,
};

static const oar_device_memory MEMORY = {
    .extension = {.struct_size = sizeof MEMORY,
                  .type = OAR_DEVICE_EXTENSION_MEMORY,
                  .next = &HOST_COPIES.extension},
    .page_bytes = 2 << 20,
    .free_bytes = oar_cuda_free_bytes,
};

static const oar_device_collectives COLLECTIVES = {
    .extension = {.struct_size = sizeof COLLECTIVES,
                  .type = OAR_DEVICE_EXTENSION_COLLECTIVES,
                  .next = &MEMORY.extension},
    .prepare = oar_nccl_prepare,
    .get_unique_id = oar_nccl_get_unique_id,
    .create_communicator = oar_nccl_create,
    .check_communicator = oar_nccl_check,
    .abort_communicator = oar_nccl_abort,
    .destroy_communicator = oar_nccl_destroy,
    .can_reduce = oar_nccl_can_reduce,
    .submit = submit,
    .wait = wait_for,
    .query = query,
};

static const oar_device_borrowing BORROWING = {
    .extension = {.struct_size = sizeof BORROWING,
                  .type = OAR_DEVICE_EXTENSION_BORROWING,
                  .next = &COLLECTIVES.extension},
    .alignment = 16,
    .borrow = borrow,
    .copy_strided = copy_strided,
};

static const oar_device_timing TIMING = {
    .extension = {.struct_size = sizeof TIMING,
                  .type = OAR_DEVICE_EXTENSION_TIMING,
                  .next = &BORROWING.extension},
    .timed_launch = timed_launch,
};

const oar_device_api oar_cuda_device = {
    .struct_size = sizeof oar_cuda_device,
    .abi_major = OAR_DEVICE_ABI_MAJOR,
    .abi_minor = OAR_DEVICE_ABI_MINOR,
    .extensions = &TIMING.extension,
    .name = "cuda",
    .flags = OAR_DEVICE_IS_NUMBERED,
    .open = oar_cuda_open,
    .close = oar_cuda_close,
    .load_program = oar_cuda_load_program,
    .unload_program = oar_cuda_unload_program,
    .allocate = oar_cuda_allocate,
    .deallocate = oar_cuda_deallocate,
    .create_queue = create_queue,
    .destroy_queue = destroy_queue,
    .launch = launch,
    .copy = copy,
    .upload = upload,
    .download = download,
    .synchronize = synchronize,
};
