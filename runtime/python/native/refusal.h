#ifndef OAR_PYTHON_REFUSAL_H
#define OAR_PYTHON_REFUSAL_H

#include <stdexcept>

namespace oarlock {

// Reaches Python as oarlock_runtime.Error.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

} // namespace oarlock

#endif
