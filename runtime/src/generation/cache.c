#include "cache.h"

#include <string.h>

#include "error.h"

oar_status oar_shape_caches(const oar_plan *plan, oar_frame *frame, int64_t tokens,
                            oar_tensor *inputs, oar_error *error) {
  const oar_entry_point *step = frame->entry;
  for (size_t i = OAR_STEP_FIRST_CACHE; i < step->input_count; ++i) {
    const oar_tensor_info *info = &step->inputs[i].info;
    inputs[i] = (oar_tensor){.dtype = info->dtype, .rank = info->rank, .shape = {tokens}};
  }
  OAR_TRY(oar_bind_dimensions(plan, step, inputs, &frame->binding, error));
  for (size_t i = OAR_STEP_FIRST_CACHE; i < step->input_count; ++i)
    inputs[i] = oar_resolve_tensor(&step->inputs[i], frame->binding.values);
  return OAR_OK;
}

static size_t cache_bytes(oar_tensor cache, int64_t tokens) {
  cache.shape[0] = tokens;
  return oar_tensor_bytes(&cache);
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

static oar_status grow_on_host(oar_block *block, size_t kept, size_t size, oar_error *error) {
  if (kept == 0 || size <= block->capacity)
    return oar_reserve_on_host(block, size, error);
  oar_block larger = {0};
  OAR_TRY(oar_reserve_on_host(&larger, size, error));
  memcpy(larger.memory, block->memory, kept);
  oar_release_on_host(block);
  *block = larger;
  return OAR_OK;
}

oar_status oar_grow_caches(oar_context *context, oar_frame *frame, const oar_tensor *inputs,
                           int64_t past, int64_t tokens, oar_error *error) {
  for (size_t i = OAR_STEP_FIRST_CACHE; i < frame->entry->input_count; ++i) {
    oar_argument *cache = &frame->arguments.items[i];
    size_t kept = cache_bytes(inputs[i], past), size = cache_bytes(inputs[i], tokens);
    OAR_TRY(oar_home(cache->spec->sides) == OAR_ON_HOST
                ? grow_on_host(&cache->staging, kept, size, error)
                : grow(context, &cache->on_device, kept, size, error));
  }
  /* The mask grows with each token too, and would otherwise be allocated anew for each. */
  const oar_driver *driver = &context->model->driver;
  oar_argument *mask = &frame->arguments.items[OAR_STEP_PAST_MASK];
  size_t bytes = (size_t)(inputs[OAR_STEP_TOKENS].shape[0] * tokens) * sizeof(int64_t);
  OAR_TRY(oar_reserve_on_host(&mask->staging, bytes, error));
  return driver->uses_host_memory ? OAR_OK
                                  : oar_reserve_on_device(driver, &mask->on_device, bytes, error);
}
