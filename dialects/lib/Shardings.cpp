// The syntax of shardings, and the constraints of ShardingOps.td that ODS cannot state.
#include "Rules.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace oar;
using namespace oar::verifying;

static constexpr StringLiteral kSharding = "oar.sharding";

static ParseResult parseName(AsmParser &parser, SmallVectorImpl<StringAttr> &names) {
  StringRef name;
  if (parser.parseKeyword(&name))
    return failure();
  names.push_back(parser.getBuilder().getStringAttr(name));
  return success();
}

static void printNames(AsmPrinter &printer, ArrayRef<StringAttr> names) {
  llvm::interleaveComma(names, printer, [&](StringAttr name) { printer << name.getValue(); });
}

Attribute SplitAttr::parse(AsmParser &parser, Type) {
  SmallVector<StringAttr> axes;
  Shape sizes;
  if (parser.parseCommaSeparatedList([&] { return parseName(parser, axes); }))
    return {};
  if (succeeded(parser.parseOptionalColon()) &&
      (parseSize(parser, sizes.emplace_back()) ||
       (succeeded(parser.parseOptionalKeyword("by")) && parseSize(parser, sizes.emplace_back()))))
    return {};
  bool folded = succeeded(parser.parseOptionalKeyword("folded"));
  return get(parser.getContext(), axes, SizesAttr::get(parser.getContext(), sizes), folded);
}

void SplitAttr::print(AsmPrinter &printer) const {
  printNames(printer, getAxes());
  for (auto [position, size] : llvm::enumerate(getSizes().getSizes()))
    printer << (position ? " by " : " : ") << size.text();
  printer << (getFolded() ? " folded" : "");
}

Attribute DimensionAttr::parse(AsmParser &parser, Type) {
  SmallVector<SplitAttr> splits;
  if (parser.parseLBrace())
    return {};
  bool open = succeeded(parser.parseOptionalQuestion());
  if (!open && succeeded(parser.parseOptionalRBrace()))
    return get(parser.getContext(), splits, false);
  if (!open) {
    do {
      auto split = cast_or_null<SplitAttr>(SplitAttr::parse(parser, {}));
      if (!split)
        return {};
      splits.push_back(split);
    } while (succeeded(parser.parseOptionalVerticalBar()));
    open = succeeded(parser.parseOptionalQuestion());
  }
  return parser.parseRBrace() ? Attribute() : get(parser.getContext(), splits, open);
}

void DimensionAttr::print(AsmPrinter &printer) const {
  printer << "{";
  llvm::interleave(getSplits(), printer, [&](SplitAttr split) { split.print(printer); }, " | ");
  printer << (!getOpen() ? "}" : getSplits().empty() ? "?}" : " ?}");
}

Attribute ShardingAttr::parse(AsmParser &parser, Type) {
  SmallVector<DimensionAttr> dimensions;
  SmallVector<StringAttr> pending;
  StringRef combiner = "sum";
  auto parseDimension = [&] {
    dimensions.push_back(cast_or_null<DimensionAttr>(DimensionAttr::parse(parser, {})));
    return ParseResult(success(bool(dimensions.back())));
  };
  if (parser.parseLess() ||
      parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseDimension))
    return {};
  if (succeeded(parser.parseOptionalKeyword("pending")) &&
      (parser.parseKeyword(&combiner) ||
       parser.parseCommaSeparatedList(AsmParser::Delimiter::Braces,
                                      [&] { return parseName(parser, pending); })))
    return {};
  if (parser.parseGreater())
    return {};
  return get(parser.getContext(), dimensions, parser.getBuilder().getStringAttr(combiner), pending);
}

void ShardingAttr::print(AsmPrinter &printer) const {
  printer << "<[";
  llvm::interleaveComma(getDimensions(), printer, [&](DimensionAttr one) { one.print(printer); });
  printer << "]";
  if (!getPending().empty()) {
    printer << " pending " << getCombiner().getValue() << " {";
    printNames(printer, getPending());
    printer << "}";
  }
  printer << ">";
}

static SmallVector<AxisOp> meshAround(Operation *op) {
  auto module = op->getParentOfType<ModuleOp>();
  return module ? llvm::to_vector(module.getOps<AxisOp>()) : SmallVector<AxisOp>();
}

// The number of devices on some axes, or 0 if a rule is broken.
static int64_t countDevices(Rules rules, ArrayRef<StringAttr> axes, bool needsMesh) {
  SmallVector<AxisOp> mesh = meshAround(rules.op);
  int64_t count = 1;
  for (StringAttr axis : axes) {
    auto *found = llvm::find_if(mesh, [&](AxisOp op) { return op.getNameAttr() == axis; });
    if (!rules.require(llvm::count(axes, axis) == 1, "uses the axis ", axis, " twice") ||
        !rules.require(found != mesh.end() || (mesh.empty() && !needsMesh), "uses the axis ", axis,
                       ", which the mesh lacks"))
      return 0;
    if (found != mesh.end() &&
        !rules.require(!__builtin_mul_overflow(count, int64_t(found->getSize()), &count),
                       "has too many devices"))
      return 0;
  }
  return count;
}

static bool splitsDimension(Rules rules, DimensionAttr dimension, const Size &whole) {
  Size covered = 1;
  for (SplitAttr split : dimension.getSplits()) {
    Shape sizes = split.getSizes().getSizes();
    covered = covered * (sizes.empty() ? whole : sizes[0]);
    if (sizes.size() < 2)
      continue;
    Size room = sizes[1] * countDevices(rules, split.getAxes(), false) * (1 + split.getFolded());
    if (!rules.require(room.isValid() && !isNegative(room - sizes[0]), "has chunks of ",
                       sizes[1].text(), ", which do not cover ", sizes[0].text()))
      return false;
  }
  return whole == 0 || rules.require(covered.isValid() && !(covered == 0) && !isNegative(covered) &&
                                         Size::floorDiv(whole, covered) * covered == whole,
                                     "splits runs that do not divide the size ", whole.text());
}

static LogicalResult verifySharding(Operation *op, Attribute attribute, Type type) {
  Rules rules{op};
  auto sharding = dyn_cast<ShardingAttr>(attribute);
  if (!rules.require(sharding && hasNamedSizes(type), "needs a #oar.sharding, on one tensor"))
    return failure();
  Shape sizes = shapeOf(type);
  SmallVector<StringAttr> axes(sharding.getPending());
  for (DimensionAttr dimension : sharding.getDimensions())
    for (SplitAttr split : dimension.getSplits())
      llvm::append_range(axes, split.getAxes());
  StringRef combiner = sharding.getCombiner();
  return success(
      rules.hasCount("dimensions in its sharding", sharding.getDimensions().size(), sizes.size()) &&
      countDevices(rules, axes, false) &&
      rules.require(llvm::is_contained({"sum", "prod", "max", "min"}, combiner),
                    "has the unknown pending reduction ", combiner) &&
      llvm::all_of(llvm::zip(sharding.getDimensions(), sizes), [&](auto pair) {
        return splitsDimension(rules, std::get<0>(pair), std::get<1>(pair));
      }));
}

LogicalResult OarDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  if (attribute.getName() != kSharding)
    return success();
  Type type = op->getNumResults() == 1 ? op->getResult(0).getType() : NoneType::get(getContext());
  return verifySharding(op, attribute.getValue(), type);
}

LogicalResult OarDialect::verifyRegionArgAttribute(Operation *op, unsigned, unsigned position,
                                                   NamedAttribute attribute) {
  auto function = dyn_cast<FunctionOpInterface>(op);
  if (attribute.getName() != kSharding || !function)
    return success();
  return verifySharding(op, attribute.getValue(), function.getArgumentTypes()[position]);
}

LogicalResult AxisOp::verify() {
  Rules rules{*this};
  auto isWordCharacter = [](char c) { return llvm::isAlnum(c) || c == '_'; };
  auto isNamesake = [&](AxisOp other) { return other.getName() == getName(); };
  return success(rules.require(!getName().empty() && llvm::isAlpha(getName()[0]) &&
                                   llvm::all_of(getName(), isWordCharacter),
                               "needs a letter, then letters, digits or '_', but got '", getName(),
                               "'") &&
                 rules.require(llvm::count_if(meshAround(*this), isNamesake) == 1, "declares ",
                               getName(), " twice"));
}

LogicalResult ShardOp::verify() { return verifySharding(*this, getSharding(), getType()); }

// Whether the input, and the result, have a first axis with a row for each device.
template <typename Op> static bool exchanges(Op op, bool sendsRows, bool receivesRows) {
  Rules rules{op};
  auto axes = llvm::to_vector(op.getAxes().template getAsRange<StringAttr>());
  int64_t devices = countDevices(rules, axes, true);
  Shape sizes = shape(op.getInput());
  if (!devices || !rules.keepsElementType(op.getInput()) ||
      !rules.require(!sendsRows || (!sizes.empty() && sizes[0] == devices),
                     "needs a row for each of ", devices, " devices, but got ", text(sizes)))
    return false;
  sizes.erase(sizes.begin(), sizes.begin() + sendsRows);
  sizes.insert(sizes.begin(), receivesRows, Size(devices));
  return rules.gives(sizes);
}

LogicalResult AllGatherOp::verify() { return success(exchanges(*this, false, true)); }
LogicalResult AllToAllOp::verify() { return success(exchanges(*this, true, true)); }
LogicalResult PermuteOp::verify() { return success(exchanges(*this, false, false)); }

LogicalResult AllReduceOp::verify() {
  return success(exchanges(*this, false, false) && Rules{*this}.combines(getKind()));
}

LogicalResult ReduceScatterOp::verify() {
  return success(exchanges(*this, true, false) && Rules{*this}.combines(getKind()));
}

LogicalResult RaggedAllToAllOp::verify() {
  Rules rules{*this};
  Shape blocks = shape(getInput()), counts = shape(getSent());
  return success(exchanges(*this, true, true) &&
                 rules.require(blocks.size() > 1, "needs blocks of rows, but got ", text(blocks)) &&
                 rules.require(counts.size() == 2 && counts[0] == blocks[0],
                               "needs a row of counts for each device, but got ", text(counts)));
}
