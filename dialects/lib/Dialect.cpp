// Registers the ops, and holds the custom parts of their syntax.
#include "mlir/IR/Builders.h"
#include "oar/Ops.h"

using namespace mlir;
using namespace oar;

static ParseResult parseSizes(OpAsmParser &parser, SizesAttr &attribute) {
  Shape sizes;
  if (parseSizeList(parser, AsmParser::Delimiter::Square, sizes))
    return failure();
  attribute = SizesAttr::get(parser.getContext(), sizes);
  return success();
}

static void printSizes(OpAsmPrinter &printer, Operation *, SizesAttr attribute) {
  printer << "[" << joinSizes(attribute.getSizes()) << "]";
}

static ParseResult parseWord(OpAsmParser &parser, StringAttr &attribute) {
  StringRef word;
  if (parser.parseKeyword(&word))
    return failure();
  attribute = parser.getBuilder().getStringAttr(word);
  return success();
}

static void printWord(OpAsmPrinter &printer, Operation *, StringAttr attribute) {
  printer << attribute.getValue();
}

static ParseResult parseAxes(OpAsmParser &parser, ArrayAttr &attribute) {
  SmallVector<Attribute> names;
  ParseResult result = parser.parseCommaSeparatedList(AsmParser::Delimiter::Braces, [&] {
    StringAttr name;
    ParseResult parsed = parseWord(parser, name);
    names.push_back(name);
    return parsed;
  });
  if (succeeded(result))
    attribute = parser.getBuilder().getArrayAttr(names);
  return result;
}

static void printAxes(OpAsmPrinter &printer, Operation *, ArrayAttr attribute) {
  printer << "{";
  llvm::interleaveComma(attribute.getAsValueRange<StringAttr>(), printer);
  printer << "}";
}

static Type boolLike(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor ? tensor.clone(IntegerType::get(type.getContext(), 1)) : type;
}

#include "OarDialect.cpp.inc"
#define GET_OP_CLASSES
#include "OarOps.cpp.inc"

void OarDialect::initialize() {
  registerAttributes();
  addOperations<
#define GET_OP_LIST
#include "OarOps.cpp.inc"
      >();
}
