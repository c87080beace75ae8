// The constraints of CustomOps.td that ODS cannot state.
#include "Rules.h"

using namespace mlir;
using namespace oar;
using namespace oar::verifying;

static bool isOneOfSeveral(Rules rules, CustomOp op) {
  int64_t count = *op.getCount(), index = op.getIndex().value_or(0);
  int64_t operands = op.getInputs().size();
  if (!rules.require(count > 1 && count <= operands, "needs a count from 2 to its ", operands,
                     " operands, but got ", count) ||
      !rules.require(index >= 0 && index < count, "has the index ", index, " among ", count,
                     " results"))
    return false;
  Type stated = op.getInputs()[operands - count + index].getType();
  return rules.require(stated == op.getType(), "needs a result of the type ", stated, ", but got ",
                       op.getType());
}

static bool isArgument(Rules rules, Attribute value, int64_t buffers) {
  if (auto number = dyn_cast<IntegerAttr>(value); number && number.getType().isSignlessInteger(64))
    return rules.require(number.getInt() >= -1 && number.getInt() < buffers, "passes buffer ",
                         number.getInt(), ", but has only ", buffers);
  auto size = dyn_cast<SizesAttr>(value);
  return rules.require(isa<FloatAttr>(value) || (size && size.getSizes().size() == 1),
                       "needs a buffer's number, one size or a float, but got ", value);
}

static bool hasGeometry(Rules rules, CustomOp op) {
  return rules.require(op.getBlocks() && op.getThreads(), "needs blocks and threads for CUDA") &&
         rules.hasCount("sizes of the grid", op.getBlocksAttr().getSizes().size(), 3) &&
         rules.allAtLeast("sizes of a block", *op.getThreads(), 3, 1);
}

LogicalResult CustomOp::verify() {
  Rules rules{*this};
  if (getCount() ? !isOneOfSeveral(rules, *this)
                 : !rules.require(!getIndex(), "has an index, but no count"))
    return failure();
  if (!getPrototype())
    return success(rules.require(!getValues() && !getLibrary() && !getCuda(),
                                 "needs a prototype to make a call"));
  int64_t buffers = getInputs().size() + !getCount();
  return success(rules.require(getLibrary().has_value() != getCuda().has_value(),
                               "needs either a library or a CUDA source") &&
                 rules.require(getValues().has_value(), "needs values for its prototype") &&
                 llvm::all_of(*getValues(),
                              [&](Attribute each) { return isArgument(rules, each, buffers); }) &&
                 (!getCuda() || hasGeometry(rules, *this)));
}
