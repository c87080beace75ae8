#include "side_stream.h"

#include "communicator.h"
#include "list.h"

static oar_device_status prepare(const oar_device *gpu, oar_cuda_side_stream *side, size_t ticket,
                                 oar_device_error *error) {
  if (!side->stream) {
    CUstream stream;
    OAR_CUDA_TRY(gpu, error, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    side->stream = stream;
  }
  OAR_DEVICE_TRY(oar_cuda_reserve(&side->events, &side->event_capacity, ticket + 1,
                                  sizeof *side->events, error));
  for (; side->event_count <= ticket; ++side->event_count)
    OAR_CUDA_TRY(gpu, error, cuEventCreate, &side->events[side->event_count],
                 CU_EVENT_DISABLE_TIMING);
  return OAR_DEVICE_OK;
}

oar_device_status oar_cuda_overlap(const oar_device *gpu, oar_cuda_side_stream *side,
                                   CUstream origin, const oar_device_collective *collective,
                                   oar_device_error *error) {
  OAR_DEVICE_TRY(prepare(gpu, side, collective->ticket, error));
  CUevent event = side->events[collective->ticket];
  OAR_CUDA_TRY(gpu, error, cuEventRecord, event, origin);
  OAR_CUDA_TRY(gpu, error, cuStreamWaitEvent, side->stream, event, 0);
  OAR_DEVICE_TRY(oar_nccl_enqueue(collective, side->stream, error));
  return OAR_CUDA_CALL(gpu, error, cuEventRecord, event, side->stream);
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
