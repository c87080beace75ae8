#include "devices.h"

#include <cstring>

#include "refusal.h"

extern "C" {
#include "driver.h"
#include "error.h"
}

namespace nb = nanobind;

namespace oarlock {
namespace {

// The runtime asks only for a device that is not built in, so the others import nothing.
oar_status find_library(const char *name, char *path, size_t capacity, oar_error *error) noexcept {
  nb::gil_scoped_acquire acquired;
  try {
    nb::object find = nb::module_::import_("oarlock_runtime._plugins").attr("find_encoded");
    nb::bytes found = nb::cast<nb::bytes>(find(nb::bytes(name)));
    if (found.size() >= capacity)
      return oar_fail(error, OAR_IO_ERROR, "the path of the device '%.100s' is too long", name);
    std::memcpy(path, found.c_str(), found.size() + 1);
    return OAR_OK;
  } catch (const nb::python_error &failure) {
    nb::object text = nb::str(failure.value()).attr("encode")("utf-8", "replace");
    return oar_fail(error, OAR_UNSUPPORTED, "%s", nb::cast<nb::bytes>(text).c_str());
  }
}

nb::tuple find_device(const nb::bytes &choice) {
  oar_driver driver{};
  const char *text = choice.c_str();
  call_without_gil(
      [&](oar_error *error) { return oar_driver_find(text, nullptr, &driver, error); });
  return nb::make_tuple(reinterpret_cast<uintptr_t>(driver.api), driver.index);
}

} // namespace

void bind_devices(nb::module_ &module) {
  oar_find_device_library = find_library;
  module.def("find_device", &find_device);
}

} // namespace oarlock
