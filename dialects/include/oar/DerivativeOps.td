// What stands for a derivative until `differentiate` has built it.
include "oar/Base.td"

def VariableOp : OarOp<"variable", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "Its input, as something to differentiate by";
  let description = [{
    No pass looks through it. `number` keeps apart two variables that have one value, as nested
    derivatives do.
  }];
  let arguments = (ins FloatTensor:$input, I64Attr:$number);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = "$number `of` $input attr-dict `:` type($result)";
}

def StopGradientOp : OarOp<"stop_gradient", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "Its input, as a constant to every derivative";
  let arguments = (ins FloatTensor:$input);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def GradientOp : OarOp<"gradient", [Pure, SameVariadicOperandSize,
    AllTypesMatch<["variable", "result"]>,
    RangedTypesMatchWith<"each cotangent has its output's type", "outputs", "cotangents", "$_self">,
    PredOpTrait<"the first operand is an oar.variable",
                CPred<"::llvm::isa_and_nonnull<::oar::VariableOp>($_op.getOperand(0).getDefiningOp())">>]> {
  let summary = "The gradient, by a variable, of the sum of `outputs` times `cotangents`";
  let description = [{
    The cotangents count as constants here, but not to a derivative of the result.

    ```mlir
    %x = oar.variable 0 of %input : tensor<4xf32>
    %y = oar.sin %x : tensor<4xf32>
    %dx = oar.gradient(%y) times (%dy) by %x : (tensor<4xf32>) -> tensor<4xf32>
    ```
  }];
  let arguments = (ins FloatTensor:$variable, Variadic<FloatTensor>:$outputs,
                       Variadic<FloatTensor>:$cotangents);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = [{
    `(` $outputs `)` `times` `(` $cotangents `)` `by` $variable attr-dict `:`
    `(` type($outputs) `)` `->` type($result)
  }];
}
