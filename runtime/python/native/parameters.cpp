#include "parameters.h"

#include <cstring>
#include <string>
#include <sys/stat.h>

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

nb::object new_bytearray(const void *data, size_t size) {
  PyObject *created = PyByteArray_FromStringAndSize(static_cast<const char *>(data), size);
  if (!created)
    throw nb::python_error();
  return nb::steal(created);
}

nb::object assemble(const oar_checkpoint &checkpoint, const oar_parameter &parameter,
                    const oar_form &form) {
  nb::object data = new_bytearray(nullptr, parameter.size);
  char *destination = PyByteArray_AsString(data.ptr());
  call_without_gil([&](oar_error *error) {
    return oar_assemble(&checkpoint, &parameter, &form, destination, error);
  });
  return data;
}

nb::tuple as_tuple(const int64_t *numbers, int32_t count) {
  nb::list items;
  for (int32_t i = 0; i < count; ++i)
    items.append(numbers[i]);
  return nb::tuple(items);
}

nb::tuple describe_piece(const oar_piece &piece) {
  auto view = [&](const oar_view &side) {
    return nb::make_tuple(side.offset, as_tuple(side.strides, piece.extents.rank));
  };
  return nb::make_tuple(piece.names[0], as_tuple(piece.stored_shape.sizes, piece.stored_shape.rank),
                        as_tuple(piece.extents.sizes, piece.extents.rank), view(piece.source),
                        view(piece.destination));
}

int64_t time_of_last_write(const oar_stored_tensor &tensor) {
  struct stat status{};
  fstat(tensor.descriptor, &status);
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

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
    results.append(form ? assemble(owned.checkpoint, *parameter, *form) : nb::none());
  }
  return results;
}

std::shared_ptr<const oar_plan> open_plan(const nb::bytes &path) {
  std::shared_ptr<oar_plan> plan(new oar_plan{}, [](oar_plan *opened) {
    oar_plan_close(opened);
    delete opened;
  });
  if (oar_error error; oar_plan_open(path.c_str(), plan.get(), &error) != OAR_OK)
    throw Refusal("cannot read " + std::string(path.c_str()) + ": " + error.message);
  return plan;
}

SourceParameters::SourceParameters(std::shared_ptr<const oar_plan> plan,
                                   const std::optional<nb::bytes> &path)
    : plan_(std::move(plan)) {
  if (oar_error error; path && oar_open_matching(path->c_str(), &plan_->recipe.parameters,
                                                 &checkpoint_, &error) != OAR_OK)
    throw Refusal(error.message);
  for (size_t i = 0; i < checkpoint_.tensor_count; ++i)
    written_at_.push_back(time_of_last_write(checkpoint_.tensors[i]));
}

nb::list SourceParameters::describe() const {
  nb::list described;
  for (size_t i = 0; i < plan_->recipe.parameters.count; ++i) {
    const oar_parameter &parameter = plan_->recipe.parameters.items[i];
    nb::list pieces;
    for (size_t j = 0; parameter.form_count > 0 && j < parameter.forms[0].piece_count; ++j)
      if (parameter.forms[0].pieces[j].name_count > 0)
        pieces.append(describe_piece(parameter.forms[0].pieces[j]));
    described.append(nb::make_tuple(parameter.name, oar_dtype_name(parameter.dtype),
                                    as_tuple(parameter.shape.sizes, parameter.shape.rank), pieces));
  }
  return described;
}

nb::object SourceParameters::read(size_t index) const {
  if (index >= plan_->recipe.parameters.count)
    throw nb::index_error();
  const oar_parameter &parameter = plan_->recipe.parameters.items[index];
  if (const oar_form *form =
          written_at_.empty() ? nullptr : oar_find_form(&checkpoint_, &parameter)) {
    for (size_t i = 0; i < form->piece_count; ++i)
      require_unchanged(*oar_find_piece(&checkpoint_, &form->pieces[i]));
    return assemble(checkpoint_, parameter, *form);
  }
  const oar_region *region = find_in_artifact(parameter);
  if (!region || !region->data || region->size != parameter.size)
    throw Refusal("the artifact does not hold the frozen parameter " + std::string(parameter.name) +
                  "; give the weights that it was trained with");
  return new_bytearray(region->data, region->size);
}

const oar_region *SourceParameters::find_in_artifact(const oar_parameter &parameter) const {
  const oar_artifact &artifact = plan_->artifact;
  std::string section = kFrozenPrefix + std::string(parameter.name);
  if (const oar_region *frozen = oar_find_section(&artifact, section.c_str()))
    return frozen;
  for (size_t i = 0; i < artifact.weight_count; ++i)
    if (std::strcmp(artifact.weights[i].name, parameter.name) == 0)
      return &artifact.weights[i];
  return nullptr;
}

void SourceParameters::require_unchanged(const oar_stored_tensor &tensor) const {
  if (time_of_last_write(tensor) != written_at_[&tensor - checkpoint_.tensors])
    throw Refusal("the file that gave the frozen parameter " + std::string(tensor.name) +
                  " has been written to since the model was loaded");
}

} // namespace oarlock
