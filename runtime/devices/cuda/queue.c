#include "queue.h"

#include "list.h"
#include "program.h"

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

void oar_cuda_destroy_queue(oar_device_queue *queue) {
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

oar_device_status oar_cuda_create_queue(oar_device *gpu, oar_device_queue **queue,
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
    oar_cuda_destroy_queue(*queue);
  return status;
}

static oar_device_status grow(oar_device_queue *queue, oar_cuda_block *grown, size_t size,
                              oar_device_error *error) {
  if (size <= grown->capacity)
    return OAR_DEVICE_OK;
  OAR_DEVICE_TRY(oar_device_reserve(&queue->outgrown, &queue->outgrown_capacity,
                                    queue->outgrown_count + 1, sizeof *queue->outgrown, error));
  void *memory;
  OAR_DEVICE_TRY(oar_cuda_allocate(queue->gpu, size, &memory, error));
  if (grown->memory)
    queue->outgrown[queue->outgrown_count++] = grown->memory;
  *grown = (oar_cuda_block){memory, size};
  return OAR_DEVICE_OK;
}

oar_device_status oar_cuda_enqueue_launch(oar_device_queue *queue, const oar_device_launch *launch,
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

oar_device_status oar_cuda_enqueue_copy_strided(oar_device_queue *queue,
                                                const oar_device_strided_copy *copy,
                                                oar_device_error *error) {
  return oar_cuda_append_copy(queue->gpu, &queue->copier, copy, &queue->batch, error);
}

static oar_device_status copy_apart(oar_device_queue *queue, uint64_t from, uint64_t to,
                                    size_t size, oar_device_error *error) {
  oar_device_strided_copy whole = {.struct_size = sizeof whole,
                                   .source = (void *)from,
                                   .destination = (void *)to,
                                   .element_bytes = size};
  return oar_cuda_enqueue_copy_strided(queue, &whole, error);
}

oar_device_status oar_cuda_enqueue_copy(oar_device_queue *queue, const oar_device_buffer *source,
                                        const oar_device_buffer *destination,
                                        oar_device_error *error) {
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

oar_device_status oar_cuda_prepare_for_kernels(oar_device_queue *queue, oar_device_error *error) {
  if (!queue->has_launched && !queue->error_words_are_clear)
    OAR_CUDA_TRY(queue->gpu, error, cuMemsetD8Async, (uintptr_t)queue->error_words, 0,
                 sizeof(oar_device_fault), queue->stream);
  queue->has_launched = true;
  queue->error_words_are_clear = false;
  return OAR_DEVICE_OK;
}

oar_device_status oar_cuda_flush(oar_device_queue *queue, oar_device_error *error) {
  if (queue->batch.count == 0)
    return OAR_DEVICE_OK;
  oar_device_status status = oar_cuda_prepare_for_kernels(queue, error);
  if (status == OAR_DEVICE_OK)
    status = oar_cuda_replay(queue->gpu, &queue->graphs, &queue->batch, &queue->node, queue->stream,
                             error);
  oar_cuda_truncate(&queue->batch, 0);
  return status;
}

static oar_device_status send(oar_device_queue *queue, const void *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  OAR_DEVICE_TRY(oar_cuda_flush(queue, error));
  return oar_cuda_stage_upload(&queue->staging, source, oar_gpu_address(destination),
                               destination->size, error);
}

oar_device_status oar_cuda_enqueue_upload(oar_device_queue *queue, const void *source,
                                          const oar_device_buffer *destination,
                                          oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, send(queue, source, destination, error), error);
}

static oar_device_status fetch(oar_device_queue *queue, const oar_device_buffer *source,
                               void *destination, oar_device_error *error) {
  OAR_DEVICE_TRY(oar_cuda_flush(queue, error));
  return oar_cuda_stage_download(&queue->staging, oar_gpu_address(source), destination,
                                 source->size, error);
}

oar_device_status oar_cuda_enqueue_download(oar_device_queue *queue,
                                            const oar_device_buffer *source, void *destination,
                                            oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, fetch(queue, source, destination, error), error);
}

static oar_device_status finish(oar_device_queue *queue, oar_device_fault *fault,
                                oar_device_error *error) {
  oar_device_status status = oar_cuda_flush(queue, error);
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

oar_device_status oar_cuda_synchronize(oar_device_queue *queue, oar_device_fault *fault,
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
