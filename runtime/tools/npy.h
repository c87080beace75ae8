/* NumPy's format for one array. */

#ifndef OAR_NPY_H
#define OAR_NPY_H

#include "oarlock.h"

/* Room for the header of any tensor. */
typedef struct npy_header {
  char bytes[512];
} npy_header;

/* Views the array in `data` as the input `info`. `strides` has room for OAR_MAX_RANK values. */
oar_status npy_view(unsigned char *data, size_t size, const oar_tensor_info *info,
                    oar_tensor *tensor, int64_t *strides, oar_error *error);

/* Returns the size of the header that goes before a dense tensor's data. */
size_t npy_describe(const oar_tensor *tensor, npy_header *header);

#endif
