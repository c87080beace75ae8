/* The tensors of a safetensors file, or of a folder of them. Nothing in them is trusted. */

#ifndef OAR_WEIGHTS_CHECKPOINT_H
#define OAR_WEIGHTS_CHECKPOINT_H

#include "oarlock.h"

typedef struct oar_shape {
  int32_t rank;
  int64_t sizes[OAR_MAX_RANK];
} oar_shape;

typedef struct oar_stored_tensor {
  const char *name;
  /* As the file spells it. If the runtime lacks the type, `dtype` is OAR_DTYPE_NONE. */
  const char *dtype_name;
  oar_dtype dtype;
  oar_shape shape;
  int descriptor;
  /* In the file. */
  size_t offset;
  size_t size;
} oar_stored_tensor;

typedef struct oar_checkpoint_file oar_checkpoint_file;

typedef struct oar_checkpoint {
  oar_checkpoint_file *files;
  /* Sorted by name. */
  oar_stored_tensor *tensors;
  size_t tensor_count;
  size_t tensor_capacity;
} oar_checkpoint;

/* Reads only the headers. `checkpoint` starts zeroed, and must be closed whatever the status. */
oar_status oar_checkpoint_open(const char *path, oar_checkpoint *checkpoint, oar_error *error);

void oar_checkpoint_close(oar_checkpoint *checkpoint);

/* NULL if there is none of this name. */
const oar_stored_tensor *oar_checkpoint_find(const oar_checkpoint *checkpoint, const char *name);

/* Copies `size` of the tensor's bytes, from the byte `start`. */
oar_status oar_read_stored(const oar_stored_tensor *tensor, size_t start, size_t size,
                           void *destination, oar_error *error);

#endif
