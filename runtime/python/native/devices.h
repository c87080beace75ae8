#ifndef OAR_PYTHON_DEVICES_H
#define OAR_PYTHON_DEVICES_H

#include <nanobind/nanobind.h>

namespace oarlock {

// Also lets the runtime find the device libraries of installed packages.
void bind_devices(nanobind::module_ &module);

} // namespace oarlock

#endif
