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

size_t oar::fingerprint(MlirOperation root) {
  llvm::hash_code hash(0);
  auto add = [&](const auto &...parts) { hash = llvm::hash_combine(hash, parts...); };
  unwrap(root)->walk([&](mlir::Operation *op) {
    add(op, op->getBlock(), op->getName(), op->getLoc(), op->getRawDictionaryAttrs(),
        op->hashProperties());
    for (mlir::Value operand : op->getOperands())
      add(operand);
    for (mlir::Type type : op->getResultTypes())
      add(type);
    for (mlir::Block *successor : op->getSuccessors())
      add(successor);
    for (mlir::Region &region : op->getRegions())
      for (mlir::Block &block : region) {
        add(&region, &block);
        for (mlir::BlockArgument argument : block.getArguments())
          add(argument, argument.getType(), argument.getLoc());
      }
  });
  return hash;
}

std::string oar::print(MlirOperation root, bool locations) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  stream.SetBuffered();
  unwrap(root)->print(stream, mlir::OpPrintingFlags().enableDebugInfo(locations).assumeVerified());
  stream.flush();
  return text;
}

void oar::eraseUnused(MlirOperation module) {
  for (mlir::Operation &function : unwrap(module)->getRegion(0).getOps()) {
    if (function.getName().getStringRef() != "func.func")
      continue;
    for (mlir::Block &block : function.getRegion(0))
      for (mlir::Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
        if (op.getNumResults() && op.use_empty() &&
            llvm::isa_and_present<OarDialect>(op.getDialect()))
          op.erase();
  }
}
