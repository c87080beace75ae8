// Registers the dialect's ops, and verifies what ODS cannot.
#include "Npu.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/TypeSwitch.h"

#include "NpuDialect.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "NpuTypes.cpp.inc"
#define GET_OP_CLASSES
#include "NpuOps.cpp.inc"

using namespace mlir;

void npu::NpuDialect::initialize() {
  addTypes<TileType>();
  addOperations<
#define GET_OP_LIST
#include "NpuOps.cpp.inc"
      >();
}

static LogicalResult verifyNames(Operation &op, const std::vector<oar::Size> &sizes,
                                 const llvm::StringSet<> &known) {
  for (const oar::Size &size : sizes)
    for (const oar::Term &term : size.terms())
      for (const auto &atom : term.factors) {
        if (atom->operands.empty() && !known.contains(atom->name))
          return op.emitOpError() << "uses " << atom->name << ", which is in no register";
        if (failed(verifyNames(op, atom->operands, known)))
          return failure();
      }
  return success();
}

static LogicalResult verifyBlock(Block &block, const llvm::StringSet<> &known) {
  for (Operation &op : block) {
    for (NamedAttribute entry : op.getAttrs())
      if (auto sizes = dyn_cast<oar::SizesAttr>(entry.getValue()))
        if (failed(verifyNames(op, sizes.getSizes(), known)))
          return failure();
    if (auto loop = dyn_cast<npu::LoopOp>(op)) {
      llvm::StringSet<> inside = known;
      if (!inside.insert(loop.getVariable()).second)
        return op.emitOpError() << "counts " << loop.getVariable() << ", which is in use";
      if (failed(verifyBlock(loop.getBody().front(), inside)))
        return failure();
    }
  }
  return success();
}

LogicalResult npu::KernelOp::verifyRegions() {
  llvm::StringSet<> known;
  known.insert_range(getScalars().getAsValueRange<StringAttr>());
  return verifyBlock(getBody().front(), known);
}
