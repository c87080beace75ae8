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
    `two_level` alone takes `overall`, the largest magnitude in the whole tensor.
  }];
  let arguments = (ins WideTensor:$amax, Optional<WideTensor>:$overall, ScalingRule:$rule,
                       F64Attr:$largest);
  let results = (outs ScaleTensor:$result);
  let assemblyFormat = [{
    custom<Word>($rule) $amax (`,` $overall^)? `largest` $largest attr-dict `:`
    functional-type(operands, results)
  }];
}

def QuantizeOp : VerifiedOp<"quantize"> {
  let summary = "Scales each block into the range of the codes, rounds to even, and saturates";
  let description = "The rule and the maxima are as for `oar.scales`." # blocks;
  let arguments = (ins WideTensor:$input, WideTensor:$amax, Optional<WideTensor>:$overall,
                       ScalingRule:$rule, DenseI64ArrayAttr:$block);
  let results = (outs CodeTensor:$result);
  let assemblyFormat = [{
    custom<Word>($rule) $input `,` $amax (`,` $overall^)? `block` $block attr-dict `:`
    functional-type(operands, results)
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

def UnpackOp : VerifiedOp<"unpack"> {
  let summary = "Bytes seen as pairs of 4-bit codes, the first in the low half";
  let description = "The last axis doubles. Any other tensor of such codes takes a byte for each.";
  let arguments = (ins SizedTensorOf<[UI8], "ui8">:$input);
  let results = (outs SizedTensorOf<[F4E2M1FN], "f4E2M1FN">:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}
