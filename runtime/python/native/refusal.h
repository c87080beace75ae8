#ifndef OAR_PYTHON_REFUSAL_H
#define OAR_PYTHON_REFUSAL_H

#include <stdexcept>

#include <nanobind/nanobind.h>

#include "oarlock.h"

namespace oarlock {

// Reaches Python as oarlock_runtime.Error, or as the subclass for its status.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
  Refusal(const char *message, oar_status status) : std::runtime_error(message), status(status) {}
  oar_status status = OAR_INVALID_ARGUMENT;
};

// `function` takes an oar_error and returns a status.
template <typename Function> void call_without_gil(Function function) {
  oar_error error;
  nanobind::gil_scoped_release released;
  if (oar_status status = function(&error); status != OAR_OK)
    throw Refusal(error.message, status);
}

} // namespace oarlock

#endif
