// Ops that combine or order the elements along axes.
include "oar/Base.td"

def Combiner : OneOf<["sum", "prod", "max", "min"]>;

def ReduceOp : VerifiedOp<"reduce"> {
  let summary = "Combines the elements along ascending axes, which the result lacks";
  let description = [{
    The order is unspecified. `max` and `min` keep NaN, and on bools mean any and all. Reducing
    nothing gives the identity.
  }];
  let arguments = (ins Combiner:$kind, AnyOarTensor:$input, DenseI64ArrayAttr:$axes);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat =
      "custom<Word>($kind) $input `over` $axes attr-dict `:` type($input) `->` type($result)";
}

def ScanOp : VerifiedOp<"scan", [AllTypesMatch<["input", "result"]>]> {
  let summary = "Combines each element with all those before it on an axis";
  let arguments = (ins Combiner:$kind, AnyOarTensor:$input, I64Attr:$axis);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "custom<Word>($kind) $input `along` $axis attr-dict `:` type($result)";
}

def ArgsortOp : VerifiedOp<"argsort"> {
  let summary = "The positions that put an axis in order";
  let description = "Equal elements keep their order, and NaN is the largest value.";
  let arguments = (ins AnyOarTensor:$input, I64Attr:$axis, UnitAttr:$descending);
  let results = (outs PositionTensor:$result);
  let assemblyFormat = [{
    $input `along` $axis (`descending` $descending^)? attr-dict `:` type($input) `->` type($result)
  }];
}
