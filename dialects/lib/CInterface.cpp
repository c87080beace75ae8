#include "oar/CInterface.h"

#include "mlir/CAPI/IR.h"
#include "oar/Attributes.h"

void oar::loadDialect(MlirContext context) { unwrap(context)->loadDialect<OarDialect>(); }

MlirAttribute oar::makeSizes(MlirContext context, const std::vector<Size> &sizes) {
  return wrap(SizesAttr::get(unwrap(context), sizes));
}

std::optional<std::vector<oar::Size>> oar::readSizes(MlirAttribute attribute) {
  if (auto sizes = llvm::dyn_cast<SizesAttr>(unwrap(attribute)))
    return sizes.getSizes();
  return std::nullopt;
}
