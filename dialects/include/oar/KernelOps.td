// Launches, and what a kernel's linalg ops use to reach memory and sizes.
include "mlir/IR/SymbolInterfaces.td"
include "oar/Base.td"

def LaunchOp : OarOp<"launch", [Pure, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Runs a kernel, whose operands and results are in row-major memory";
  let description = [{
    `checks` says, for each `oar.check` of the kernel, which op of the model it guards. After memory
    planning, `offsets` has each result's place in the arena, in bytes.
  }];
  let arguments = (ins FlatSymbolRefAttr:$kernel, Variadic<AnyOarTensor>:$inputs,
                       OptionalAttr<DictArrayAttr>:$checks, OptionalAttr<SizesAttr>:$offsets);
  let results = (outs Variadic<AnyOarTensor>:$outputs);
  let assemblyFormat = [{
    $kernel `(` $inputs `)` (`at` custom<Sizes>($offsets)^)? attr-dict `:`
    functional-type($inputs, $outputs)
  }];
}

def TransferOp : OarOp<"transfer", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "A copy from the device's memory to the host's, or back";
  let description = "With `oar.fallback`, which marks launches on the CPU too, it is to the host.";
  let arguments = (ins AnyOarTensor:$input, OptionalAttr<SizesAttr>:$offsets);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$input (`at` custom<Sizes>($offsets)^)? attr-dict `:` type($input)";
}

def LoadOp : OarOp<"load", [Pure]> {
  let summary = "A kernel's operand, seen through its absorbed views";
  let description = [{
    Element (`_i0`, `_i1`, ...) of the result is the source's element number `offset` in row-major
    order. Where any of `guards` is negative it is zero, and memory is not touched. A source of
    `ui8` with a result of `f4E2M1FN` holds two elements in each byte.

    ```mlir
    %shifted = oar.load %row at [_i0 - 1] where [_i0 - 1] : tensor<8xf32> -> tensor<9xf32>
    ```
  }];
  let arguments = (ins AnyOarTensor:$source, OneSize:$offset, SizesAttr:$guards);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = [{
    $source `at` custom<Sizes>($offset) `where` custom<Sizes>($guards) attr-dict `:` type($source)
    `->` type($result)
  }];
}

def ReadOp : OarOp<"read", [Pure]> {
  let summary = "One element of a kernel's operand, at an offset that depends on data";
  let description = [{
    Like `oar.load`, but inside a `linalg.generic`: `_i0`, `_i1`, ... are its loops, and `_v0`,
    `_v1`, ... are `values`.
  }];
  let arguments = (ins AnyOarTensor:$source, Variadic<I64>:$values, OneSize:$offset,
                       SizesAttr:$guards);
  let results = (outs AnyType:$result);
  let assemblyFormat = [{
    $source `(` $values `)` `at` custom<Sizes>($offset) `where` custom<Sizes>($guards) attr-dict `:`
    type($source) `->` type($result)
  }];
}

def EvaluateOp : OarOp<"evaluate", [NoMemoryEffect]> {
  let summary = "The value of a size, with the variables of `oar.read`";
  let arguments = (ins Variadic<I64>:$values, OneSize:$size);
  let results = (outs I64:$result);
  let assemblyFormat = "`(` $values `)` custom<Sizes>($size) attr-dict";
}

def ExternOp : OarOp<"extern", [NoTerminator]> {
  let summary = "Calls a function of the target's source language";
  let description = [{
    The function gets the operands, and then a lambda for each region. That is how a kernel which is
    written as a template gets its addresses and its epilogue from IR.
  }];
  let arguments = (ins StrAttr:$callee, Variadic<AnyType>:$inputs);
  let results = (outs Variadic<AnyType>:$outputs);
  let regions = (region VariadicRegion<SizedRegion<1>>:$lambdas);
  let assemblyFormat = [{
    $callee `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs) $lambdas
  }];
}

def CheckOp : OarOp<"check", [MemoryEffects<[MemWrite]>]> {
  let summary = "Fails the call if `failed` is true, reporting `value` and `bound`";
  let description = "The kernel runs on. `number` indexes the launch's `checks`.";
  let arguments = (ins I1:$failed, I64:$value, I64:$bound, I64Attr:$number);
  let assemblyFormat = "$number `fails_if` $failed `,` $value `,` $bound attr-dict";
}
