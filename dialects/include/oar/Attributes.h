// The dialect class, `#oar.sizes`, and the shapes that tensor types carry in it.
#ifndef OAR_ATTRIBUTES_H
#define OAR_ATTRIBUTES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "oar/Size.h"

#include "OarDialect.h.inc"

namespace oar {
inline llvm::hash_code hash_value(const std::vector<Size> &sizes) {
  llvm::hash_code hash = sizes.size();
  for (const Size &size : sizes)
    hash = llvm::hash_combine(hash, size.text());
  return hash;
}
} // namespace oar

#define GET_ATTRDEF_CLASSES
#include "OarAttributes.h.inc"

namespace oar {

using Shape = std::vector<Size>;

// A ranked tensor whose dynamic sizes, if it has any, are all named by its encoding.
bool hasNamedSizes(mlir::Type type);
Shape shapeOf(mlir::Type type);

mlir::ParseResult parseSize(mlir::AsmParser &parser, Size &size);
mlir::ParseResult parseSizeList(mlir::AsmParser &parser, mlir::AsmParser::Delimiter delimiter,
                                Shape &sizes);
std::string joinSizes(const Shape &sizes);

} // namespace oar

#endif
