#ifndef OAR_PYTHON_PARAMETERS_H
#define OAR_PYTHON_PARAMETERS_H

#include <nanobind/nanobind.h>

namespace oarlock {

// Binds a checkpoint for the compiler, by the rules of loading. `table` is the first part of a
// section "binding". Each parameter gives a bytearray, or None if it is optional and left out.
nanobind::list read_parameters(const nanobind::bytes &table, const nanobind::bytes &path);

} // namespace oarlock

#endif
