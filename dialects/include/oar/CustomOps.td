// Calls of functions that a user or a backend supplies.
include "oar/Base.td"

def CustomOp : VerifiedOp<"custom"> {
  let summary = "One result of a function in a C library or a CUDA source";
  let description = [{
    `origin` names what it stands for: a `torch.library` op, an op of the dialect or a pattern. A
    function with `count` results, if that is more than 1, is an op for each `index`. The last `count`
    operands then only give the results' types.

    An importer gives `settings`, the op's arguments in JSON, which may refer to `sizes`.
    `bind-kernels` adds the number of the `kernel`, its sharding `rule`, and the attributes of the op
    that it `replaced`. `resolve-calls` adds the rest. There is one of `values` for each parameter of
    the `prototype`: a size, a float, or the number of a buffer. The buffers are the operands and
    then the results, and -1 is a null pointer. The interpreter runs `reference` instead.

    ```mlir
    %y = oar.custom "blas::twice"(%x) {
      prototype = "void twice(const float *x, float *y, int n)", library = "libtwice.so",
      values = [0, 1, #oar.sizes<8>]
    } : (tensor<8xf32>) -> tensor<8xf32>
    ```
  }];
  let arguments = (ins StrAttr:$origin, Variadic<AnyOarTensor>:$inputs,
                       OptionalAttr<I64Attr>:$count, OptionalAttr<I64Attr>:$index,
                       OptionalAttr<StrAttr>:$settings, OptionalAttr<SizesAttr>:$sizes,
                       OptionalAttr<I64Attr>:$kernel, OptionalAttr<StrAttr>:$rule,
                       OptionalAttr<DictionaryAttr>:$replaced,
                       OptionalAttr<StrAttr>:$prototype, OptionalAttr<ArrayAttr>:$values,
                       OptionalAttr<StrAttr>:$library, OptionalAttr<StrAttr>:$cuda,
                       OptionalAttr<SizesAttr>:$blocks, OptionalAttr<DenseI64ArrayAttr>:$threads,
                       OptionalAttr<FlatSymbolRefAttr>:$reference);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$origin `(` $inputs `)` attr-dict `:` functional-type($inputs, $result)";
}
