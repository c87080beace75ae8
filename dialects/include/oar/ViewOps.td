// Ops that rearrange elements. Their users absorb them, so they seldom move memory.
include "oar/Base.td"

class ViewOp<string mnemonic, dag attributes, string syntax> : VerifiedOp<mnemonic> {
  let arguments = !con((ins AnyOarTensor:$input), attributes);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$input " # syntax # " attr-dict `:` type($input) `->` type($result)";
}

def ReshapeOp : ViewOp<"reshape", (ins), ""> {
  let summary = "The same elements in row-major order, in another shape";
}

def TransposeOp : ViewOp<"transpose", (ins DenseI64ArrayAttr:$permutation), "$permutation"> {
  let summary = "Result axis `i` is input axis `permutation[i]`";
}

def BroadcastOp : ViewOp<"broadcast", (ins DenseI64ArrayAttr:$axes), "`to` $axes"> {
  let summary = "Repeats the input along new axes";
  let description = [{
    Input axis `i` becomes result axis `axes[i]` and keeps its size; `axes` ascends. An axis of size
    1 is stretched by reshaping it away first.
  }];
}

def SliceOp : ViewOp<"slice", (ins SizesAttr:$starts, DenseI64ArrayAttr:$steps),
                     "`from` custom<Sizes>($starts) `by` $steps"> {
  let summary = "Element `i` of each axis is input element `start + i*step`";
  let description = "The result type gives the counts. A negative step walks backward.";
}

def PadOp : ViewOp<"pad",
    (ins SizesAttr:$low, SizesAttr:$high, DenseI64ArrayAttr:$interior, Scalar:$value),
    "`low` custom<Sizes>($low) `high` custom<Sizes>($high) `interior` $interior `(` $value `)`"> {
  let summary = "Puts a value before, after and between the elements of each axis";
}

def WindowsOp : ViewOp<"windows",
    (ins DenseI64ArrayAttr:$axes, DenseI64ArrayAttr:$window, DenseI64ArrayAttr:$strides,
         DenseI64ArrayAttr:$dilations),
    "`along` $axes `window` $window `strides` $strides `dilations` $dilations"> {
  let summary = "Every whole sliding window";
  let description = [{
    Each of `axes` counts windows in the result, and the positions within a window are appended as
    new axes. Pooling is a reduction over those.
  }];
}

def ConcatOp : VerifiedOp<"concat"> {
  let summary = "Joins tensors along an axis";
  let arguments = (ins Variadic<AnyOarTensor>:$inputs, I64Attr:$axis);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$inputs `along` $axis attr-dict `:` type($inputs) `->` type($result)";
}

def MaterializeOp : OarOp<"materialize", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "The input, held in row-major memory";
  let description = "Users do not absorb views across it, so it fixes a layout.";
  let arguments = (ins AnyOarTensor:$input);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}
