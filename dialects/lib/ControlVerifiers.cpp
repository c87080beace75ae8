// The constraints of ControlOps.td that ODS cannot state.
#include "Rules.h"

using namespace mlir;
using namespace oar;
using namespace oar::verifying;

LogicalResult RepeatOp::verify() {
  Rules rules{*this};
  auto isCarry = [](Value value) { return value.getDefiningOp<CarryOp>() != nullptr; };
  int64_t limit = getLimit().value_or(1);
  return success(rules.require(!getCarried().empty() && llvm::all_of(getCarried(), isCarry),
                               "needs one or more variables, each an oar.carry") &&
                 rules.require(limit >= 1, "needs a limit of at least 1, but got ", limit));
}

LogicalResult LeaveOp::verify() {
  Rules rules{*this};
  auto loop = getLoop().getDefiningOp<RepeatOp>();
  if (!rules.require(loop != nullptr, "can only leave an oar.repeat"))
    return failure();
  int64_t index = getIndex(), count = loop.getCarried().size();
  if (!rules.require(index >= 0 && index < count, "has the index ", index, " among ", count,
                     " variables"))
    return failure();
  Type type = loop.getCarried()[index].getType();
  return success(rules.require(type == getType(), "needs a result of the type ", type, ", but got ",
                               getType()));
}
