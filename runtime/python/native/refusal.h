#ifndef OAR_PYTHON_REFUSAL_H
#define OAR_PYTHON_REFUSAL_H

#include <stdexcept>

#include <nanobind/nanobind.h>

#include "oarlock.h"

namespace oarlock {

// Reaches Python as oarlock_runtime.Error.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `function` takes an oar_error and returns a status.
template <typename Function> void call_without_gil(Function function) {
  oar_error error;
  nanobind::gil_scoped_release released;
  if (function(&error) != OAR_OK)
    throw Refusal(error.message);
}

} // namespace oarlock

#endif
