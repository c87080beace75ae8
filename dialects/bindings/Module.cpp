// oarlock_dialects._native: loads the dialect, and gives Python the algebra of sizes and a few
// walks over whole modules.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <csignal>
#include <unistd.h>

#include "mlir-c/Bindings/Python/Interop.h"
#include "oar/CInterface.h"

namespace nb = nanobind;
using oar::Size;

namespace {

Size fromPython(nb::handle value) {
  if (nb::isinstance<Size>(value))
    return nb::cast<Size>(value);
  long long constant = PyLong_AsLongLong(value.ptr());
  if (PyErr_Occurred())
    throw nb::python_error();
  return constant;
}

// A constant becomes an int, so that Python holds each size in one way only.
nb::object toPython(const Size &size) {
  if (!size.isValid())
    throw std::overflow_error("a size overflows 64 bits or divides by zero");
  if (std::optional<int64_t> constant = size.constant())
    return nb::int_(*constant);
  return nb::cast(size, nb::rv_policy::copy);
}

nb::tuple toPython(const std::vector<Size> &sizes) {
  nb::list values;
  for (const Size &size : sizes)
    values.append(toPython(size));
  return nb::tuple(values);
}

nb::tuple terms(const Size &size) {
  nb::list terms;
  for (const oar::Term &term : size.terms()) {
    nb::list factors;
    for (const auto &atom : term.factors)
      factors.append(nb::make_tuple(atom->name, toPython(atom->operands)));
    terms.append(nb::make_tuple(term.coefficient, nb::tuple(factors)));
  }
  return nb::tuple(terms);
}

template <typename Operation>
void defineOperator(nb::class_<Size> &type, const std::string &name, Operation operation) {
  auto isSize = [](nb::handle value) {
    return nb::isinstance<Size>(value) || PyIndex_Check(value.ptr());
  };
  type.def(("__" + name + "__").c_str(), [=](const Size &self, nb::handle other) {
    return isSize(other) ? toPython(operation(self, fromPython(other)))
                         : nb::borrow(Py_NotImplemented);
  });
  type.def(("__r" + name + "__").c_str(), [=](const Size &self, nb::handle other) {
    return isSize(other) ? toPython(operation(fromPython(other), self))
                         : nb::borrow(Py_NotImplemented);
  });
}

// MLIR's objects cross as capsules, so its nanobind need not match ours.
template <typename Handle> Handle unwrap(nb::handle object, Handle (*fromCapsule)(PyObject *)) {
  Handle handle = fromCapsule(object.attr(MLIR_PYTHON_CAPI_PTR_ATTR).ptr());
  if (!handle.ptr)
    throw nb::python_error();
  return handle;
}

// Until the next call with no message, a crash prints this one and exits with 1.
void exitOnCrash(const std::string &message) {
  static std::string lastWords;
  static char spareStack[1 << 16];
  static struct {
    int signal;
    struct sigaction earlier;
  } crashes[] = {{SIGABRT, {}}, {SIGSEGV, {}}, {SIGILL, {}}, {SIGFPE, {}}, {SIGTRAP, {}}};
  static stack_t earlierStack;
  if (message.empty() == lastWords.empty())
    return;
  lastWords = message;
  struct sigaction action = {};
  action.sa_flags = SA_ONSTACK;
  action.sa_handler = [](int) {
    [[maybe_unused]] ssize_t written = write(STDERR_FILENO, lastWords.data(), lastWords.size());
    _exit(1);
  };
  stack_t stack = {spareStack, 0, sizeof spareStack};
  message.empty() ? sigaltstack(&earlierStack, nullptr) : sigaltstack(&stack, &earlierStack);
  for (auto &[signal, earlier] : crashes)
    message.empty() ? sigaction(signal, &earlier, nullptr) : sigaction(signal, &action, &earlier);
}

} // namespace

NB_MODULE(_native, module) {
  // Caches of sizes outlive the module at exit.
  nb::set_leak_warnings(false);

  nb::class_<Size> type(module, "Symbolic");
  defineOperator(type, "add", std::plus<Size>());
  defineOperator(type, "sub", std::minus<Size>());
  defineOperator(type, "mul", std::multiplies<Size>());
  defineOperator(type, "floordiv", Size::floorDiv);
  defineOperator(type, "mod",
                 [](const Size &a, const Size &b) { return a - b * Size::floorDiv(a, b); });
  type.def("__neg__", [](const Size &self) { return toPython(self * -1); })
      .def(
          "__eq__",
          [](const Size &self, nb::handle other) {
            return nb::isinstance<Size>(other) && self == nb::cast<const Size &>(other);
          },
          nb::arg().none())
      .def("__hash__",
           [](const Size &self) { return Py_hash_t(std::hash<std::string>()(self.text()) >> 1); })
      .def("__repr__", &Size::text)
      .def("terms", terms);

  module.def("dimension", &Size::dimension);
  module.def("minimum", [](nb::handle a, nb::handle b) {
    return toPython(Size::min(fromPython(a), fromPython(b)));
  });
  module.def("maximum", [](nb::handle a, nb::handle b) {
    return toPython(Size::max(fromPython(a), fromPython(b)));
  });

  module.def("exit_on_crash", exitOnCrash);
  module.def("load_dialect", [](nb::handle context) {
    oar::loadDialect(unwrap(context, mlirPythonCapsuleToContext));
  });
  module.def("make_sizes", [](nb::handle context, nb::iterable values) {
    std::vector<Size> sizes;
    for (nb::handle value : values)
      toPython(sizes.emplace_back(fromPython(value)));
    MlirAttribute attribute = oar::makeSizes(unwrap(context, mlirPythonCapsuleToContext), sizes);
    return nb::steal(mlirPythonAttributeToCapsule(attribute));
  });
  module.def("read_sizes", [](nb::handle attribute) -> nb::object {
    auto sizes = oar::readSizes(unwrap(attribute, mlirPythonCapsuleToAttribute));
    return sizes ? nb::object(toPython(*sizes)) : nb::none();
  });

  module.def("fingerprint", [](nb::handle op) {
    return oar::fingerprint(unwrap(op, mlirPythonCapsuleToOperation));
  });
  module.def("print_verified", [](nb::handle op, bool locations) {
    return oar::print(unwrap(op, mlirPythonCapsuleToOperation), locations);
  });
  module.def("erase_unused",
             [](nb::handle op) { oar::eraseUnused(unwrap(op, mlirPythonCapsuleToOperation)); });
}
