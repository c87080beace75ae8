#include "cache.h"

#include "error.h"

oar_tensor oar_cache_tensor(const oar_entry_point *step, size_t input, int64_t tokens,
                            int64_t batch) {
  const oar_tensor_info *info = &step->inputs[input].info;
  return (oar_tensor){.dtype = info->dtype, .rank = 3, .shape = {tokens, batch, info->shape[2]}};
}

static oar_status grow(oar_context *context, oar_block *block, size_t kept, size_t size,
                       oar_error *error) {
  const oar_driver *driver = &context->model->driver;
  if (kept == 0 || size <= block->capacity)
    return oar_reserve_on_device(driver, block, size, error);
  oar_block larger = {0};
  OAR_TRY(oar_reserve_on_device(driver, &larger, size, error));
  oar_device_buffer source = {block->memory, 0, kept}, destination = {larger.memory, 0, kept};
  oar_device_error cause;
  oar_status status = oar_device_outcome(
      driver->api->copy(context->queue, &source, &destination, &cause), &cause, error);
  status = oar_finish_queue(driver, context->queue, status, &(oar_device_fault){0}, error);
  oar_release_on_device(driver, block);
  *block = larger;
  return status;
}

oar_status oar_grow_caches(oar_context *context, oar_frame *frame, int64_t batch, int64_t past,
                           int64_t tokens, oar_error *error) {
  for (size_t i = OAR_STEP_FIRST_CACHE; i < frame->entry->input_count; ++i) {
    oar_tensor kept = oar_cache_tensor(frame->entry, i, past, batch);
    oar_tensor whole = oar_cache_tensor(frame->entry, i, tokens, batch);
    OAR_TRY(grow(context, &frame->arguments.items[i].on_device, oar_tensor_bytes(&kept),
                 oar_tensor_bytes(&whole), error));
  }
  /* The mask grows with each token too, and would otherwise be allocated anew for each. */
  const oar_driver *driver = &context->model->driver;
  oar_argument *mask = &frame->arguments.items[OAR_STEP_PAST_MASK];
  size_t bytes = (size_t)(batch * tokens) * sizeof(int64_t);
  OAR_TRY(oar_reserve_on_host(&mask->staging, bytes, error));
  return driver->uses_host_memory ? OAR_OK
                                  : oar_reserve_on_device(driver, &mask->on_device, bytes, error);
}
