// Narrow codes, and the scales that blocks of them share.
include "oar/Base.td"

defvar blocks = [{

    `block` has an extent for each axis, where 0 means the whole axis. A tensor of scales or maxima
    has an element for each block, and the last block of an axis may be partial.
}];

def WideTensor : SizedTensorOf<[F32], "f32">;
def CodeTensor : SizedTensorOf<[F8E4M3FN, F8E5M2, F4E2M1FN, I8], "codes">;
def ScaleTensor : SizedTensorOf<[F32, F8E8M0FNU, F8E4M3FN], "scales">;
def ScalingRule : OneOf<["exact", "power_of_two", "shared_exponent", "two_level", "integer"]>;

def AmaxOp : VerifiedOp<"amax"> {
  let summary = "The largest magnitude in each block, or NaN if there is one";
  let description = "An empty block gives 0." # blocks;
  let arguments = (ins WideTensor:$input, DenseI64ArrayAttr:$block);
  let results = (outs WideTensor:$result);
  let assemblyFormat = "$input `block` $block attr-dict `:` type($input) `->` type($result)";
}

def ScalesOp : VerifiedOp<"scales"> {
  let summary = "What the codes of `oar.quantize` must be multiplied by";
  let description = [{
    `largest` is the largest code. [Quantization](quantization.md#rules) defines each rule.
    `two_level` alone takes `overall`, the largest magnitude in the whole tensor. With `strict`, a
    maximum that is not finite gives the scale NaN, so that saturation hides no infinity.
  }];
  let arguments = (ins WideTensor:$amax, Optional<WideTensor>:$overall, ScalingRule:$rule,
                       F64Attr:$largest, UnitAttr:$strict);
  let results = (outs ScaleTensor:$result);
  let assemblyFormat = [{
    custom<Word>($rule) $amax (`,` $overall^)? `largest` $largest attr-dict `:`
    functional-type(operands, results)
  }];
}

def QuantizeOp : VerifiedOp<"quantize"> {
  let summary = "Scales each block into the range of the codes, rounds to even, and saturates";
  let description = "The rule, the maxima and `strict` are as for `oar.scales`." # blocks;
  let arguments = (ins WideTensor:$input, WideTensor:$amax, Optional<WideTensor>:$overall,
                       ScalingRule:$rule, DenseI64ArrayAttr:$block, UnitAttr:$strict);
  let results = (outs CodeTensor:$result);
  let assemblyFormat = [{
    custom<Word>($rule) $input `,` $amax (`,` $overall^)? `block` $block attr-dict `:`
    functional-type(operands, results)
  }];
}

def QuantizeRandomlyOp : VerifiedOp<"quantize_randomly"> {
  let summary = "As `oar.quantize`, but rounds up or down at random, and so without bias";
  let description = [{
    `noise` is uniform in [0, 1). A value takes the code above it where the noise is less than its
    share of the way there.
  }];
  let arguments = (ins WideTensor:$input, WideTensor:$noise, WideTensor:$amax,
                       Optional<WideTensor>:$overall, ScalingRule:$rule, DenseI64ArrayAttr:$block,
                       UnitAttr:$strict);
  let results = (outs SizedTensorOf<[F8E4M3FN, F8E5M2, F4E2M1FN], "float codes">:$result);
  let assemblyFormat = [{
    custom<Word>($rule) $input `,` $amax (`,` $overall^)? `noise` $noise `block` $block attr-dict
    `:` functional-type(operands, results)
  }];
}

def DequantizeOp : VerifiedOp<"dequantize"> {
  let summary = "Each code times its block's scale";
  let description = "The product is in f32." # blocks;
  let arguments = (ins CodeTensor:$codes, ScaleTensor:$scales, DenseI64ArrayAttr:$block);
  let results = (outs WideTensor:$result);
  let assemblyFormat =
      "$codes `,` $scales `block` $block attr-dict `:` functional-type(operands, results)";
}

def ScaledMatmulOp : VerifiedOp<"scaled_matmul"> {
  let summary = "Matrix product of dequantized factors, which are never stored";
  let description = [{
    `lhs` is `[batch..., m, k]`, and may be wide. `rhs` is `[k, n]`. There is a tensor of `scales`
    for each factor that has a block, as for `oar.dequantize`. Sums are in f32, or in i32 if both
    factors are integers without scales. `tf32` is as for `oar.matmul`, and speaks of `lhs`.
  }];
  let arguments = (ins SizedTensorOf<[Float, I8, UI8, I16], "floats or codes">:$lhs,
                       CodeTensor:$rhs, Variadic<ScaleTensor>:$scales,
                       OptionalAttr<DenseI64ArrayAttr>:$lhs_block,
                       OptionalAttr<DenseI64ArrayAttr>:$rhs_block, UnitAttr:$tf32);
  let results = (outs SizedTensorOf<[F32, I32], "f32 or i32">:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs (`scales` $scales^)? (`lhs_block` $lhs_block^)? (`rhs_block` $rhs_block^)?
    (`tf32` $tf32^)? attr-dict `:` functional-type(operands, results)
  }];
}

def LinearOp : VerifiedOp<"linear"> {
  let summary = "One of the three matmuls of a layer that a recipe is yet to quantize";
  let description = [{
    The input `x` is `[tokens..., k]`, the output's gradient `dy` is `[tokens..., n]`, and the
    weight `w` is `[k, n]`, or `[n, k]` if it is `transposed`.

    | `product` | Operands | Result |
    |---|---|---|
    | `forward` | `x`, `w` | Like `dy` |
    | `input_gradient` | `dy`, `w` | Like `x` |
    | `weight_gradient` | `x`, `dy` | Like `w` |

    The gradients of each are the other two, so every factor keeps its role in a derivative.
  }];
  let arguments = (ins OneOf<["forward", "input_gradient", "weight_gradient"]>:$product,
                       WideTensor:$lhs, WideTensor:$rhs, UnitAttr:$transposed, StrAttr:$layer,
                       StrAttr:$recipe);
  let results = (outs WideTensor:$result);
  let assemblyFormat = [{
    custom<Word>($product) $lhs `,` $rhs (`transposed` $transposed^)? `of` $layer `in` $recipe
    attr-dict `:` functional-type(operands, results)
  }];
}

def StraightThroughOp
    : OarOp<"straight_through", [Pure, AllTypesMatch<["rounded", "source", "result"]>]> {
  let summary = "A rounded value, which every derivative takes for its source";
  let arguments = (ins FloatTensor:$rounded, FloatTensor:$source);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = "$rounded `for` $source attr-dict `:` type($result)";
}

def UnpackOp : VerifiedOp<"unpack"> {
  let summary = "Bytes seen as pairs of 4-bit codes, the first in the low half";
  let description = "The last axis doubles. Any other tensor of such codes takes a byte for each.";
  let arguments = (ins SizedTensorOf<[UI8], "ui8">:$input);
  let results = (outs SizedTensorOf<[F4E2M1FN], "f4E2M1FN">:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}
