#ifndef OAR_DTYPE_H
#define OAR_DTYPE_H

#include "oarlock.h"

/* The bytes of one element; 0 for anything that is not a dtype. */
size_t oar_dtype_size(oar_dtype dtype);

/* Only a call's inputs and outputs are. Kernels see pairs of floats. */
bool oar_is_complex(oar_dtype dtype);

/* OAR_DTYPE_NONE for an unknown name. */
oar_dtype oar_dtype_named(const char *name);

#endif
