#include "dtype.h"

#include <string.h>

static const struct {
  const char *name;
  size_t size;
} DTYPES[] = {
    [OAR_BOOL] = {"bool", 1},
    [OAR_UINT8] = {"uint8", 1},
    [OAR_INT8] = {"int8", 1},
    [OAR_UINT16] = {"uint16", 2},
    [OAR_INT16] = {"int16", 2},
    [OAR_UINT32] = {"uint32", 4},
    [OAR_INT32] = {"int32", 4},
    [OAR_UINT64] = {"uint64", 8},
    [OAR_INT64] = {"int64", 8},
    [OAR_FLOAT16] = {"float16", 2},
    [OAR_BFLOAT16] = {"bfloat16", 2},
    [OAR_FLOAT32] = {"float32", 4},
    [OAR_FLOAT64] = {"float64", 8},
    [OAR_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1},
    [OAR_FLOAT8_E5M2] = {"float8_e5m2", 1},
    [OAR_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1},
    [OAR_FLOAT4_E2M1FN] = {"float4_e2m1fn", 1},
    [OAR_COMPLEX64] = {"complex64", 8},
    [OAR_COMPLEX128] = {"complex128", 16},
};

enum { DTYPE_LIMIT = sizeof DTYPES / sizeof *DTYPES };

const char *oar_dtype_name(oar_dtype dtype) {
  return (size_t)dtype < DTYPE_LIMIT ? DTYPES[dtype].name : NULL;
}

size_t oar_dtype_size(oar_dtype dtype) {
  return (size_t)dtype < DTYPE_LIMIT ? DTYPES[dtype].size : 0;
}

bool oar_is_complex(oar_dtype dtype) { return dtype == OAR_COMPLEX64 || dtype == OAR_COMPLEX128; }

oar_dtype oar_dtype_named(const char *name) {
  for (size_t dtype = OAR_DTYPE_NONE + 1; dtype < DTYPE_LIMIT; ++dtype)
    if (strcmp(name, DTYPES[dtype].name) == 0)
      return (oar_dtype)dtype;
  return OAR_DTYPE_NONE;
}
