// The constraints of ExpertOps.td that ODS cannot state.
#include "Rules.h"

using namespace mlir;
using namespace oar;
using namespace oar::verifying;

static bool multipliesByStack(Rules rules, Value lhs, Value rhs) {
  if (!rules.require(rank(lhs) == 2 && rank(rhs) == 3, "needs a matrix and a stack of them, ",
                     "but got ", text(shape(lhs)), " and ", text(shape(rhs))))
    return false;
  Shape left = shape(lhs), right = shape(rhs);
  return rules.hasShape("matrices", rhs, {right[0], left[1], right[2]}) &&
         rules.gives({left[0], right[2]}) && rules.multiplies({lhs, rhs});
}

LogicalResult RoutedMatmulOp::verify() {
  Rules rules{*this};
  return success(multipliesByStack(rules, getLhs(), getRhs()) &&
                 rules.hasShape("choices", getChoices(), {shape(getLhs())[0]}));
}

LogicalResult RoutedOuterOp::verify() {
  Rules rules{*this};
  if (!rules.require(rank(getLhs()) == 2 && rank(getResult()) == 3,
                     "needs rows, and gives a stack of matrices"))
    return failure();
  Shape left = shape(getLhs()), stack = shape(getResult());
  return success(rules.hasShape("second rows", getRhs(), {left[0], stack[2]}) &&
                 rules.hasShape("choices", getChoices(), {left[0]}) &&
                 rules.gives({stack[0], left[1], stack[2]}) &&
                 rules.multiplies({getLhs(), getRhs()}));
}

LogicalResult GroupedMatmulOp::verify() {
  Rules rules{*this};
  return success(multipliesByStack(rules, getLhs(), getRhs()) &&
                 rules.hasShape("an order", getOrder(), {shape(getLhs())[0]}) &&
                 rules.hasShape("ends", getEnds(), {shape(getRhs())[0]}));
}
