// Messages between the stages of a pipeline, and what joins its micro-batches.
include "oar/Base.td"

class MessageOp<string mnemonic> : OarOp<mnemonic, [MemoryEffects<[MemWrite]>]> {
  dag route = (ins StrArrayAttr:$axes, ConfinedAttr<I64Attr, [IntNonNegative]>:$sender,
                   ConfinedAttr<I64Attr, [IntNonNegative]>:$receiver, I64Attr:$channel,
                   UnitAttr:$delivery, UnitAttr:$overlapped);
  string routeFormat = [{
    `over` custom<Axes>($axes) `from` $sender `to` $receiver `channel` $channel
    (`delivery` $delivery^)? (`overlapped` $overlapped^)? attr-dict `:`
  }];
  let results = (outs AnyOarTensor:$result);
}

def SendOp : MessageOp<"send"> {
  let summary = "Sends a tensor to the `oar.recv` of the same channel, in another function";
  let description = "The result is empty. The input may be overwritten once that has been used.";
  let arguments = !con((ins AnyOarTensor:$input), route);
  let assemblyFormat = "$input" # routeFormat # "type($input) `->` type($result)";
}

def RecvOp : MessageOp<"recv"> {
  let summary = "The tensor that the `oar.send` of the same channel is given";
  let arguments = route;
  let assemblyFormat = routeFormat # "type($result)";
}

def AwaitOp : OarOp<"await", [MemoryEffects<[MemWrite]>]> {
  let summary = "Uses a result, and so waits for what is on its way";
  let arguments = (ins AnyOarTensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

// Not pure, since two that start alike go their own ways.
def RunningOp : OarOp<"running", [MemoryEffects<[MemAlloc]>, AllTypesMatch<["first", "result"]>]> {
  let summary = "What the previous micro-batch has finished, or in the first one the operand";
  let description = [{
    ```mlir
    %so_far = oar.running %zeros : tensor<4xf32>
    %sum = oar.add %so_far, %term : tensor<4xf32>
    %each = oar.finish %sum continuing %so_far : tensor<4xf32> : tensor<4xf32>
    %total = oar.instance 7 of %each : tensor<4xf32>
    ```
  }];
  let arguments = (ins AnyOarTensor:$first);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$first attr-dict `:` type($result)";
}

def FinishOp : OarOp<"finish", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "A result of each micro-batch, which `oar.instance` reads";
  let arguments = (ins AnyOarTensor:$input, Optional<AnyOarTensor>:$running);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat =
      "$input (`continuing` $running^ `:` type($running))? attr-dict `:` type($result)";
}

def InstanceOp : OarOp<"instance", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "What the micro-batch of this index has finished";
  let arguments = (ins AnyOarTensor:$input, ConfinedAttr<I64Attr, [IntNonNegative]>:$index);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$index `of` $input attr-dict `:` type($result)";
}
