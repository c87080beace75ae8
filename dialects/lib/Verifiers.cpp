// The constraints that ODS cannot state.
#include "Rules.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "oar/Ops.h"
#include "llvm/ADT/StringExtras.h"
#include <cmath>
#include <numeric>

using namespace mlir;
using namespace oar;
using namespace oar::verifying;

LogicalResult DimOp::verify() {
  Rules rules{*this};
  int64_t minimum = getMinimum(), maximum = getMaximum(), example = getExample();
  auto isWordCharacter = [](char c) { return llvm::isAlnum(c) || c == '_'; };
  return success(rules.require(!getName().empty() && llvm::isAlpha(getName()[0]) &&
                                   llvm::all_of(getName(), isWordCharacter),
                               "needs a letter, then letters, digits or '_', but got '", getName(),
                               "'") &&
                 rules.require(0 <= minimum && minimum <= example && example <= maximum,
                               "needs 0 <= minimum <= example <= maximum, but got ", minimum, ", ",
                               example, " and ", maximum));
}

LogicalResult WeightOp::verify() { return success(Rules{*this}.isStatic()); }
LogicalResult StateOp::verify() { return success(Rules{*this}.isStatic()); }
LogicalResult FullOp::verify() { return success(Rules{*this}.fillsWith(getValue())); }
LogicalResult IotaOp::verify() { return success(Rules{*this}.isAxis(getAxis(), rank(*this))); }

LogicalResult UpdateOp::verify() {
  Rules rules{*this};
  auto overwritesTarget = [&](OpOperand &use) {
    return isa<UpdateOp>(use.getOwner()) && use.getOperandNumber() == 0;
  };
  return success(
      rules.require(isa<BlockArgument>(getTarget()) || getTarget().getDefiningOp<StateOp>(),
                    "can only overwrite an input or a state") &&
      rules.require(llvm::count_if(getTarget().getUses(), overwritesTarget) == 1,
                    "overwrites a target that another update overwrites too"));
}

LogicalResult AppendOp::verify() {
  Rules rules{*this};
  auto cache = shape(getCache()), rows = shape(getRows());
  bool fits = !rows.empty() && rows.size() == cache.size() &&
              std::equal(rows.begin() + 1, rows.end(), cache.begin() + 1);
  return success(rules.require(isa<BlockArgument>(getCache()) && getCache().hasOneUse(),
                               "can only write to an input that has no other use") &&
                 rules.keepsElementType(getRows()) &&
                 rules.require(fits, "needs rows of the same shape as the cache's"));
}

LogicalResult CastOp::verify() { return success(Rules{*this}.gives(shape(getInput()))); }

LogicalResult BitcastOp::verify() {
  Rules rules{*this};
  Type from = getElementTypeOrSelf(getInput()), to = getElementTypeOrSelf(getResult());
  unsigned bits = from.getIntOrFloatBitWidth();
  bool fits = bits == 4 ? to.isUnsignedInteger(8) : bits == to.getIntOrFloatBitWidth();
  return success(rules.gives(shape(getInput())) &&
                 rules.require(fits, "cannot see ", from, " as ", to, ", which has another width"));
}

LogicalResult ReshapeOp::verify() {
  Rules rules{*this};
  Size before = elementCount(shape(getInput())), after = elementCount(shape(getResult()));
  return success(rules.keepsElementType(getInput()) &&
                 rules.require(before.isValid() && before == after,
                               "changes the element count from ", before.text(), " to ",
                               after.text()));
}

LogicalResult TransposeOp::verify() {
  Rules rules{*this};
  Shape input = shape(getInput()), expected;
  SmallVector<int64_t> sorted(getPermutation());
  llvm::sort(sorted);
  if (!rules.require(llvm::equal(sorted, llvm::seq<int64_t>(input.size())),
                     "needs a permutation of ", input.size(), " axes, but got ",
                     text(getPermutation())))
    return failure();
  for (int64_t axis : getPermutation())
    expected.push_back(input[axis]);
  return success(rules.keepsElementType(getInput()) && rules.gives(expected));
}

LogicalResult BroadcastOp::verify() {
  Rules rules{*this};
  Shape result = shape(getResult()), expected;
  if (!rules.areAscendingAxes(getAxes(), result.size()))
    return failure();
  for (int64_t axis : getAxes())
    expected.push_back(result[axis]);
  return success(rules.keepsElementType(getInput()) &&
                 rules.hasShape("an input", getInput(), expected));
}

LogicalResult SliceOp::verify() {
  Rules rules{*this};
  Shape input = shape(getInput()), result = shape(getResult());
  const Shape &starts = getStarts().getSizes();
  if (!rules.keepsElementType(getInput()) ||
      !rules.hasCount("starts", starts.size(), input.size()) ||
      !rules.hasCount("steps", getSteps().size(), input.size()) ||
      !rules.hasCount("result axes", result.size(), input.size()))
    return failure();
  for (auto [length, count, start, step] : llvm::zip(input, result, starts, getSteps())) {
    if (!rules.require(step != 0, "has a step of 0"))
      return failure();
    // What depends on the ranges of dimensions is left to the check-sizes pass.
    for (const Size &position : {start, start + (count - 1) * step})
      if (!rules.require(count == 0 || !count.constant() ||
                             (position.isValid() && !isNegative(position) &&
                              !isNegative(length - 1 - position)),
                         "reads position ", position.text(), " of an axis of size ", length.text()))
        return failure();
  }
  return success();
}

LogicalResult PadOp::verify() {
  Rules rules{*this};
  Shape input = shape(getInput()), expected;
  const Shape &lows = getLow().getSizes(), &highs = getHigh().getSizes();
  if (!rules.keepsElementType(getInput()) || !rules.fillsWith(getValue()) ||
      !rules.hasCount("low sizes", lows.size(), input.size()) ||
      !rules.hasCount("high sizes", highs.size(), input.size()) ||
      !rules.allAtLeast("interior sizes", getInterior(), input.size(), 0))
    return failure();
  for (auto [length, low, high, interior] : llvm::zip(input, lows, highs, getInterior())) {
    if (!rules.require(!isNegative(low) && !isNegative(high), "has negative padding"))
      return failure();
    expected.push_back(low + length + (length == 0 ? 0 : (length - 1) * interior) + high);
  }
  return success(rules.gives(expected));
}

LogicalResult WindowsOp::verify() {
  Rules rules{*this};
  Shape expected = shape(getInput());
  size_t count = getAxes().size();
  if (!rules.keepsElementType(getInput()) || !rules.areAscendingAxes(getAxes(), expected.size()) ||
      !rules.allAtLeast("window sizes", getWindow(), count, 1) ||
      !rules.allAtLeast("strides", getStrides(), count, 1) ||
      !rules.allAtLeast("dilations", getDilations(), count, 1))
    return failure();
  for (auto [axis, window, stride, dilation] :
       llvm::zip(getAxes(), getWindow(), getStrides(), getDilations())) {
    expected[axis] = windowCount(expected[axis], window, stride, dilation);
    expected.push_back(window);
  }
  return success(rules.gives(expected));
}

LogicalResult ConcatOp::verify() {
  Rules rules{*this};
  Shape expected = shape(getResult());
  int64_t axis = getAxis();
  if (!rules.require(!getInputs().empty(), "needs at least one input") ||
      !rules.isAxis(axis, expected.size()) || !rules.keepsElementType(getInputs()))
    return failure();
  Size total = 0;
  for (Value input : getInputs()) {
    if (rank(input) == rank(getResult()))
      expected[axis] = shape(input)[axis];
    if (!rules.hasShape("an input", input, expected))
      return failure();
    total = total + expected[axis];
  }
  expected[axis] = total;
  return success(rules.gives(expected));
}

LogicalResult GatherOp::verify() {
  Rules rules{*this};
  return success(rules.keepsElementType(getSource()) &&
                 rules.indexes(getSource(), getResult(), getIndices(), getAxes()));
}

LogicalResult ScatterOp::verify() {
  Rules rules{*this};
  return success(rules.keepsElementType(getUpdates()) && rules.combines(getKind()) &&
                 rules.indexes(getBase(), getUpdates(), getIndices(), getAxes()));
}

LogicalResult ReduceOp::verify() {
  Rules rules{*this};
  Shape expected = shape(getInput());
  if (!rules.areAscendingAxes(getAxes(), expected.size()))
    return failure();
  for (int64_t axis : llvm::reverse(getAxes()))
    expected.erase(expected.begin() + axis);
  return success(rules.keepsElementType(getInput()) && rules.combines(getKind()) &&
                 rules.gives(expected));
}

LogicalResult ScanOp::verify() {
  Rules rules{*this};
  return success(rules.isAxis(getAxis(), rank(getInput())) && rules.combines(getKind()));
}

LogicalResult ArgsortOp::verify() {
  Rules rules{*this};
  return success(rules.isAxis(getAxis(), rank(getInput())) && rules.gives(shape(getInput())));
}

LogicalResult MatmulOp::verify() {
  Rules rules{*this};
  Shape lhs = shape(getLhs()), rhs = shape(getRhs());
  if (!rules.require(lhs.size() >= 2 && rhs.size() >= 2, "needs matrices, but got ", text(lhs),
                     " and ", text(rhs)))
    return failure();
  Shape expected(lhs.begin(), rhs.size() == 2 ? lhs.begin() : lhs.end() - 2);
  expected.insert(expected.end(), {lhs.back(), rhs.back()});
  lhs.back() = rhs.back();
  return success(rules.multiplies(getOperands()) &&
                 rules.hasShape("a right operand", getRhs(), expected) && rules.gives(lhs));
}

LogicalResult ConvOp::verify() {
  Rules rules{*this};
  Shape input = shape(getInput()), filter = shape(getFilter());
  int64_t groups = getGroups();
  if (!rules.require(input.size() >= 3 && filter.size() == input.size(),
                     "needs an input and a filter of one rank, 3 or more, but got ", text(input),
                     " and ", text(filter)))
    return failure();
  size_t spatial = input.size() - 2;
  if (!rules.multiplies(getOperands()) || !rules.allAtLeast("strides", getStrides(), spatial, 1) ||
      !rules.allAtLeast("dilations", getDilations(), spatial, 1) ||
      !rules.allAtLeast("low sizes", getLow(), spatial, 0) ||
      !rules.allAtLeast("high sizes", getHigh(), spatial, 0) ||
      !rules.require(getFilter().getType().hasStaticShape(),
                     "needs a filter of static shape, but got ", text(filter)) ||
      !rules.require(input.back() == filter[spatial] * groups, "needs ",
                     (filter[spatial] * groups).text(), " input channels, but got ",
                     input.back().text()) ||
      !rules.require(*filter.back().constant() % groups == 0, "cannot split ", filter.back().text(),
                     " features into ", groups, " groups"))
    return failure();
  Shape expected{input[0]};
  for (size_t i = 0; i < spatial; ++i)
    expected.push_back(windowCount(input[i + 1] + getLow()[i] + getHigh()[i], filter[i],
                                   getStrides()[i], getDilations()[i]));
  expected.push_back(filter.back());
  return success(rules.gives(expected));
}

LogicalResult SoftmaxOp::verify() { return success(Rules{*this}.isAxis(getAxis(), rank(*this))); }

LogicalResult LayerNormOp::verify() {
  return success(Rules{*this}.areAscendingAxes(getAxes(), rank(*this)));
}

LogicalResult RmsNormOp::verify() {
  return success(Rules{*this}.areAscendingAxes(getAxes(), rank(*this)));
}

LogicalResult RotaryOp::verify() {
  Shape input = shape(getInput());
  return success(
      Rules{*this}.require(!input.empty() && input.back().constant().value_or(1) % 2 == 0,
                           "needs a last axis of static, even size, but got ", text(input)));
}

// What attention, its gradient and their tiled forms have in common.
template <typename Op> static bool attends(Op op, bool isWide, bool hasCodes = false) {
  Rules rules{op};
  Shape query = shape(op.getQuery()), key = shape(op.getKey()), value = shape(op.getValue());
  if (!rules.require(query.size() >= 2 && key.size() >= 2 && value.size() >= 2,
                     "needs operands of rank 2 or more"))
    return false;
  Size queries = query.end()[-2], keys = key.end()[-2];
  Shape scores = withMatrix(query, queries, keys);
  double softcap = op.getSoftcap().value_or(APFloat(1.0)).convertToDouble();
  return (hasCodes || rules.multiplies({op.getQuery(), op.getKey(), op.getValue()})) &&
         rules.hasShape("keys", op.getKey(), withMatrix(query, keys, query.back())) &&
         rules.hasShape("values", op.getValue(), withMatrix(query, keys, value.back())) &&
         (!op.getBias() || rules.hasShape("a bias", op.getBias(), scores)) &&
         (!op.getMask() || rules.hasShape("a mask", op.getMask(), scores)) &&
         (!op.getKeep() || rules.hasShape("weights to keep", op.getKeep(), scores)) &&
         rules.require(!op.getGain() || op.getKeep(), "needs weights to keep for its gain") &&
         rules.require(softcap > 0 && std::isfinite(softcap), "needs a positive, finite softcap") &&
         rules.require(!isWide || op.getType().getElementTypeBitWidth() >= 32,
                       "needs a wide type for a partial result, statistics or scores");
}

template <typename Op> static bool hasMaskForFill(Op op) {
  Rules rules{op};
  return !op.getFill() || (rules.require(bool(op.getMask()), "needs a mask for its fill") &&
                           rules.hasShape("a fill", op.getFill(), shape(op.getMask())));
}

template <typename Op> static bool hasCotangent(Op op) {
  Rules rules{op};
  Shape query = shape(op.getQuery());
  Size queries = query.end()[-2], width = shape(op.getValue()).back();
  return rules.multiplies({op.getQuery(), op.getCotangent()}) &&
         rules.hasShape("a cotangent", op.getCotangent(), withMatrix(query, queries, width)) &&
         rules.hasShape("a baseline", op.getBaseline(), withMatrix(query, queries, 1));
}

template <typename Op> static Shape gradientShape(Op op) {
  Shape query = shape(op.getQuery()), key = shape(op.getKey());
  if (op.getBy() == "scores")
    return withMatrix(query, query.end()[-2], key.end()[-2]);
  return op.getBy() == "query" ? query : op.getBy() == "key" ? key : shape(op.getValue());
}

// `plain` is the result's shape with no order and no parts.
template <typename Op> static bool isTiled(Op op, const Shape &plain) {
  Rules rules{op};
  Shape query = shape(op.getQuery()), result;
  ArrayRef<int64_t> order = op.getOrder();
  std::vector<int64_t> axes(query.size() - 1);
  std::iota(axes.begin(), axes.end(), 0);
  if (!rules.require(std::is_permutation(axes.begin(), axes.end(), order.begin(), order.end()),
                     "needs an order of ", axes.size(), " axes, but got ", text(order)))
    return false;
  if (op.getPartsAttr())
    result.push_back(op.getPartsAttr().getSizes()[0]);
  for (int64_t axis : order)
    result.push_back(plain[axis]);
  result.push_back(plain.back());
  auto tilesOf = [](Value rows) { return Size::floorDiv(shape(rows).end()[-2] + 63, 64); };
  Shape tiles = withMatrix(query, tilesOf(op.getQuery()), tilesOf(op.getKey()));
  return rules.gives(result) &&
         rules.require(query.back().constant() && shape(op.getValue()).back().constant(),
                       "needs a static depth and width") &&
         (!op.getTiles() || rules.hasShape("tiles", op.getTiles(), tiles));
}

LogicalResult AttentionOp::verify() {
  if (!attends(*this, getPartial()))
    return failure();
  Shape result = shape(getQuery());
  result.back() = shape(getValue()).back() + 2 * getPartial();
  return success(Rules{*this}.gives(result) && hasMaskForFill(*this));
}

LogicalResult AttentionGradientOp::verify() {
  return success(attends(*this, getBy() == "scores") && hasCotangent(*this) &&
                 hasMaskForFill(*this) && Rules{*this}.gives(gradientShape(*this)));
}

LogicalResult FlashOp::verify() {
  bool hasCodes = getQueryScales() || getKeyScales() || getValueScales();
  if (!attends(*this, getPartsAttr() || getStatistics(), hasCodes))
    return failure();
  Rules rules{*this};
  auto areScaled = [&](Value codes, Value scales) {
    Shape rows = shape(codes);
    rows.back() = 1;
    return rules.require(scales && isa<Float8E4M3FNType>(getElementTypeOrSelf(codes)),
                         "needs E4M3 codes and their scales for all three operands") &&
           rules.hasShape("scales", scales, rows);
  };
  if (hasCodes && !(areScaled(getQuery(), getQueryScales()) &&
                    areScaled(getKey(), getKeyScales()) && areScaled(getValue(), getValueScales())))
    return failure();
  Shape result = shape(getQuery());
  result.back() = getStatistics() ? 2 : shape(getValue()).back() + 2 * bool(getPartsAttr());
  return success(rules.require(!getStatistics() || !getPartsAttr(),
                               "has no parts, since it gives statistics") &&
                 isTiled(*this, result));
}

LogicalResult FlashGradientOp::verify() {
  Rules rules{*this};
  if (!attends(*this, bool(getPartsAttr())) || !hasCotangent(*this))
    return failure();
  Shape rows = shape(getQuery());
  rows.back() = 2;
  return success(rules.hasShape("statistics", getStatistics(), rows) &&
                 rules.require(!getPartsAttr() || getBy() == "query",
                               "has parts only for the gradient by the query") &&
                 isTiled(*this, gradientShape(*this)));
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  Rules rules{*this};
  auto kernel = symbols.lookupNearestSymbolFrom<FunctionOpInterface>(*this, getKernelAttr());
  Type type = FunctionType::get(getContext(), getInputs().getTypes(), getResultTypes());
  return success(rules.require(getNumResults() > 0, "needs a result") &&
                 (!getOffsetsAttr() ||
                  rules.hasCount("offsets", getOffsetsAttr().getSizes().size(), getNumResults())) &&
                 rules.require(bool(kernel), "names no function: ", getKernelAttr()) &&
                 rules.require(kernel.getFunctionType() == type, "has type ", type,
                               ", but its kernel has type ", kernel.getFunctionType()));
}
