/* Commands, on a queue of OpenCL's that runs them in order. */

#include "device.h"

/* Kernels stride over the rest of their blocks. Some drivers build a kernel anew for large grids.
 */
enum { MOST_THREADS = 65280 };

struct oar_device_queue {
  oar_device *device;
  cl_command_queue commands;
  oar_device_buffer scratch;
  /* The first failed check, which kernels write as an oar_device_fault. */
  oar_device_buffer fault;
};

static const oar_device_fault NO_FAULT;

static oar_device_status prepare(oar_device_queue *queue, oar_device_error *error) {
  oar_device *device = queue->device;
  cl_int result;
  queue->commands =
      clCreateCommandQueue(device->context, device->id, CL_QUEUE_PROFILING_ENABLE, &result);
  TRY(outcome(result, "clCreateCommandQueue", error));
  TRY(opencl_allocate(device, queue->fault.size, &queue->fault.memory, error));
  return opencl_upload(queue, &NO_FAULT, &queue->fault, error);
}

oar_device_status opencl_create_queue(oar_device *device, oar_device_queue **queue,
                                      oar_device_error *error) {
  if (!(*queue = malloc(sizeof **queue)))
    return outcome(CL_OUT_OF_HOST_MEMORY, "malloc", error);
  **queue = (oar_device_queue){.device = device, .fault.size = sizeof NO_FAULT};
  oar_device_status status = prepare(*queue, error);
  if (status != OAR_DEVICE_OK)
    opencl_destroy_queue(*queue);
  return status;
}

void opencl_destroy_queue(oar_device_queue *queue) {
  if (queue->commands) {
    clFinish(queue->commands);
    clReleaseCommandQueue(queue->commands);
  }
  opencl_deallocate(queue->device, queue->scratch.memory);
  opencl_deallocate(queue->device, queue->fault.memory);
  free(queue);
}

static oar_device_status reserve_scratch(oar_device_queue *queue, size_t size,
                                         oar_device_error *error) {
  if (size <= queue->scratch.size)
    return OAR_DEVICE_OK;
  void *memory;
  TRY(opencl_allocate(queue->device, size, &memory, error));
  opencl_deallocate(queue->device, queue->scratch.memory);
  queue->scratch = (oar_device_buffer){memory, 0, size};
  return OAR_DEVICE_OK;
}

/* As spellings.py has them: a buffer is a handle and an offset, and local memory comes last. */
static oar_device_status enqueue(oar_device_queue *queue, const oar_device_launch *launch,
                                 cl_event *event, oar_device_error *error) {
  const oar_gpu_kernel *kernel = &launch->program->image.kernels[launch->kernel];
  cl_kernel function = launch->program->kernels[launch->kernel];
  const oar_device_buffer own[] = {queue->scratch, queue->fault};
  cl_uint next = 0;
  for (size_t i = 0, given = launch->buffer_count; i < given + 2; ++i) {
    const oar_device_buffer *buffer = i < given ? &launch->buffers[i] : &own[i - given];
    TRY(CALL(clSetKernelArg, function, next++, sizeof(cl_mem), &buffer->memory));
    TRY(CALL(clSetKernelArg, function, next++, sizeof(cl_ulong), &(cl_ulong){buffer->offset}));
  }
  for (size_t i = 0; i < launch->scalar_count; ++i)
    TRY(CALL(clSetKernelArg, function, next++, sizeof(cl_ulong), &launch->scalars[i]));
  size_t local_bytes = kernel->shared_bytes > 0 ? kernel->shared_bytes : sizeof(cl_uint4);
  TRY(CALL(clSetKernelArg, function, next, local_bytes, NULL));
  int64_t most = MOST_THREADS / (int64_t)kernel->threads;
  size_t threads = (size_t)oar_gpu_grid(kernel, launch->work, most, most) * kernel->threads;
  return CALL(clEnqueueNDRangeKernel, queue->commands, function, 1, NULL, &threads,
              &kernel->threads, 0, NULL, event);
}

static oar_device_status submit(oar_device_queue *queue, const oar_device_launch *launch,
                                cl_event *event, oar_device_error *error) {
  oar_device_program *program = (oar_device_program *)launch->program;
  TRY(oar_gpu_check_launch(&program->image.kernels[launch->kernel], launch, error));
  TRY(reserve_scratch(queue, launch->scratch_bytes, error));
  pthread_mutex_lock(&program->launching);
  oar_device_status status = enqueue(queue, launch, event, error);
  pthread_mutex_unlock(&program->launching);
  return status;
}

oar_device_status opencl_launch(oar_device_queue *queue, const oar_device_launch *launch,
                                oar_device_error *error) {
  return submit(queue, launch, NULL, error);
}

static oar_device_status measure(cl_event event, double *seconds, oar_device_error *error) {
  cl_ulong start, end;
  TRY(CALL(clWaitForEvents, 1, &event));
  TRY(CALL(clGetEventProfilingInfo, event, CL_PROFILING_COMMAND_START, sizeof start, &start, NULL));
  TRY(CALL(clGetEventProfilingInfo, event, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL));
  *seconds = (double)(end - start) * 1e-9;
  return OAR_DEVICE_OK;
}

static oar_device_status timed_launch(oar_device_queue *queue, const oar_device_launch *launch,
                                      double *seconds, oar_device_error *error) {
  cl_event event;
  TRY(submit(queue, launch, &event, error));
  oar_device_status status = measure(event, seconds, error);
  clReleaseEvent(event);
  return status;
}

const oar_device_timing OPENCL_TIMING = {
    .extension = {.struct_size = sizeof OPENCL_TIMING, .type = OAR_DEVICE_EXTENSION_TIMING},
    .timed_launch = timed_launch,
};

oar_device_status opencl_copy(oar_device_queue *queue, const oar_device_buffer *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  size_t from = source->offset, to = destination->offset, size = source->size;
  if (source->memory != destination->memory || from + size <= to || to + size <= from)
    return CALL(clEnqueueCopyBuffer, queue->commands, source->memory, destination->memory, from, to,
                size, 0, NULL, NULL);
  /* OpenCL refuses sides that overlap. */
  oar_device_buffer between = {.size = size};
  TRY(opencl_allocate(queue->device, size, &between.memory, error));
  oar_device_status status = opencl_copy(queue, source, &between, error);
  if (status == OAR_DEVICE_OK)
    status = opencl_copy(queue, &between, destination, error);
  opencl_deallocate(queue->device, between.memory);
  return status;
}

oar_device_status opencl_upload(oar_device_queue *queue, const void *source,
                                const oar_device_buffer *destination, oar_device_error *error) {
  return CALL(clEnqueueWriteBuffer, queue->commands, destination->memory, CL_FALSE,
              destination->offset, destination->size, source, 0, NULL, NULL);
}

oar_device_status opencl_download(oar_device_queue *queue, const oar_device_buffer *source,
                                  void *destination, oar_device_error *error) {
  return CALL(clEnqueueReadBuffer, queue->commands, source->memory, CL_FALSE, source->offset,
              source->size, destination, 0, NULL, NULL);
}

oar_device_status opencl_synchronize(oar_device_queue *queue, oar_device_fault *fault,
                                     oar_device_error *error) {
  *fault = NO_FAULT;
  oar_device_status status = opencl_download(queue, &queue->fault, fault, error);
  /* Whatever has failed, no command may touch the host's memory after this. */
  TRY(CALL(clFinish, queue->commands));
  TRY(status);
  return fault->code == 0 ? OAR_DEVICE_OK : opencl_upload(queue, &NO_FAULT, &queue->fault, error);
}
