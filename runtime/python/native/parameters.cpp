#include "parameters.h"

#include "oarlock.h"
#include "refusal.h"

extern "C" {
#include "weights/assembly.h"
#include "weights/matching.h"
}

namespace nb = nanobind;

namespace oarlock {
namespace {

struct Resources {
  ~Resources() {
    oar_checkpoint_close(&checkpoint);
    oar_free_allocations(allocations);
  }

  oar_allocation *allocations = nullptr;
  oar_checkpoint checkpoint{};
};

} // namespace

nb::list read_parameters(const nb::bytes &table, const nb::bytes &path) {
  Resources owned;
  oar_error error;
  oar_reader reader{static_cast<const unsigned char *>(table.data()), table.size(),
                    &owned.allocations, OAR_OK, &error};
  oar_parameters parameters{};
  oar_read_parameters(&reader, &parameters);
  if (reader.status != OAR_OK ||
      oar_open_matching(path.c_str(), &parameters, &owned.checkpoint, &error) != OAR_OK)
    throw Refusal(error.message);

  nb::list results;
  for (size_t i = 0; i < parameters.count; ++i) {
    const oar_parameter *parameter = &parameters.items[i];
    const oar_form *form = oar_find_form(&owned.checkpoint, parameter);
    nb::object data = form ? nb::steal(PyByteArray_FromStringAndSize(nullptr, parameter->size))
                           : nb::object(nb::none());
    if (!data.is_valid())
      throw nb::python_error();
    if (form && oar_assemble(&owned.checkpoint, parameter, form, PyByteArray_AsString(data.ptr()),
                             &error) != OAR_OK)
      throw Refusal(error.message);
    results.append(data);
  }
  return results;
}

} // namespace oarlock
