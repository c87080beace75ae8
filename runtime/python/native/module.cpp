// oarlock_runtime._native: the C API over flat lists of arrays. _native.pyi has its types.

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include "devices.h"
#include "generation.h"
#include "gpu_outputs.h"
#include "input_view.h"
#include "job.h"
#include "oarlock.h"
#include "output_allocator.h"
#include "parameters.h"
#include "refusal.h"

extern "C" {
#include "checksum.h"
#include "context.h"
#include "model.h"
}

namespace nb = nanobind;

namespace oarlock {
namespace {

// Paths, and messages cut short, need not be UTF-8.
nb::object decode(const char *text) {
  PyObject *decoded = PyUnicode_DecodeUTF8(text, std::strlen(text), "replace");
  if (!decoded)
    throw nb::python_error();
  return nb::steal(decoded);
}

nb::object numpy_dtype(oar_dtype dtype) {
  // ml_dtypes teaches NumPy these names. It is slow to import.
  if (dtype == OAR_BFLOAT16 || (dtype >= OAR_FLOAT8_E4M3FN && dtype <= OAR_FLOAT4_E2M1FN))
    nb::module_::import_("ml_dtypes");
  return nb::module_::import_("numpy").attr("dtype")(oar_dtype_name(dtype));
}

nb::tuple describe(const oar_tensor_info &info) {
  nb::list shape, example_shape;
  for (int32_t axis = 0; axis < info.rank; ++axis) {
    const char *dynamic = info.dynamic_sizes[axis];
    shape.append(dynamic ? decode(dynamic) : nb::int_(info.shape[axis]));
    example_shape.append(info.example_shape[axis]);
  }
  return nb::make_tuple(decode(info.name), oar_dtype_name(info.dtype), nb::tuple(shape),
                        info.optional, nb::tuple(example_shape));
}

struct Model {
  Model(const nb::bytes &path, const std::optional<nb::bytes> &device, int32_t threads,
        const std::optional<nb::bytes> &weights, double timeout) {
    oar_load_options options{sizeof options, device ? device->c_str() : nullptr, threads,
                             weights ? weights->c_str() : nullptr, timeout};
    const char *file = path.c_str();
    oar_model *loaded;
    call_without_gil(
        [&](oar_error *error) { return oar_model_load(file, &options, &loaded, error); });
    model.reset(loaded);
    use_entry_point(nullptr);
    for (size_t i = 0; const oar_tensor_info *info = oar_state_info(loaded, i); ++i)
      states.append(describe(*info));
  }

  // Contexts that were made before it must not be used again.
  void use_entry_point(const char *name) {
    const oar_entry_point *chosen = oar_model_entry_point(model.get(), name);
    if (!chosen)
      throw nb::value_error("the model has no such entry point");
    entry_point = chosen;
    inputs = nb::list();
    outputs = nb::list();
    input_dtypes.clear();
    output_dtypes.clear();
    for (size_t i = 0; const oar_tensor_info *info = oar_input_info(entry_point, i); ++i) {
      inputs.append(describe(*info));
      input_dtypes.push_back(numpy_dtype(info->dtype));
    }
    for (size_t i = 0; const oar_tensor_info *info = oar_output_info(entry_point, i); ++i) {
      outputs.append(describe(*info));
      output_dtypes.push_back(numpy_dtype(info->dtype));
    }
  }

  std::optional<nb::bytes> section(const char *name) const {
    size_t size;
    const void *data = oar_model_section(model.get(), name, &size);
    return data ? std::optional(nb::bytes(data, size)) : std::nullopt;
  }

  std::unique_ptr<oar_model, decltype(&oar_model_free)> model{nullptr, oar_model_free};
  const oar_entry_point *entry_point;
  nb::list inputs, outputs, states;
  std::vector<nb::object> input_dtypes, output_dtypes;
  // This output stays on the host, wherever the inputs are.
  std::optional<size_t> host_output;
};

struct Timing {
  const char *kernel;
  const char *label;
  double seconds;
};

class Context {
public:
  explicit Context(const Model &model)
      : model_(model), inputs_(model.input_dtypes.size()), outputs_(model.output_dtypes.size()) {
    oar_context *created;
    call_without_gil(
        [&](oar_error *error) { return oar_context_create(model.model.get(), &created, error); });
    context_.reset(created);
  }

  nb::list run(const nb::list &arrays) { return run_with(arrays, nullptr); }

  int32_t variant() const { return oar_context_variant(context_.get()); }

  nb::list profile(const nb::list &arrays) {
    std::vector<Timing> timings;
    auto report = [](void *list, const char *kernel, const char *label, double seconds) noexcept {
      static_cast<std::vector<Timing> *>(list)->push_back({kernel, label, seconds});
    };
    oar_profile request{{sizeof request, OAR_EXTENSION_PROFILE, nullptr}, report, &timings};
    run_with(arrays, &request.extension);
    nb::list rows;
    for (const Timing &timing : timings)
      rows.append(nb::make_tuple(decode(timing.kernel), decode(timing.label), timing.seconds));
    return rows;
  }

  void generate(const Tokens &prompt, const std::optional<Tokens> &mask, int64_t max_new_tokens,
                double temperature, int64_t top_k, double top_p, uint64_t seed,
                const nb::callable &receive) {
    oar_generation request{};
    request.max_new_tokens = max_new_tokens;
    request.temperature = temperature;
    request.top_k = top_k;
    request.top_p = top_p;
    request.seed = seed;
    oarlock::generate(context_.get(), prompt, mask, request, receive);
  }

  nb::object read_state(size_t index) {
    const oar_tensor_info &info = state_info(index);
    nb::object dtype = numpy_dtype(info.dtype);
    nb::object array = nb::module_::import_("numpy").attr("empty")(describe(info)[2], dtype);
    InputView view;
    oar_tensor tensor = view.open(array, info, dtype);
    call_without_gil([&](oar_error *error) {
      return oar_read_state(context_.get(), info.name, &tensor, error);
    });
    return array;
  }

  void write_state(size_t index, nb::handle array) {
    oar_tensor_info info = state_info(index);
    info.written = false;
    InputView view;
    oar_tensor tensor = view.open(array, info, numpy_dtype(info.dtype));
    call_without_gil([&](oar_error *error) {
      return oar_write_state(context_.get(), info.name, &tensor, error);
    });
  }

  // Counted here, so that no Python, not even a signal's handler, sees it lag behind the state.
  uint64_t calls = 0;
  // A call has failed in a way that may have left the state half updated.
  bool is_doubtful = false;

private:
  const oar_tensor_info &state_info(size_t index) const {
    if (const oar_tensor_info *info = oar_state_info(model_.model.get(), index))
      return *info;
    throw nb::index_error();
  }

  nb::list run_with(const nb::list &arrays, const oar_extension *extensions) {
    if (arrays.size() != inputs_.size())
      throw nb::value_error("the list must have an entry for each input");
    std::vector<InputView> views(inputs_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      nb::object array = arrays[i];
      const oar_tensor_info &info = *oar_input_info(model_.entry_point, i);
      inputs_[i] =
          array.is_none() ? oar_tensor{} : views[i].open(array, info, model_.input_dtypes[i]);
    }
    oar_call call{sizeof call,    extensions,      model_.entry_point, inputs_.data(),
                  inputs_.size(), outputs_.data(), outputs_.size()};
    if (oar_error error; oar_infer_outputs(context_.get(), &call, &error) != OAR_OK)
      throw Refusal(error.message);
    nb::list results = allocate_outputs();
    call_without_gil([&](oar_error *error) {
      // A checkpoint may have changed it. It picks the checks for corruption, and names the step.
      context_->calls = calls;
      oar_status status = oar_run(context_.get(), &call, error);
      is_doubtful |= status != OAR_OK && status != OAR_INVALID_ARGUMENT &&
                     status != OAR_CHECK_FAILED && status != OAR_CORRUPT_RESULT;
      return status;
    });
    ++calls;
    return results;
  }

  // They follow the inputs onto the GPU. A model that is not on one refuses such inputs.
  nb::list allocate_outputs() {
    const oar_driver &driver = model_.model->driver;
    auto is_on_gpu = [](const oar_tensor &input) { return input.on_device; };
    if (std::none_of(inputs_.begin(), inputs_.end(), is_on_gpu) ||
        std::strcmp(driver.api->name, "cuda") != 0)
      return allocator_.allocate(outputs_, model_.output_dtypes);
    if (!gpu_outputs_)
      gpu_outputs_.emplace(driver.index);
    nb::list results = gpu_outputs_->allocate(outputs_, model_.output_dtypes);
    if (std::optional<size_t> index = model_.host_output) {
      std::vector<oar_tensor> kept{outputs_.at(*index)};
      results[*index] = nb::object(allocator_.allocate(kept, {model_.output_dtypes[*index]})[0]);
      outputs_[*index] = kept[0];
    }
    return results;
  }

  const Model &model_;
  std::unique_ptr<oar_context, decltype(&oar_context_free)> context_{nullptr, oar_context_free};
  std::vector<oar_tensor> inputs_, outputs_;
  OutputAllocator allocator_;
  std::optional<GpuOutputs> gpu_outputs_;
};

// Without the frozen parameters, which may be as large as the model.
nb::dict sections_of(const oar_artifact &artifact) {
  nb::dict sections;
  for (size_t i = 0; i < artifact.section_count; ++i) {
    const oar_region &section = artifact.sections[i];
    if (std::strncmp(section.name, kFrozenPrefix, sizeof kFrozenPrefix - 1) != 0)
      sections[decode(section.name)] = nb::bytes(section.data, section.size);
  }
  return sections;
}

nb::dict read_sections(const nb::bytes &path) { return sections_of(open_plan(path)->artifact); }

uint64_t checksum(const nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu> &bytes) {
  nb::gil_scoped_release released;
  return oar_checksum(bytes.data(), bytes.size());
}

PyObject *corrupt_result_type, *corrupt_state_type;

void translate_refusal(const std::exception_ptr &thrown, void *error_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Refusal &refusal) {
    PyObject *type = refusal.status == OAR_CORRUPT_RESULT  ? corrupt_result_type
                     : refusal.status == OAR_CORRUPT_STATE ? corrupt_state_type
                                                           : static_cast<PyObject *>(error_type);
    PyErr_SetObject(type, decode(refusal.what()).ptr());
  }
}

} // namespace
} // namespace oarlock

NB_MODULE(_native, module) {
  using namespace oarlock;

  PyObject *error_type = PyErr_NewExceptionWithDoc(
      "oarlock_runtime.Error", "Oarlock's refusal of a model, an artifact or an input.", nullptr,
      nullptr);
  module.attr("Error") = nb::handle(error_type);
  corrupt_result_type = PyErr_NewExceptionWithDoc(
      "oarlock_runtime.CorruptResultError",
      "The hardware has miscomputed. No state has changed, so the call may be made again.",
      error_type, nullptr);
  module.attr("CorruptResultError") = nb::handle(corrupt_result_type);
  corrupt_state_type = PyErr_NewExceptionWithDoc(
      "oarlock_runtime.CorruptStateError",
      "The hardware has miscomputed, and the state may be damaged. Load a checkpoint.", error_type,
      nullptr);
  module.attr("CorruptStateError") = nb::handle(corrupt_state_type);
  nb::register_exception_translator(translate_refusal, error_type);

  nb::class_<Model>(module, "Model")
      .def(nb::init<const nb::bytes &, const std::optional<nb::bytes> &, int32_t,
                    const std::optional<nb::bytes> &, double>(),
           nb::arg("path"), nb::arg("device").none(), nb::arg("threads"), nb::arg("weights").none(),
           nb::arg("timeout"))
      .def("use_entry_point", &Model::use_entry_point)
      .def_ro("inputs", &Model::inputs)
      .def_ro("outputs", &Model::outputs)
      .def_ro("states", &Model::states)
      .def_rw("host_output", &Model::host_output)
      .def_prop_ro("has_state",
                   [](const Model &self) { return oar_model_has_state(self.model.get()); })
      .def_prop_ro("max_length",
                   [](const Model &self) { return oar_model_max_length(self.model.get()); })
      .def_prop_ro("rank", [](const Model &self) { return oar_model_rank(self.model.get()); })
      .def_prop_ro("is_sharded", [](const Model &self) { return self.model->ranks.job != nullptr; })
      .def_prop_ro("mesh",
                   [](const Model &self) {
                     const oar_mesh &mesh = self.model->plan.artifact.mesh;
                     nb::dict sizes;
                     for (size_t axis = 0; axis < mesh.axis_count; ++axis)
                       sizes[decode(mesh.names[axis])] = mesh.sizes[axis];
                     return sizes;
                   })
      .def("section", &Model::section)
      .def("sections", [](const Model &self) { return sections_of(self.model->plan.artifact); });

  nb::class_<Context>(module, "Context")
      .def(nb::init<const Model &>(), nb::keep_alive<1, 2>())
      .def("run", &Context::run)
      .def("generate", &Context::generate, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("profile", &Context::profile)
      .def_prop_ro("variant", &Context::variant)
      .def_rw("calls", &Context::calls)
      .def_rw("is_doubtful", &Context::is_doubtful)
      .def("read_state", &Context::read_state)
      .def("write_state", &Context::write_state);

  nb::class_<SourceParameters>(module, "SourceParameters")
      .def(
          "__init__",
          [](SourceParameters *self, const Model &model, const std::optional<nb::bytes> &path) {
            new (self) SourceParameters({&model.model->plan, [](const oar_plan *) {}}, path);
          },
          nb::arg("model"), nb::arg("path").none(), nb::keep_alive<1, 2>())
      .def(
          "__init__",
          [](SourceParameters *self, const nb::bytes &model, const std::optional<nb::bytes> &path) {
            new (self) SourceParameters(open_plan(model), path);
          },
          nb::arg("model"), nb::arg("path").none())
      .def("describe", &SourceParameters::describe)
      .def("read", &SourceParameters::read);

  GpuOutputs::bind_tensor_class(module);
  bind_devices(module);
  bind_job(module);

  module.def("checksum", &checksum, nb::arg().noconvert());
  module.def("read_parameters", &read_parameters);
  module.def("read_sections", &read_sections);
  // A daemon thread that is inside a call at exit still holds its objects.
  nb::set_leak_warnings(false);
}
