// Sums of products. Narrow floats accumulate in f32.
include "oar/Base.td"

def MatmulOp : VerifiedOp<"matmul"> {
  let summary = "Matrix product";
  let description = [{
    `lhs` is `[batch..., m, k]`. `rhs` is `[batch..., k, n]` with the same batch, or `[k, n]` for
    every batch. The result is `[batch..., m, n]`.
  }];
  let arguments = (ins NumberTensor:$lhs, NumberTensor:$rhs);
  let results = (outs NumberTensor:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` functional-type(operands, results)";
}

def ConvOp : VerifiedOp<"conv"> {
  let summary = "Cross-correlation with zero padding, channels last";
  let description = [{
    `input` is `[batch, space..., channels]`, `filter` is `[window..., channels / groups, features]`
    and the result is `[batch, space..., features]`.
  }];
  let arguments = (ins NumberTensor:$input, NumberTensor:$filter, DenseI64ArrayAttr:$strides,
                       DenseI64ArrayAttr:$dilations, DenseI64ArrayAttr:$low,
                       DenseI64ArrayAttr:$high, ConfinedAttr<I64Attr, [IntPositive]>:$groups);
  let results = (outs NumberTensor:$result);
  let assemblyFormat = [{
    $input `,` $filter `strides` $strides `dilations` $dilations `low` $low `high` $high
    `groups` $groups attr-dict `:` functional-type(operands, results)
  }];
}
