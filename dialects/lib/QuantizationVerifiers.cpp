// The constraints of QuantizationOps.td that ODS cannot state.
#include "Rules.h"
#include <cmath>

using namespace mlir;
using namespace oar;
using namespace oar::verifying;

static bool hasOneForEachBlock(Rules rules, StringRef what, Value each, Value whole,
                               ArrayRef<int64_t> block) {
  if (!rules.allAtLeast("block extents", block, rank(whole), 0))
    return false;
  Shape counts;
  for (auto [size, extent] : llvm::zip(shape(whole), block))
    counts.push_back(extent == 0 ? Size(1) : Size::floorDiv(size + (extent - 1), extent));
  return rules.hasShape(what, each, counts);
}

static bool suitsRule(Rules rules, StringRef rule, Value overall) {
  bool isTwoLevel = rule == "two_level";
  return rules.require(isTwoLevel == bool(overall), isTwoLevel ? "needs" : "takes no",
                       " overall maximum with the rule ", rule) &&
         (!overall || rules.hasShape("an overall maximum", overall, {}));
}

LogicalResult AmaxOp::verify() {
  return success(hasOneForEachBlock({*this}, "a result", getResult(), getInput(), getBlock()));
}

LogicalResult ScalesOp::verify() {
  Rules rules{*this};
  Type element = getElementTypeOrSelf(getResult());
  bool fits = getRule() == "shared_exponent" ? isa<Float8E8M0FNUType>(element)
              : getRule() == "two_level"     ? isa<Float8E4M3FNType>(element)
                                             : element.isF32();
  double largest = getLargest().convertToDouble();
  return success(
      rules.gives(shape(getAmax())) && suitsRule(rules, getRule(), getOverall()) &&
      rules.require(fits, "cannot give scales of type ", element, " by the rule ", getRule()) &&
      rules.require(largest > 0 && std::isfinite(largest), "needs a positive largest code"));
}

LogicalResult QuantizeOp::verify() {
  Rules rules{*this};
  return success(rules.gives(shape(getInput())) && suitsRule(rules, getRule(), getOverall()) &&
                 hasOneForEachBlock(rules, "maxima", getAmax(), getInput(), getBlock()));
}

LogicalResult QuantizeRandomlyOp::verify() {
  Rules rules{*this};
  return success(rules.gives(shape(getInput())) && suitsRule(rules, getRule(), getOverall()) &&
                 rules.hasShape("noise", getNoise(), shape(getInput())) &&
                 hasOneForEachBlock(rules, "maxima", getAmax(), getInput(), getBlock()));
}

LogicalResult DequantizeOp::verify() {
  Rules rules{*this};
  return success(rules.gives(shape(getCodes())) &&
                 hasOneForEachBlock(rules, "scales", getScales(), getCodes(), getBlock()));
}

LogicalResult ScaledMatmulOp::verify() {
  Rules rules{*this};
  Shape lhs = shape(getLhs()), rhs = shape(getRhs());
  if (!rules.require(lhs.size() >= 2 && rhs.size() == 2, "needs matrices, but got ", text(lhs),
                     " and ", text(rhs)) ||
      !rules.hasShape("a right operand", getRhs(), {lhs.back(), rhs.back()}))
    return failure();
  lhs.back() = rhs.back();
  auto left = getLhsBlock(), right = getRhsBlock();
  Type element = getElementTypeOrSelf(getLhs()), sums = getElementTypeOrSelf(getResult());
  bool isExact =
      element.isInteger() && getElementTypeOrSelf(getRhs()).isInteger() && !left && !right;
  bool isCode = element.getIntOrFloatBitWidth() <= 8 && !element.isUnsignedInteger() &&
                !isa<Float8E8M0FNUType>(element);
  return success(
      rules.gives(lhs) &&
      rules.hasCount("tensors of scales", getScales().size(), bool(left) + bool(right)) &&
      rules.require(!left || isCode, "has scales for a left operand of ", element) &&
      (!left || hasOneForEachBlock(rules, "left scales", getScales().front(), getLhs(), *left)) &&
      (!right || hasOneForEachBlock(rules, "right scales", getScales().back(), getRhs(), *right)) &&
      rules.require(!getTf32() || element.isF32(), "needs f32 for tf32, but got ", element) &&
      rules.require(isExact != sums.isF32(), "sums in ", isExact ? "i32" : "f32", ", not ", sums));
}

LogicalResult LinearOp::verify() {
  Rules rules{*this};
  bool isForward = getProduct() == "forward", givesWeight = getProduct() == "weight_gradient";
  Shape lhs = shape(getLhs()), rhs = shape(getRhs());
  if (!rules.require(lhs.size() >= 2 && rhs.size() == (givesWeight ? lhs.size() : 2),
                     "needs matrices, but got ", text(lhs), " and ", text(rhs)))
    return failure();
  Size own = lhs.back();
  bool ownIsFirst = (isForward || givesWeight) != getTransposed();
  Size other = givesWeight || ownIsFirst ? rhs.back() : rhs.front();
  Shape weight = ownIsFirst ? Shape{own, other} : Shape{other, own};
  lhs.back() = other;
  return success(rules.hasShape("a right operand", getRhs(), givesWeight ? lhs : weight) &&
                 rules.gives(givesWeight ? weight : lhs));
}

LogicalResult UnpackOp::verify() {
  Rules rules{*this};
  Shape expected = shape(getInput());
  if (!rules.require(!expected.empty(), "needs an axis to unpack along"))
    return failure();
  expected.back() = expected.back() * 2;
  return success(rules.gives(expected));
}
