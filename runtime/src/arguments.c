#include "arguments.h"

#include <stdlib.h>
#include <string.h>

#include "binding.h"
#include "dtype.h"
#include "error.h"

oar_status oar_arguments_create(const oar_entry_point *entry, oar_arguments *arguments,
                                oar_error *error) {
  size_t count = entry->input_count + entry->output_count;
  arguments->items = calloc(count + 1, sizeof *arguments->items);
  if (!arguments->items)
    return oar_fail_to_allocate(error);
  arguments->count = count;
  for (size_t i = 0; i < count; ++i) {
    oar_argument *argument = &arguments->items[i];
    argument->is_output = i >= entry->input_count;
    argument->spec =
        argument->is_output ? &entry->outputs[i - entry->input_count] : &entry->inputs[i];
  }
  return OAR_OK;
}

void oar_arguments_destroy(const oar_driver *driver, oar_arguments *arguments) {
  for (size_t i = 0; i < arguments->count; ++i) {
    oar_release_on_host(&arguments->items[i].staging);
    oar_release_on_device(driver, &arguments->items[i].on_device);
  }
  oar_release_on_host(&arguments->overlap_marks);
  free(arguments->items);
}

static const char *role(const oar_argument *argument) {
  return argument->is_output ? "output" : "input";
}

static bool is_left_out(const oar_argument *argument) {
  return argument->tensor->dtype == OAR_DTYPE_NONE;
}

/* The call changes the caller's memory. */
static bool is_changed(const oar_argument *argument) {
  return argument->extent.begin < argument->extent.end &&
         (argument->is_output || argument->spec->info.written);
}

/* Not for a borrowed tensor that is staged. */
static void *dense_elements(const oar_argument *argument) {
  return argument->is_staged ? argument->staging.memory : argument->tensor->data;
}

static oar_status refuse(const oar_argument *argument, const char *problem, oar_error *error) {
  return oar_fail(error, OAR_INVALID_ARGUMENT, "%s '%s' %s", role(argument),
                  argument->spec->info.name, problem);
}

static oar_status accept(oar_argument *argument, const oar_driver *driver, const int64_t *values,
                         oar_error *error) {
  const oar_tensor *tensor = argument->tensor;
  if (argument->is_output)
    OAR_TRY(oar_check_tensor("output", argument->spec, values, tensor, error));
  oar_tensor dense = oar_resolve_tensor(argument->spec, values);
  argument->bytes = oar_tensor_bytes(&dense);
  argument->extent = (oar_extent){0};
  argument->is_borrowed = false;
  argument->is_staged = argument->bytes > 0 && is_left_out(argument);
  if (argument->bytes == 0 || is_left_out(argument) || argument->is_resident)
    return OAR_OK;

  if (tensor->on_device && !driver->borrowing)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "%s '%s' is on a GPU, but the device '%s' takes tensors in the host's memory; "
                    "copy it there, or compile the model for a cuda target",
                    role(argument), argument->spec->info.name, driver->api->name);
  argument->is_borrowed = tensor->on_device;
  if (!tensor->data)
    return refuse(argument, "has no data", error);
  if (!oar_tensor_extent(tensor, &argument->extent))
    return refuse(argument, "has strides that reach outside the address space", error);
  argument->is_staged = !oar_is_kernel_ready(tensor);
  if (argument->is_staged && argument->is_output)
    return refuse(argument, "must be dense and aligned to its elements", error);
  if (argument->is_staged && is_changed(argument) && oar_may_overlap_itself(tensor))
    return refuse(argument, "is written by the model, but its elements share memory; pass a copy",
                  error);
  if (argument->is_borrowed && (uintptr_t)tensor->data % driver->borrowing->alignment != 0)
    argument->is_staged = true;
  return OAR_OK;
}

static oar_status keep_apart(oar_arguments *arguments, const oar_argument *changed,
                             oar_argument *other, oar_error *error) {
  oar_extent a = changed->extent, b = other->extent;
  oar_extent window = {a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
  if (window.begin >= window.end || changed->is_borrowed != other->is_borrowed)
    return OAR_OK;
  if (changed->is_output && !is_changed(other)) {
    other->is_staged = true;
    return OAR_OK;
  }
  /* Slices of one array may interleave without touching. */
  if (changed->is_staged || other->is_staged) {
    oar_block *marks = &arguments->overlap_marks;
    OAR_TRY(oar_reserve_on_host(marks, (window.end - window.begin) / 8 + 1, error));
    if (!oar_share_bytes(changed->tensor, other->tensor, window, marks->memory))
      return OAR_OK;
  }
  /* The plan was made for separate tensors, so no copy gives what the source model would. */
  return oar_fail(error, OAR_INVALID_ARGUMENT,
                  "%s '%s' shares memory with %s '%s', which the model writes; pass a copy",
                  role(other), other->spec->info.name, role(changed), changed->spec->info.name);
}

static void fill_with_default(const oar_argument *argument) {
  char *data = argument->staging.memory;
  size_t filled = oar_dtype_size(argument->spec->info.dtype);
  memcpy(data, &argument->spec->default_element, filled);
  for (; filled < argument->bytes; filled *= 2) {
    size_t left = argument->bytes - filled;
    memcpy(data + filled, data, left < filled ? left : filled);
  }
}

oar_status oar_arguments_accept(oar_arguments *arguments, const oar_driver *driver,
                                const oar_call *call, const int64_t *values, oar_error *error) {
  oar_argument *items = arguments->items;
  for (size_t i = 0; i < arguments->count; ++i) {
    items[i].tensor = items[i].is_output ? &call->outputs[i - call->input_count] : &call->inputs[i];
    OAR_TRY(accept(&items[i], driver, values, error));
  }
  for (size_t i = 0; i < arguments->count; ++i) {
    if (!is_changed(&items[i]))
      continue;
    for (size_t j = 0; j < arguments->count; ++j)
      if (j < i || !is_changed(&items[j]))
        OAR_TRY(keep_apart(arguments, &items[i], &items[j], error));
  }
  for (size_t i = 0; i < arguments->count; ++i) {
    if (!items[i].is_staged || items[i].is_borrowed)
      continue;
    OAR_TRY(oar_reserve_on_host(&items[i].staging, items[i].bytes, error));
    if (is_left_out(&items[i]))
      fill_with_default(&items[i]);
    else
      oar_gather(items[i].tensor, items[i].staging.memory);
  }
  return OAR_OK;
}

static oar_status borrow(oar_argument *argument, const oar_driver *driver, oar_device_queue *queue,
                         oar_error *error) {
  oar_extent extent = argument->extent;
  oar_device_error cause;
  oar_device_status status =
      driver->borrowing->borrow(queue, (void *)extent.begin, extent.end - extent.begin, &cause);
  if (status == OAR_DEVICE_UNSUPPORTED)
    return refuse(argument, cause.message, error);
  return oar_device_outcome(status, &cause, error);
}

static bool is_used_on(const oar_argument *argument, oar_side side) {
  return argument->spec->sides.has[side];
}

static oar_status place_on_host(oar_argument *argument, oar_error *error) {
  if (argument->is_borrowed)
    OAR_TRY(oar_reserve_on_host(&argument->staging, argument->bytes, error));
  bool is_apart = argument->is_borrowed || argument->is_resident;
  argument->memory[OAR_ON_HOST] = is_apart ? argument->staging.memory : dense_elements(argument);
  return OAR_OK;
}

static oar_status place(oar_argument *argument, const oar_driver *driver, oar_device_queue *queue,
                        oar_error *error) {
  if (is_used_on(argument, OAR_ON_HOST))
    OAR_TRY(place_on_host(argument, error));
  if (!is_used_on(argument, OAR_ON_DEVICE) && !argument->is_borrowed)
    return OAR_OK;
  if (argument->is_resident) {
    argument->memory[OAR_ON_DEVICE] = argument->on_device.memory;
    return OAR_OK;
  }
  if (argument->is_borrowed)
    OAR_TRY(borrow(argument, driver, queue, error));
  if (argument->is_borrowed ? !argument->is_staged : driver->uses_host_memory) {
    argument->memory[OAR_ON_DEVICE] = dense_elements(argument);
    return OAR_OK;
  }
  if (argument->is_output || argument->is_borrowed)
    OAR_TRY(oar_reserve_on_device(driver, &argument->on_device, argument->bytes, error));
  else
    OAR_TRY(oar_upload(driver, queue, dense_elements(argument), argument->bytes,
                       &argument->on_device, error));
  argument->memory[OAR_ON_DEVICE] = argument->on_device.memory;
  return OAR_OK;
}

typedef enum direction { FROM_CALLER, TO_CALLER } direction;

static bool is_copied(const oar_argument *argument, direction way) {
  return way == TO_CALLER ? is_changed(argument) : !argument->is_output;
}

/* Copies between each borrowed tensor that kernels cannot use in place and its dense stand-in. */
static oar_status copy_borrowed(const oar_arguments *arguments, direction way,
                                const oar_driver *driver, oar_device_queue *queue,
                                oar_error *error) {
  for (size_t i = 0; i < arguments->count; ++i) {
    const oar_argument *argument = &arguments->items[i];
    if (!argument->is_borrowed || !argument->is_staged || !is_copied(argument, way))
      continue;
    const oar_tensor *tensor = argument->tensor;
    oar_device_strided_copy copy = {
        .struct_size = sizeof copy,
        .source = way == TO_CALLER ? argument->memory[OAR_ON_DEVICE] : tensor->data,
        .destination = way == TO_CALLER ? tensor->data : argument->memory[OAR_ON_DEVICE],
        .element_bytes = oar_dtype_size(tensor->dtype),
        .rank = (size_t)tensor->rank,
        .shape = tensor->shape,
        .source_strides = way == TO_CALLER ? NULL : tensor->strides,
        .destination_strides = way == TO_CALLER ? tensor->strides : NULL};
    oar_device_error cause;
    OAR_TRY(
        oar_device_outcome(driver->borrowing->copy_strided(queue, &copy, &cause), &cause, error));
  }
  return OAR_OK;
}

/* Copies between each borrowed tensor that the host uses and its stand-in there. */
static oar_status mirror_borrowed(const oar_arguments *arguments, direction way,
                                  const oar_driver *driver, oar_device_queue *queue,
                                  oar_error *error) {
  for (size_t i = 0; i < arguments->count; ++i) {
    const oar_argument *argument = &arguments->items[i];
    if (!argument->is_borrowed || !is_used_on(argument, OAR_ON_HOST) || !is_copied(argument, way))
      continue;
    oar_device_buffer dense = {argument->memory[OAR_ON_DEVICE], 0, argument->bytes};
    void *mirror = argument->memory[OAR_ON_HOST];
    oar_device_error cause;
    OAR_TRY(oar_device_outcome(way == TO_CALLER
                                   ? driver->api->upload(queue, mirror, &dense, &cause)
                                   : driver->api->download(queue, &dense, mirror, &cause),
                               &cause, error));
  }
  return OAR_OK;
}

/* Transfers come first and last, so that a device can run all that lies between as one. */
oar_status oar_arguments_send(oar_arguments *arguments, const oar_driver *driver,
                              oar_device_queue *queue, oar_error *error) {
  for (size_t i = 0; i < arguments->count; ++i)
    OAR_TRY(place(&arguments->items[i], driver, queue, error));
  OAR_TRY(copy_borrowed(arguments, FROM_CALLER, driver, queue, error));
  return mirror_borrowed(arguments, FROM_CALLER, driver, queue, error);
}

oar_status oar_arguments_fetch(const oar_arguments *arguments, const oar_driver *driver,
                               oar_device_queue *queue, oar_error *error) {
  OAR_TRY(mirror_borrowed(arguments, TO_CALLER, driver, queue, error));
  OAR_TRY(copy_borrowed(arguments, TO_CALLER, driver, queue, error));
  for (size_t i = 0; i < arguments->count && !driver->uses_host_memory; ++i) {
    const oar_argument *argument = &arguments->items[i];
    if (argument->is_borrowed || !is_changed(argument) || is_used_on(argument, OAR_ON_HOST))
      continue;
    oar_device_buffer source = {argument->memory[OAR_ON_DEVICE], 0, argument->bytes};
    oar_device_error cause;
    OAR_TRY(oar_device_outcome(
        driver->api->download(queue, &source, dense_elements(argument), &cause), &cause, error));
  }
  return OAR_OK;
}

void oar_arguments_write_back(const oar_arguments *arguments) {
  for (size_t i = 0; i < arguments->count; ++i) {
    const oar_argument *argument = &arguments->items[i];
    if (argument->is_staged && !argument->is_borrowed && is_changed(argument))
      oar_scatter(argument->staging.memory, argument->tensor);
  }
}
