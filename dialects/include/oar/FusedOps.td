// Ops that are defined by their decomposition into the others.
include "oar/Base.td"

def SoftmaxOp : VerifiedOp<"softmax", [AllTypesMatch<["input", "result"]>]> {
  let summary = "`exp(x) / sum(exp(x))` along an axis";
  let arguments = (ins FloatTensor:$input, I64Attr:$axis);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = "$input `along` $axis attr-dict `:` type($result)";
}

class NormOp<string mnemonic, string what>
    : VerifiedOp<mnemonic, [AllTypesMatch<["input", "result"]>]> {
  let summary = what;
  let description = "The means are over `axes`. A learned scale and shift are ops of their own.";
  let arguments = (ins FloatTensor:$input, DenseI64ArrayAttr:$axes, F64Attr:$epsilon);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = "$input `over` $axes `epsilon` $epsilon attr-dict `:` type($result)";
}

def LayerNormOp : NormOp<"layer_norm", "`(x - mean(x)) / sqrt(variance(x) + epsilon)`">;
def RmsNormOp : NormOp<"rms_norm", "`x / sqrt(mean(x*x) + epsilon)`">;

def RotaryOp : VerifiedOp<"rotary", [AllTypesMatch<["input", "cos", "sin", "result"]>]> {
  let summary = "Rotary position embedding";
  let description = [{
    With `a` and `b` the halves of the input's last axis: `input*cos + concat(-b, a)*sin`.
  }];
  let arguments = (ins FloatTensor:$input, FloatTensor:$cos, FloatTensor:$sin);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = "$input `,` $cos `,` $sin attr-dict `:` type($result)";
}
