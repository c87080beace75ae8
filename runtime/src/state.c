/* Copies a context's state to and from the caller's memory. */

#include <inttypes.h>
#include <string.h>

#include "context.h"
#include "error.h"
#include "layout.h"

typedef enum direction { FROM_CALLER, TO_CALLER } direction;

size_t oar_state_count(const oar_model *model) { return model->plan.state_count; }

const oar_tensor_info *oar_state_info(const oar_model *model, size_t index) {
  return index < model->plan.state_count ? &model->plan.states[index].info : NULL;
}

static oar_status check_tensor(const oar_tensor_info *info, const oar_tensor *tensor,
                               oar_error *error) {
  if (tensor->dtype != info->dtype) {
    const char *given = oar_dtype_name(tensor->dtype);
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the state '%s' has dtype %s, not %s", info->name,
                    oar_dtype_name(info->dtype), given ? given : "an unknown one");
  }
  if (tensor->rank != info->rank)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "the state '%s' has rank %" PRId32 ", not %" PRId32, info->name, info->rank,
                    tensor->rank);
  for (int32_t axis = 0; axis < info->rank; ++axis)
    if (tensor->shape[axis] != info->shape[axis])
      return oar_fail(error, OAR_INVALID_ARGUMENT,
                      "the state '%s' has size %" PRId64 " on axis %" PRId32 ", not %" PRId64,
                      info->name, info->shape[axis], axis, tensor->shape[axis]);
  if (oar_tensor_bytes(tensor) == 0)
    return OAR_OK;
  if (!tensor->data || tensor->on_device || !oar_is_kernel_ready(tensor))
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "the tensor for the state '%s' must be in the host's memory, dense, and "
                    "aligned to its elements",
                    info->name);
  return OAR_OK;
}

static oar_status transfer(oar_context *context, const char *name, const oar_tensor *tensor,
                           direction way, oar_error *error) {
  if (!context || !name || !tensor)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the context, the name or the tensor is NULL");
  const oar_plan *plan = &context->model->plan;
  size_t index = 0;
  while (index < plan->state_count && strcmp(plan->states[index].info.name, name) != 0)
    ++index;
  if (index == plan->state_count)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the model has no state '%.400s'", name);
  OAR_TRY(check_tensor(&plan->states[index].info, tensor, error));
  oar_device_buffer state = {context->states[index].memory, 0, oar_tensor_bytes(tensor)};
  if (state.size == 0)
    return OAR_OK;

  oar_side side = oar_home(plan->states[index].sides);
  const oar_driver *driver = oar_driver_on(context->model, side);
  oar_device_queue *queue = oar_queue_on(context, side);
  oar_device_error cause;
  oar_device_status queued = way == TO_CALLER
                                 ? driver->api->download(queue, &state, tensor->data, &cause)
                                 : driver->api->upload(queue, tensor->data, &state, &cause);
  return oar_finish_queue(driver, queue, oar_device_outcome(queued, &cause, error),
                          &(oar_device_fault){0}, error);
}

oar_status oar_read_state(oar_context *context, const char *name, const oar_tensor *destination,
                          oar_error *error) {
  return transfer(context, name, destination, TO_CALLER, error);
}

oar_status oar_write_state(oar_context *context, const char *name, const oar_tensor *source,
                           oar_error *error) {
  return transfer(context, name, source, FROM_CALLER, error);
}
