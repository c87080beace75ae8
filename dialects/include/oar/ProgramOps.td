// Dimensions, stored tensors, and values made from nothing.
include "oar/Base.td"

def DimOp : OarOp<"dim", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "Declares a dynamic size and its range";
  let description = [{
    Both ends are included. Summaries and the memory planner use the example. Names that start with
    an underscore are kept for the loops of kernels.

    ```mlir
    oar.dim seq from 1 to 512 example 128
    ```
  }];
  let arguments = (ins StrAttr:$name, I64Attr:$minimum, I64Attr:$maximum, I64Attr:$example);
  let assemblyFormat =
      "custom<Word>($name) `from` $minimum `to` $maximum `example` $example attr-dict";
  let hasVerifier = 1;
}

class StoredOp<string mnemonic> : VerifiedOp<mnemonic> {
  let arguments = (ins StrAttr:$name);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$name attr-dict `:` type($result)";
}

def WeightOp : StoredOp<"weight"> {
  let summary = "A constant tensor that is stored outside the IR";
  let description = "The module's `oar.weights` attribute says where the weights are.";
}

def StateOp : StoredOp<"state"> {
  let summary = "A tensor that lasts from call to call, as it was when this call began";
  let description = "Its first value is the weight of the same name, unless it is `zeroed` or has the constant `initial`.";
  let arguments = (ins StrAttr:$name, UnitAttr:$zeroed, Optional<AnyOarTensor>:$initial);
  let assemblyFormat = "$name (`from` $initial^ `:` type($initial))? attr-dict `:` type($result)";
}

def UpdateOp : OarOp<"update", [SameTypeOperands, MemoryEffects<[MemWrite]>]> {
  let summary = "Overwrites an input or a state when the call ends";
  let description = "Ops in this call, wherever they stand, see the old value.";
  let arguments = (ins AnyOarTensor:$target, AnyOarTensor:$value);
  let assemblyFormat = "$target `with` $value attr-dict `:` type($target)";
  let hasVerifier = 1;
}

def AppendOp : OarOp<"append", [AllTypesMatch<["cache", "result"]>, MemoryEffects<[MemWrite]>]> {
  let summary = "Overwrites the last rows of an input in place, and gives the whole input";
  let description = [{
    The rows before them are those that earlier calls have written. Nothing else may use the input.

    ```mlir
    %keys = oar.append %row to %cache : tensor<1x64xf32>, tensor<9x64xf32>
    ```
  }];
  let arguments = (ins AnyOarTensor:$cache, AnyOarTensor:$rows);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$rows `to` $cache attr-dict `:` type($rows) `,` type($cache)";
  let hasVerifier = 1;
}

def FullOp : VerifiedOp<"full"> {
  let summary = "A tensor filled with one value";
  let arguments = (ins Scalar:$value);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "`(` $value `)` attr-dict `:` type($result)";
}

def SizeOp : OarOp<"size", [Pure]> {
  let summary = "A tensor filled with the value of a size";
  let arguments = (ins OneSize:$value);
  let results = (outs PositionTensor:$result);
  let assemblyFormat = "custom<Sizes>($value) attr-dict `:` type($result)";
}

def IotaOp : VerifiedOp<"iota"> {
  let summary = "Each element's position along one axis";
  let arguments = (ins I64Attr:$axis);
  let results = (outs PositionTensor:$result);
  let assemblyFormat = "`along` $axis attr-dict `:` type($result)";
}
