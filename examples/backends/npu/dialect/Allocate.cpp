// Gives each tile an address in the scratchpad. Tiles whose lives do not overlap share one.
#include "Npu.h"
#include "oar/Extension.h"

using namespace mlir;

namespace {

// A use inside a loop keeps the tile until that loop ends, since the next turn reads it again.
Operation *lastUse(Operation &definition) {
  Operation *last = &definition;
  for (Operation *user : definition.getUsers()) {
    Operation *outermost = definition.getBlock()->findAncestorOpInBlock(*user);
    if (last->isBeforeInBlock(outermost))
      last = outermost;
  }
  return last;
}

// Each slot holds the op after which it is free, or null if it is free already.
void allocate(Block &block, std::vector<Operation *> &slots, int64_t tileBytes) {
  for (Operation &op : block) {
    if (auto loop = dyn_cast<npu::LoopOp>(op))
      allocate(loop.getBody().front(), slots, tileBytes);
    // Before the result is placed, since the vector unit may overwrite its own operand.
    llvm::replace(slots, &op, static_cast<Operation *>(nullptr));
    if (op.getNumResults() == 0)
      continue;
    size_t slot = llvm::find(slots, nullptr) - slots.begin();
    slots.resize(std::max(slots.size(), slot + 1));
    slots[slot] = op.use_empty() ? nullptr : lastUse(op);
    op.setAttr("address", Builder(&op).getI64IntegerAttr(slot * tileBytes));
  }
}

struct Allocate : PassWrapper<Allocate, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(Allocate)

  Allocate() = default;
  Allocate(const Allocate &other) : PassWrapper(other) {}
  StringRef getArgument() const override { return "npu-allocate"; }

  Option<int64_t> capacity{*this, "capacity"};
  Option<int64_t> tileBytes{*this, "tile-bytes"};

  void runOnOperation() override {
    for (npu::KernelOp kernel : getOperation().getOps<npu::KernelOp>()) {
      std::vector<Operation *> slots;
      allocate(kernel.getBody().front(), slots, tileBytes);
      int64_t bytes = slots.size() * tileBytes;
      if (bytes > capacity) {
        emitError(kernel.getLoc())
            << "the kernel needs " << bytes << " bytes of scratchpad, and the chip has "
            << capacity.getValue();
        return signalPassFailure();
      }
      kernel.setScratchpadBytes(bytes);
    }
  }
};

} // namespace

OAR_EXTENSION(npu::NpuDialect, Allocate)
