#ifndef OAR_PYTHON_DLPACK_DTYPES_H
#define OAR_PYTHON_DLPACK_DTYPES_H

#include <nanobind/ndarray.h>

#include "oarlock.h"

namespace oarlock {

// OAR_DTYPE_NONE for a dtype that Oarlock lacks.
oar_dtype from_dlpack(nanobind::dlpack::dtype dtype);

nanobind::dlpack::dtype to_dlpack(oar_dtype dtype);

} // namespace oarlock

#endif
