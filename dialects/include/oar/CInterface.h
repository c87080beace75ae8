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

} // namespace oar

#endif
