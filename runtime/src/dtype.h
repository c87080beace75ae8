#ifndef OAR_DTYPE_H
#define OAR_DTYPE_H

#include "oarlock.h"

/* The bytes of one element; 0 for anything that is not a dtype. */
size_t oar_dtype_size(oar_dtype dtype);

/* OAR_DTYPE_NONE for an unknown name. */
oar_dtype oar_dtype_named(const char *name);

#endif
