/* An NVIDIA GPU as a device: its table, and the extensions that it builds on a queue. */

#include "device.h"

#include "communicator.h"
#include "program.h"
#include "queue.h"

static oar_device_status time_launch(oar_device_queue *queue, const oar_device_launch *timed,
                                     double *seconds, oar_device_error *error) {
  OAR_DEVICE_TRY(oar_cuda_flush(queue, error));
  OAR_DEVICE_TRY(oar_cuda_prepare_for_kernels(queue, error));
  OAR_DEVICE_TRY(oar_cuda_enqueue_launch(queue, timed, error));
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

static oar_device_status branch_off(oar_device_queue *queue, const oar_device_host_copy *copy,
                                    oar_device_error *error) {
  OAR_DEVICE_TRY(oar_cuda_flush(queue, error));
  return oar_cuda_overlap_copy(queue->gpu, &queue->copies[copy->is_upload], queue->stream, copy,
                               error);
}

static oar_device_status start_copy(oar_device_queue *queue, const oar_device_host_copy *copy,
                                    oar_device_error *error) {
  OAR_CUDA_RETURN_FROM_VISIT(queue->gpu, branch_off(queue, copy, error), error);
}

static oar_device_status rejoin(oar_device_queue *queue, const oar_cuda_side_stream *side,
                                size_t ticket, oar_device_error *error) {
  OAR_DEVICE_TRY(oar_cuda_flush(queue, error));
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
  OAR_DEVICE_TRY(oar_cuda_flush(queue, error));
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
  OAR_DEVICE_TRY(oar_cuda_flush(queue, error));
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
    .copy_strided = oar_cuda_enqueue_copy_strided,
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
    .create_queue = oar_cuda_create_queue,
    .destroy_queue = oar_cuda_destroy_queue,
    .launch = oar_cuda_enqueue_launch,
    .copy = oar_cuda_enqueue_copy,
    .upload = oar_cuda_enqueue_upload,
    .download = oar_cuda_enqueue_download,
    .synchronize = oar_cuda_synchronize,
};
