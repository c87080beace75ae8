/* The sizes of a call: dimensions taken from its inputs, and all that follows from them. */

#ifndef OAR_BINDING_H
#define OAR_BINDING_H

#include "plan.h"

typedef struct oar_binding {
  int64_t *dimensions;
  /* The expression table, evaluated. */
  int64_t *values;
  /* `values` belong to `dimensions`, and have passed oar_check_sizes. */
  bool current;
} oar_binding;

/* Checks the inputs' dtypes and shapes, and brings the binding up to date with them. */
oar_status oar_bind(const oar_plan *plan, const oar_entry_point *entry, const oar_tensor *inputs,
                    oar_binding *binding, oar_error *error);

/* The first half of that: it looks only at the axes that the dimensions are bound from. */
oar_status oar_bind_dimensions(const oar_plan *plan, const oar_entry_point *entry,
                               const oar_tensor *inputs, oar_binding *binding, oar_error *error);

/* Checks that, with these values, no size is negative and every buffer lies inside its space. */
oar_status oar_check_sizes(const oar_plan *plan, const oar_entry_point *entry,
                           const int64_t *values, oar_error *error);

/* A dense tensor of this dtype and shape, with no data. */
oar_tensor oar_resolve_tensor(const oar_tensor_spec *spec, const int64_t *values);

/* Checks a tensor's dtype, rank and shape. `role` is "input" or "output". */
oar_status oar_check_tensor(const char *role, const oar_tensor_spec *spec, const int64_t *values,
                            const oar_tensor *tensor, oar_error *error);

#endif
