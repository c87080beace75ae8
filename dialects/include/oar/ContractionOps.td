// Sums of products.
include "oar/Base.td"

defvar accumulation = [{
    Narrow floats accumulate in `f32`, and the result may keep that type. `tf32` promises that the
    operands are results of `oar.round_tf32`, so that tensor cores may take them.
}];

def MatmulOp : VerifiedOp<"matmul"> {
  let summary = "Matrix product";
  let description = [{
    `lhs` is `[batch..., m, k]`. `rhs` is `[batch..., k, n]` with the same batch, or `[k, n]` for
    every batch. The result is `[batch..., m, n]`.
  }] # accumulation;
  let arguments = (ins NumberTensor:$lhs, NumberTensor:$rhs, UnitAttr:$tf32);
  let results = (outs NumberTensor:$result);
  let assemblyFormat =
      "$lhs `,` $rhs (`tf32` $tf32^)? attr-dict `:` functional-type(operands, results)";
}

def ConvOp : VerifiedOp<"conv"> {
  let summary = "Cross-correlation with zero padding, channels last";
  let description = [{
    `input` is `[batch, space..., channels]`, `filter` is `[window..., channels / groups, features]`
    and the result is `[batch, space..., features]`.
  }] # accumulation;
  let arguments = (ins NumberTensor:$input, NumberTensor:$filter, DenseI64ArrayAttr:$strides,
                       DenseI64ArrayAttr:$dilations, DenseI64ArrayAttr:$low,
                       DenseI64ArrayAttr:$high, ConfinedAttr<I64Attr, [IntPositive]>:$groups,
                       UnitAttr:$tf32);
  let results = (outs NumberTensor:$result);
  let assemblyFormat = [{
    $input `,` $filter `strides` $strides `dilations` $dilations `low` $low `high` $high
    `groups` $groups (`tf32` $tf32^)? attr-dict `:` functional-type(operands, results)
  }];
}
