// How a library built by `oarlock_add_extension` gives its dialects and passes to Oarlock.
#ifndef OAR_EXTENSION_H
#define OAR_EXTENSION_H

#include "mlir/CAPI/IR.h"
#include "mlir/IR/Dialect.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassRegistry.h"

namespace oar::detail {

// MLIR would abort the process on a name that is taken.
template <typename Part> std::string conflictOf(mlir::MLIRContext *context) {
  if constexpr (std::is_base_of_v<mlir::Dialect, Part>) {
    std::string name = Part::getDialectNamespace().str();
    bool isTaken = context->getLoadedDialect(name) ||
                   llvm::is_contained(context->getAvailableDialects(), name);
    return isTaken ? "the dialect " + name : "";
  } else {
    std::string name = Part().getArgument().str();
    if (name.empty())
      return "a pass with no getArgument()";
    return mlir::PassInfo::lookup(name) ? "the pass " + name : "";
  }
}

template <typename Part> void add(mlir::MLIRContext *context) {
  if constexpr (std::is_base_of_v<mlir::Dialect, Part>)
    context->loadDialect<Part>();
  else
    mlir::PassRegistration<Part>();
}

// Adds all of the parts, or else none and names one that cannot be added.
template <typename... Parts> const char *extend(mlir::MLIRContext *context) {
  static std::string conflict;
  if ((... || !(conflict = conflictOf<Parts>(context)).empty()))
    return conflict.c_str();
  (add<Parts>(context), ...);
  return nullptr;
}

} // namespace oar::detail

// Lists the library's dialect classes and pass classes. It stands once, outside any namespace.
#define OAR_EXTENSION(...)                                                                         \
  extern "C" __attribute__((visibility("default"))) const char *oar_extend(MlirContext context) {  \
    return ::oar::detail::extend<__VA_ARGS__>(unwrap(context));                                    \
  }

#endif
