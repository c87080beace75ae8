/* A call's inputs and outputs as .npz files of arrays by name. */

#ifndef OAR_NPZ_H
#define OAR_NPZ_H

#include "oarlock.h"

/* The memory that the inputs view. */
typedef struct npz_inputs {
  void *file;
  size_t file_size;
  int64_t (*strides)[OAR_MAX_RANK];
} npz_inputs;

/* Sets the tensors of the inputs that the file has. `inputs` starts zeroed, and must be closed
 * whatever the status. */
oar_status npz_read_inputs(const char *path, const oar_entry_point *entry, npz_inputs *inputs,
                           oar_tensor *tensors, oar_error *error);

void npz_close_inputs(npz_inputs *inputs);

oar_status npz_write_outputs(const char *path, const oar_entry_point *entry,
                             const oar_tensor *tensors, oar_error *error);

#endif
