#ifndef OAR_PYTHON_GENERATION_H
#define OAR_PYTHON_GENERATION_H

#include <optional>

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "oarlock.h"

namespace oarlock {

using Tokens =
    nanobind::ndarray<const int64_t, nanobind::ndim<2>, nanobind::c_contig, nanobind::device::cpu>;

// Calls `receive` with a list of each row's next token. An exception in it ends the generation.
void generate(oar_context *context, const Tokens &prompt, const std::optional<Tokens> &mask,
              oar_generation request, const nanobind::callable &receive);

} // namespace oarlock

#endif
