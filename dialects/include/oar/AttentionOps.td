// Attention, as the graph has it and as a flash kernel computes it.
include "oar/Base.td"

def AttentionOp : VerifiedOp<"attention", [AttrSizedOperandSegments]> {
  let summary = "`softmax(scores) @ value`";
  let description = [{
    `query` is `[batch..., queries, depth]`, `key` is `[batch..., keys, depth]` and `value` is
    `[batch..., keys, width]`. The scores are `[batch..., queries, keys]`, and come about so:

    1. `scale * query @ key^T`.
    2. With a `softcap`, `softcap * tanh(scores / softcap)`.
    3. `bias` is added.
    4. Where `mask` is false, `fill` takes their place, or else -inf.
    5. With `causal`, -inf takes their place for key `j` and query `i` when `j > i`.

    After the softmax, a weight is dropped where `keep` is false, and else multiplied by `gain`.

    `bias`, `mask`, `fill` and `keep` have the scores' shape, but are functions of a position: the
    elementwise ops behind them run inside the kernel. A query whose scores are all -inf gives
    zeros, or NaN with `empty_is_nan`. Types and `tf32` are as for `oar.matmul`, and the weights of
    the values may be rounded like the operands. With `fp8` they may be rounded to E4M3, and each
    row of the three operands is E4M3 codes times a scale.

    A `partial` result can be merged with those of other keys. It is wide, and has `width + 2`
    columns: `exp(scores - peak) @ value`, then `peak`, which is the largest score but finite, and
    then the sum of `exp(scores - peak)`. To a derivative, `peak` is a constant.
  }];
  let arguments = (ins FloatTensor:$query, FloatTensor:$key, FloatTensor:$value,
                       Optional<FloatTensor>:$bias, Optional<BoolTensor>:$mask,
                       Optional<FloatTensor>:$fill, Optional<BoolTensor>:$keep, F64Attr:$scale,
                       OptionalAttr<F64Attr>:$softcap, OptionalAttr<F64Attr>:$gain,
                       UnitAttr:$causal, UnitAttr:$empty_is_nan, UnitAttr:$partial, UnitAttr:$tf32,
                       UnitAttr:$fp8);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = [{
    $query `,` $key `,` $value (`bias` $bias^)? (`mask` $mask^)? (`fill` $fill^)? (`keep` $keep^)?
    (`gain` $gain^)? `scale` $scale (`softcap` $softcap^)? (`causal` $causal^)?
    (`empty_is_nan` $empty_is_nan^)? (`partial` $partial^)? (`tf32` $tf32^)? (`fp8` $fp8^)?
    attr-dict `:` functional-type(operands, results)
  }];
}

def AttentionGradientOp : VerifiedOp<"attention_gradient", [AttrSizedOperandSegments]> {
  let summary = "The gradient of `oar.attention` by one factor, or by its scores";
  let description = [{
    `cotangent` is that of the attention's result, and `baseline` is `[batch..., queries, 1]`: for
    each query, the sum of the result times the cotangent. With `weights` the softmax of the scores,
    or 0 for a query that sees nothing:

    - By `value` it is `(weights * keep * gain)^T @ cotangent`.
    - By `scores` it is `weights * (cotangent @ value^T * keep * gain - baseline)`, and wide.
    - By `query` and `key` it is that, taken back through the mask, the cap and the first product.

    The cotangent is a factor like the other three, and what is multiplied by a factor may be
    rounded like one.
  }];
  let arguments = (ins FloatTensor:$query, FloatTensor:$key, FloatTensor:$value,
                       FloatTensor:$cotangent, FloatTensor:$baseline, Optional<FloatTensor>:$bias,
                       Optional<BoolTensor>:$mask, Optional<FloatTensor>:$fill,
                       Optional<BoolTensor>:$keep, OneOf<["query", "key", "value", "scores"]>:$by,
                       F64Attr:$scale, OptionalAttr<F64Attr>:$softcap, OptionalAttr<F64Attr>:$gain,
                       UnitAttr:$causal, UnitAttr:$tf32);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = [{
    $by $query `,` $key `,` $value `,` $cotangent `,` $baseline (`bias` $bias^)? (`mask` $mask^)?
    (`fill` $fill^)? (`keep` $keep^)? (`gain` $gain^)? `scale` $scale (`softcap` $softcap^)?
    (`causal` $causal^)? (`tf32` $tf32^)? attr-dict `:` functional-type(operands, results)
  }];
}

def FlashOp : VerifiedOp<"flash", [AttrSizedOperandSegments]> {
  let summary = "Attention that knows which tiles of its scores are hidden";
  let description = [{
    As `oar.attention`, but a score is 0 where `mask` is false, and `bias` is added after that.
    `tiles` has an entry for each 64 queries by 64 keys:

    - 0: the bias is -60000 or less throughout. The tile is left out, unless a query's other
      scores are all below -15000.
    - 1: nothing is known.
    - 2: the mask is true and the bias is 0 throughout.

    The result's axes but the last are in the given `order`. With `parts`, the tiles of keys are
    dealt in runs to so many partial results, along a new first axis.

    With `scales`, the queries, keys and values are E4M3 codes, and each of their rows has a scale,
    in a last axis of size 1.

    With `statistics` the result has only two columns, each query's peak and total. That op shares
    the kernel of its neighbour, if they have the same operands.
  }];
  let arguments = (ins FloatTensor:$query, FloatTensor:$key, FloatTensor:$value,
                       Optional<SizedTensorOf<[F32], "f32">>:$bias, Optional<BoolTensor>:$mask,
                       Optional<BoolTensor>:$keep,
                       Optional<SizedTensorOf<[F32], "f32">>:$query_scales,
                       Optional<SizedTensorOf<[F32], "f32">>:$key_scales,
                       Optional<SizedTensorOf<[F32], "f32">>:$value_scales,
                       Optional<SizedTensorOf<[I8], "i8">>:$tiles, F64Attr:$scale,
                       OptionalAttr<F64Attr>:$softcap, OptionalAttr<F64Attr>:$gain,
                       DenseI64ArrayAttr:$order, OptionalAttr<OneSize>:$parts,
                       UnitAttr:$statistics, UnitAttr:$empty_is_nan, UnitAttr:$tf32);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = [{
    $query `,` $key `,` $value (`bias` $bias^)? (`mask` $mask^)? (`keep` $keep^)? (`gain` $gain^)?
    (`scales` $query_scales^ `,` $key_scales `,` $value_scales)? (`tiles` $tiles^)? `scale` $scale
    (`softcap` $softcap^)? `order` $order (`parts` custom<Sizes>($parts)^)?
    (`statistics` $statistics^)? (`empty_is_nan` $empty_is_nan^)? (`tf32` $tf32^)? attr-dict `:`
    functional-type(operands, results)
  }];
}

def FlashGradientOp : VerifiedOp<"flash_gradient", [AttrSizedOperandSegments]> {
  let summary = "A gradient of attention that knows which tiles of its scores are hidden";
  let description = [{
    As `oar.attention_gradient`, with the scores, `tiles` and `order` of `oar.flash`. The weights
    follow from that op's `statistics`, and are 0 in a hidden tile. Neighbours with the same
    operands share a kernel.

    With `parts`, the gradient by `query` has so many terms, along a new first axis. The tiles of
    keys are dealt to them in turn.
  }];
  let arguments = (ins FloatTensor:$query, FloatTensor:$key, FloatTensor:$value,
                       FloatTensor:$cotangent, SizedTensorOf<[F32], "f32">:$baseline,
                       SizedTensorOf<[F32], "f32">:$statistics,
                       Optional<SizedTensorOf<[F32], "f32">>:$bias, Optional<BoolTensor>:$mask,
                       Optional<BoolTensor>:$keep, Optional<SizedTensorOf<[I8], "i8">>:$tiles,
                       OneOf<["query", "key", "value"]>:$by, F64Attr:$scale,
                       OptionalAttr<F64Attr>:$softcap, OptionalAttr<F64Attr>:$gain,
                       DenseI64ArrayAttr:$order, OptionalAttr<OneSize>:$parts, UnitAttr:$tf32);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = [{
    $by $query `,` $key `,` $value `,` $cotangent `,` $baseline `,` $statistics (`bias` $bias^)?
    (`mask` $mask^)? (`keep` $keep^)? (`gain` $gain^)? (`tiles` $tiles^)? `scale` $scale
    (`softcap` $softcap^)? `order` $order (`parts` custom<Sizes>($parts)^)? (`tf32` $tf32^)?
    attr-dict `:` functional-type(operands, results)
  }];
}
