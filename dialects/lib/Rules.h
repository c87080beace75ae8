// What the verifiers share. Each message names the rule and the value received.
#ifndef OAR_RULES_H
#define OAR_RULES_H

#include "mlir/IR/TypeUtilities.h"
#include "oar/Ops.h"

namespace oar::verifying {

using namespace mlir;

inline Shape shape(Value value) { return shapeOf(value.getType()); }
inline int64_t rank(Value value) { return cast<ShapedType>(value.getType()).getRank(); }
inline std::string text(const Shape &sizes) { return "[" + joinSizes(sizes) + "]"; }
inline std::string text(ArrayRef<int64_t> values) {
  return text(Shape(values.begin(), values.end()));
}

inline bool isNegative(const Size &size) { return size.constant().value_or(0) < 0; }

inline Size elementCount(const Shape &sizes) {
  Size count = 1;
  for (const Size &size : sizes)
    count = count * size;
  return count;
}

inline Size windowCount(const Size &length, const Size &window, int64_t stride, int64_t dilation) {
  return Size::floorDiv(length - (window - 1) * dilation - 1, stride) + 1;
}

inline Shape withMatrix(Shape sizes, const Size &rows, const Size &columns) {
  sizes.end()[-2] = rows;
  sizes.back() = columns;
  return sizes;
}

// Checks one op. The first broken rule is reported, and each method returns whether it held.
struct Rules {
  Operation *op;

  template <typename... Parts> bool require(bool holds, Parts &&...message) const {
    if (!holds)
      (op->emitOpError() << ... << std::forward<Parts>(message));
    return holds;
  }

  bool hasShape(StringRef what, Value value, const Shape &expected) const {
    return shape(value) == expected || require(false, "needs ", what, " of shape ", text(expected),
                                               ", but got ", text(shape(value)));
  }

  bool gives(const Shape &expected) const {
    return hasShape("a result", op->getResult(0), expected);
  }

  bool keepsElementType(ValueRange values) const {
    Type expected = getElementTypeOrSelf(op->getResult(0));
    return llvm::all_of(values, [&](Value value) {
      return require(getElementTypeOrSelf(value) == expected, "needs elements of type ", expected,
                     " like its result, but got ", getElementTypeOrSelf(value));
    });
  }

  bool multiplies(ValueRange factors) const {
    Type first = getElementTypeOrSelf(factors[0]), result = getElementTypeOrSelf(op->getResult(0));
    bool widens = isa<FloatType>(first) && first.getIntOrFloatBitWidth() < 32 && result.isF32();
    auto isLikeFirst = [&](Value factor) { return getElementTypeOrSelf(factor) == first; };
    return require(!op->getInherentAttr("tf32").value_or(nullptr) || first.isF32(),
                   "needs f32 operands for tf32, but got ", first) &&
           ((widens && llvm::all_of(factors, isLikeFirst)) || keepsElementType(factors));
  }

  bool fillsWith(Attribute scalar) const {
    Type expected = getElementTypeOrSelf(op->getResult(0)),
         type = cast<TypedAttr>(scalar).getType();
    return require(type == expected, "needs a value of type ", expected, ", but got ", type);
  }

  bool hasCount(StringRef what, size_t count, size_t expected) const {
    return require(count == expected, "needs ", expected, " ", what, ", but got ", count);
  }

  bool allAtLeast(StringRef what, ArrayRef<int64_t> values, size_t count, int64_t least) const {
    return hasCount(what, values.size(), count) &&
           require(llvm::all_of(values, [&](int64_t value) { return value >= least; }), "needs ",
                   what, " of at least ", least, ", but got ", text(values));
  }

  bool isAxis(int64_t axis, int64_t rank) const {
    return require(axis >= 0 && axis < rank, "has axis ", axis, ", which rank ", rank, " lacks");
  }

  bool areAscendingAxes(ArrayRef<int64_t> axes, int64_t rank) const {
    return llvm::all_of(axes, [&](int64_t axis) { return isAxis(axis, rank); }) &&
           require(std::adjacent_find(axes.begin(), axes.end(), std::greater_equal<>()) ==
                       axes.end(),
                   "needs ascending axes, but got ", text(axes));
  }

  bool combines(StringRef kind) const {
    return require(!getElementTypeOrSelf(op->getResult(0)).isInteger(1) ||
                       (kind != "sum" && kind != "prod"),
                   "cannot take the ", kind, " of bools");
  }

  bool isStatic() const {
    return require(cast<ShapedType>(op->getResult(0).getType()).hasStaticShape(),
                   "needs a static shape, but got ", text(shape(op->getResult(0))));
  }

  // `positions` has one element for each place that is read from or written to `indexed`.
  bool indexes(Value indexed, Value positions, ValueRange indices, ArrayRef<int64_t> axes) const {
    if (!hasCount("axes", axes.size(), rank(indexed)) ||
        !hasCount("indices", indices.size(), llvm::count(axes, -1)))
      return false;
    Shape available = shape(indexed), used = shape(positions);
    for (auto [size, axis] : llvm::zip(available, axes))
      if (axis != -1 && !(isAxis(axis, used.size()) &&
                          require(size == used[axis], "ties an axis of size ", size.text(),
                                  " to one of size ", used[axis].text())))
        return false;
    return llvm::all_of(indices, [&](Value index) { return hasShape("indices", index, used); });
  }
};

} // namespace oar::verifying

#endif
