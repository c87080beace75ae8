#include "side_stream.h"

#include "communicator.h"
#include "list.h"

static oar_device_status follow(const oar_device *gpu, oar_cuda_side_stream *side, CUstream origin,
                                size_t ticket, oar_device_error *error) {
  if (!side->stream) {
    CUstream stream;
    OAR_CUDA_TRY(gpu, error, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    side->stream = stream;
  }
  OAR_DEVICE_TRY(oar_device_reserve(&side->events, &side->event_capacity, ticket + 1,
                                    sizeof *side->events, error));
  for (; side->event_count <= ticket; ++side->event_count)
    OAR_CUDA_TRY(gpu, error, cuEventCreate, &side->events[side->event_count],
                 CU_EVENT_DISABLE_TIMING);
  OAR_CUDA_TRY(gpu, error, cuEventRecord, side->events[ticket], origin);
  return OAR_CUDA_CALL(gpu, error, cuStreamWaitEvent, side->stream, side->events[ticket], 0);
}

oar_device_status oar_cuda_overlap(const oar_device *gpu, oar_cuda_side_stream *side,
                                   CUstream origin, const oar_device_collective *collective,
                                   oar_device_error *error) {
  OAR_DEVICE_TRY(follow(gpu, side, origin, collective->ticket, error));
  OAR_DEVICE_TRY(oar_nccl_enqueue(collective, side->stream, error));
  return OAR_CUDA_CALL(gpu, error, cuEventRecord, side->events[collective->ticket], side->stream);
}

oar_device_status oar_cuda_overlap_copy(const oar_device *gpu, oar_cuda_side_stream *side,
                                        CUstream origin, const oar_device_host_copy *copy,
                                        oar_device_error *error) {
  CUdeviceptr address = (uintptr_t)copy->buffer.memory + copy->buffer.offset;
  size_t size = copy->buffer.size;
  OAR_DEVICE_TRY(follow(gpu, side, origin, copy->ticket, error));
  if (copy->is_upload)
    OAR_CUDA_TRY(gpu, error, cuMemcpyHtoDAsync, address, copy->host, size, side->stream);
  else
    OAR_CUDA_TRY(gpu, error, cuMemcpyDtoHAsync, copy->host, address, size, side->stream);
  return OAR_CUDA_CALL(gpu, error, cuEventRecord, side->events[copy->ticket], side->stream);
}

void oar_cuda_destroy_side_stream(const oar_device *gpu, oar_cuda_side_stream *side) {
  if (side->stream) {
    gpu->cuStreamSynchronize(side->stream);
    gpu->cuStreamDestroy(side->stream);
  }
  for (size_t i = 0; i < side->event_count; ++i)
    gpu->cuEventDestroy(side->events[i]);
  free(side->events);
}
