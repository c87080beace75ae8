// Reads and writes at positions that are data.
include "oar/Base.td"

def GatherOp : VerifiedOp<"gather"> {
  let summary = "Reads elements at given positions";
  let description = [{
    `axes` has an entry for each source axis: the result axis whose position it takes, or -1 to take
    it from the next of `indices`, which have the result's shape. With `wrap`, a negative index
    counts from the end. An index out of range fails the call.

    ```mlir
    %rows = oar.gather %table[%ids] axes [-1, 1]
        : (tensor<100x8xf32>, tensor<3x8xi64>) -> tensor<3x8xf32>
    ```
  }];
  let arguments = (ins AnyOarTensor:$source, Variadic<PositionTensor>:$indices,
                       DenseI64ArrayAttr:$axes, UnitAttr:$wrap);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = [{
    $source `[` $indices `]` `axes` $axes (`wrap` $wrap^)? attr-dict `:`
    functional-type(operands, results)
  }];
}

def ScatterOp : VerifiedOp<"scatter", [AllTypesMatch<["base", "result"]>]> {
  let summary = "A copy of `base` with updates combined into given positions";
  let description = [{
    Positions are found as in `oar.gather`, with `updates` in the place of its result. Updates are
    applied in row-major order.
  }];
  let arguments = (ins OneOf<["replace", "sum", "prod", "max", "min"]>:$kind, AnyOarTensor:$base,
                       AnyOarTensor:$updates, Variadic<PositionTensor>:$indices,
                       DenseI64ArrayAttr:$axes, UnitAttr:$wrap);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = [{
    custom<Word>($kind) $base `,` $updates `[` $indices `]` `axes` $axes (`wrap` $wrap^)? attr-dict
    `:` functional-type(operands, results)
  }];
}
