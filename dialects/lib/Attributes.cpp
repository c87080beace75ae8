#include "oar/Attributes.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace oar;

#define GET_ATTRDEF_CLASSES
#include "OarAttributes.cpp.inc"

void OarDialect::registerAttributes() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "OarAttributes.cpp.inc"
      >();
}

namespace {

// Keeps nested text from exhausting the stack.
constexpr int kMaxNesting = 64;

ParseResult parseSum(AsmParser &parser, Size &size, int depth);

ParseResult parseFactor(AsmParser &parser, Size &size, int depth) {
  SMLoc location = parser.getCurrentLocation();
  if (depth > kMaxNesting)
    return parser.emitError(location, "the size is nested too deeply");
  if (succeeded(parser.parseOptionalMinus())) {
    if (parseFactor(parser, size, depth + 1))
      return failure();
    size = size * -1;
    return success();
  }
  if (succeeded(parser.parseOptionalLParen()))
    return failure(parseSum(parser, size, depth + 1) || parser.parseRParen());

  StringRef name;
  if (failed(parser.parseOptionalKeyword(&name))) {
    int64_t constant = 0;
    if (parser.parseInteger(constant))
      return failure();
    size = constant < 0 ? INT64_MIN : constant;
    return success();
  }
  if (failed(parser.parseOptionalLParen())) {
    size = Size::dimension(name.str());
    return success();
  }
  auto *function = name == "floordiv" ? Size::floorDiv
                   : name == "min"    ? Size::min
                   : name == "max"    ? Size::max
                                      : nullptr;
  if (!function)
    return parser.emitError(location, "expected floordiv, min or max, but got '") << name << "'";
  Size left, right;
  if (parseSum(parser, left, depth + 1) || parser.parseComma() ||
      parseSum(parser, right, depth + 1) || parser.parseRParen())
    return failure();
  size = function(left, right);
  return success();
}

ParseResult parseSum(AsmParser &parser, Size &size, int depth) {
  size = 0;
  for (Size product = 1;;) {
    Size factor;
    if (parseFactor(parser, factor, depth))
      return failure();
    product = product * factor;
    if (succeeded(parser.parseOptionalStar()))
      continue;
    size = size + product;
    if (succeeded(parser.parseOptionalPlus()))
      product = 1;
    else if (succeeded(parser.parseOptionalMinus()))
      product = -1;
    else
      return success();
  }
}

} // namespace

ParseResult oar::parseSize(AsmParser &parser, Size &size) {
  SMLoc location = parser.getCurrentLocation();
  if (parseSum(parser, size, 0))
    return failure();
  if (!size.isValid())
    return parser.emitError(location, "the size overflows 64 bits or divides by zero");
  return success();
}

ParseResult oar::parseSizeList(AsmParser &parser, AsmParser::Delimiter delimiter, Shape &sizes) {
  return parser.parseCommaSeparatedList(delimiter,
                                        [&] { return parseSize(parser, sizes.emplace_back()); });
}

std::string oar::joinSizes(const Shape &sizes) {
  std::string text;
  for (const Size &size : sizes)
    text += (text.empty() ? "" : ", ") + size.text();
  return text;
}

Attribute SizesAttr::parse(AsmParser &parser, Type) {
  Shape sizes;
  if (parseSizeList(parser, AsmParser::Delimiter::LessGreater, sizes))
    return {};
  return get(parser.getContext(), sizes);
}

void SizesAttr::print(AsmPrinter &printer) const { printer << "<" << joinSizes(getSizes()) << ">"; }

bool oar::hasNamedSizes(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (!tensor)
    return false;
  if (tensor.hasStaticShape())
    return !tensor.getEncoding();
  auto sizes = dyn_cast_or_null<SizesAttr>(tensor.getEncoding());
  return sizes && llvm::equal(sizes.getSizes(), tensor.getShape(), [](auto &size, int64_t extent) {
           return size.constant().value_or(ShapedType::kDynamic) == extent;
         });
}

Shape oar::shapeOf(Type type) {
  auto tensor = cast<RankedTensorType>(type);
  if (Attribute encoding = tensor.getEncoding())
    return cast<SizesAttr>(encoding).getSizes();
  return Shape(tensor.getShape().begin(), tensor.getShape().end());
}
