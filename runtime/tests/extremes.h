#ifndef OAR_TESTS_EXTREMES_H
#define OAR_TESTS_EXTREMES_H

#include "binding.h"
#include "check.h"

/* Binds the smallest and the largest sizes that the plan claims to take. */
static inline void bind_extremes(const oar_plan *plan, const oar_entry_point *entry) {
  oar_binding binding = {calloc(entry->dimension_count + 1, 8),
                         calloc(entry->expression_count + 1, 8), false};
  oar_tensor *inputs = calloc(entry->input_count + 1, sizeof *inputs);
  const int64_t sizes[] = {0, entry->dimension_count ? entry->dimensions[0].maximum : 0};
  for (size_t k = 0; k < 2; ++k) {
    for (size_t i = 0; i < entry->input_count; ++i) {
      const oar_tensor_info *info = oar_input_info(entry, i);
      inputs[i] = (oar_tensor){.dtype = info->dtype, .rank = info->rank};
      for (int axis = 0; axis < info->rank; ++axis)
        inputs[i].shape[axis] = info->dynamic_sizes[axis] ? sizes[k] : info->shape[axis];
    }
    if (oar_bind(plan, entry, inputs, &binding, &error) == OAR_OK)
      oar_host_arena_bytes(entry, binding.values);
  }
  free(inputs);
  free(binding.dimensions);
  free(binding.values);
}

#endif
