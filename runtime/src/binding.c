#include "binding.h"

#include <inttypes.h>

#include "error.h"
#include "expression.h"

oar_tensor oar_resolve_tensor(const oar_tensor_spec *spec, const int64_t *values) {
  oar_tensor tensor = {.dtype = spec->info.dtype, .rank = spec->info.rank};
  for (int32_t axis = 0; axis < tensor.rank; ++axis)
    tensor.shape[axis] = values[spec->shape[axis]];
  return tensor;
}

static size_t spec_bytes(const oar_tensor_spec *spec, const int64_t *values) {
  oar_tensor tensor = oar_resolve_tensor(spec, values);
  return oar_tensor_bytes(&tensor);
}

static size_t space_bytes(const oar_plan *plan, const oar_entry_point *entry, const int64_t *values,
                          const oar_buffer *buffer) {
  switch (buffer->space) {
  case OAR_INPUT:
    return spec_bytes(&entry->inputs[buffer->index], values);
  case OAR_OUTPUT:
    return spec_bytes(&entry->outputs[buffer->index], values);
  case OAR_WEIGHT:
    return plan->artifact.weights[buffer->index].size;
  case OAR_STATE:
    return plan->states[buffer->index].size;
  default:
    /* The host's arena is as large as its buffers need. */
    return buffer->side == OAR_ON_HOST ? INT64_MAX : (size_t)values[entry->arena_bytes];
  }
}

static const char *step_problem(const oar_plan *plan, const oar_entry_point *entry,
                                const int64_t *values, const oar_step *step) {
  for (size_t i = 0; i < step->buffer_count; ++i) {
    const oar_buffer *buffer = &step->buffers[i];
    int64_t offset = values[buffer->offset], size = values[buffer->size];
    /* An empty view of a tensor may start anywhere: nothing is read through it. */
    if (size != 0 && (offset < 0 || size < 0 ||
                      (size_t)offset + (size_t)size > space_bytes(plan, entry, values, buffer)))
      return "has a buffer outside its memory";
  }
  if (step->kind == OAR_WAIT || step->kind == OAR_COPY_WAIT || step->kind == OAR_JUMP ||
      step->kind == OAR_COMMIT || step->kind == OAR_TURN)
    return NULL;
  if (step->kind == OAR_TEST)
    return values[step->buffers[0].size] == 1 ? NULL : "does not read one byte";
  if (step->kind == OAR_COLLECTIVE)
    return oar_collective_problem(step, values);
  if (step->kind == OAR_COPY)
    return values[step->buffers[0].size] == values[step->buffers[1].size]
               ? NULL
               : "copies between buffers of different sizes";
  return values[step->work] >= 0 && values[step->scratch_bytes] >= 0 ? NULL : "has a negative size";
}

static oar_status check_specs(const char *role, const oar_tensor_spec *specs, size_t count,
                              const int64_t *values, oar_error *error) {
  for (size_t i = 0; i < count; ++i)
    if (spec_bytes(&specs[i], values) == SIZE_MAX)
      return oar_fail(error, OAR_INVALID_ARTIFACT,
                      "the plan gives %s '%s' a size that is negative or too large", role,
                      specs[i].info.name);
  return OAR_OK;
}

oar_status oar_check_sizes(const oar_plan *plan, const oar_entry_point *entry,
                           const int64_t *values, oar_error *error) {
  OAR_TRY(check_specs("input", entry->inputs, entry->input_count, values, error));
  OAR_TRY(check_specs("output", entry->outputs, entry->output_count, values, error));
  if (values[entry->arena_bytes] < 0)
    return oar_fail(error, OAR_INVALID_ARTIFACT, "the plan gives the arena a negative size");
  for (size_t i = 0; i < entry->step_count; ++i) {
    const oar_step *step = &entry->steps[i];
    const char *problem = step_problem(plan, entry, values, step);
    if (problem)
      return oar_fail(error, OAR_INVALID_ARTIFACT, "step %zu of the plan (%s) %s", i, step->label,
                      problem);
  }
  return OAR_OK;
}

static oar_status check_type(const char *role, const oar_tensor_info *info,
                             const oar_tensor *tensor, oar_error *error) {
  if (tensor->dtype == OAR_DTYPE_NONE)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "%s '%s' is missing", role, info->name);
  if (tensor->dtype != info->dtype) {
    const char *given = oar_dtype_name(tensor->dtype);
    return oar_fail(error, OAR_INVALID_ARGUMENT, "%s '%s' has dtype %s, but must have dtype %s",
                    role, info->name, given ? given : "unknown", oar_dtype_name(info->dtype));
  }
  if (tensor->rank != info->rank)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "%s '%s' has rank %" PRId32 ", but must have rank %" PRId32, role, info->name,
                    tensor->rank, info->rank);
  return OAR_OK;
}

oar_status oar_check_tensor(const char *role, const oar_tensor_spec *spec, const int64_t *values,
                            const oar_tensor *tensor, oar_error *error) {
  OAR_TRY(check_type(role, &spec->info, tensor, error));
  for (int32_t axis = 0; axis < tensor->rank; ++axis) {
    int64_t expected = values[spec->shape[axis]];
    const char *formula = spec->info.dynamic_sizes[axis];
    if (tensor->shape[axis] != expected)
      return oar_fail(error, OAR_INVALID_ARGUMENT,
                      "%s '%s' has size %" PRId64 " on axis %" PRId32
                      ", but must have size %s%s%" PRId64,
                      role, spec->info.name, tensor->shape[axis], axis, formula ? formula : "",
                      formula ? " = " : "", expected);
  }
  return OAR_OK;
}

static oar_status solve_dimension(const oar_entry_point *entry, const oar_dimension *dimension,
                                  const oar_tensor *inputs, int64_t *value, oar_error *error) {
  const oar_tensor_info *info = &entry->inputs[dimension->input].info;
  OAR_TRY(check_type("input", info, &inputs[dimension->input], error));
  int64_t size = inputs[dimension->input].shape[dimension->axis], scaled;
  if (size < 0 || __builtin_sub_overflow(size, dimension->offset, &scaled) ||
      scaled % dimension->scale != 0) {
    const char *formula = info->dynamic_sizes[dimension->axis];
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "input '%s' has size %" PRId64 " on axis %zu, which is not %s for any %s",
                    info->name, size, dimension->axis, formula ? formula : "right",
                    dimension->name);
  }
  *value = scaled / dimension->scale;
  if (*value < dimension->minimum || *value > dimension->maximum)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "input '%s' has size %" PRId64 " on axis %zu, so %s = %" PRId64
                    " is outside the compiled range %" PRId64 " to %" PRId64,
                    info->name, size, dimension->axis, dimension->name, *value, dimension->minimum,
                    dimension->maximum);
  return OAR_OK;
}

oar_status oar_bind_dimensions(const oar_plan *plan, const oar_entry_point *entry,
                               const oar_tensor *inputs, oar_binding *binding, oar_error *error) {
  for (size_t i = 0; i < entry->dimension_count; ++i) {
    int64_t value = 0;
    OAR_TRY(solve_dimension(entry, &entry->dimensions[i], inputs, &value, error));
    binding->current &= value == binding->dimensions[i];
    binding->dimensions[i] = value;
  }
  int32_t rank = plan->rank == OAR_EVERY_RANK ? 0 : plan->rank;
  if (!binding->current && !oar_evaluate_expressions(entry, binding->dimensions,
                                                     &plan->artifact.mesh, rank, binding->values))
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "the inputs are too large: a size overflows 64 bits");
  return OAR_OK;
}

oar_status oar_bind(const oar_plan *plan, const oar_entry_point *entry, const oar_tensor *inputs,
                    oar_binding *binding, oar_error *error) {
  OAR_TRY(oar_bind_dimensions(plan, entry, inputs, binding, error));
  for (size_t i = 0; i < entry->input_count; ++i)
    if (inputs[i].dtype != OAR_DTYPE_NONE || !entry->inputs[i].info.optional)
      OAR_TRY(oar_check_tensor("input", &entry->inputs[i], binding->values, &inputs[i], error));
  if (!binding->current)
    OAR_TRY(oar_check_sizes(plan, entry, binding->values, error));
  binding->current = true;
  return OAR_OK;
}
