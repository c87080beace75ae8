// What the Python module needs of the dialect, free of MLIR's C++ headers and their flags.
#ifndef OAR_CINTERFACE_H
#define OAR_CINTERFACE_H

#include "mlir-c/IR.h"
#include "oar/Size.h"

namespace oar {

void loadDialect(MlirContext context);
MlirAttribute makeSizes(MlirContext context, const std::vector<Size> &sizes);
// Empty when the attribute is not `#oar.sizes`.
std::optional<std::vector<Size>> readSizes(MlirAttribute attribute);

// These three visit every op of a module, which takes many times as long through the bindings.

// A hash of the ops' identities and of all that they hold. A change to the IR changes it.
size_t fingerprint(MlirOperation root);
// The op must have been verified.
std::string print(MlirOperation root, bool locations);
// Erases the `oar` ops in the module's functions whose results nothing uses.
void eraseUnused(MlirOperation module);

} // namespace oar

#endif
