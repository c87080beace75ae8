// Branches and loops. They have no regions: an op is inside one if it depends on its entrance.
include "oar/Base.td"

def PredicateTensor : Type<And<[BoolTensor.predicate, HasAnyRankOfPred<[0]>]>, "one bool",
                           "::mlir::RankedTensorType">,
                      BuildableType<"::mlir::RankedTensorType::get({}, $_builder.getI1Type())">;

def EnterOp : OarOp<"enter", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "Its input, inside a branch";
  let description = [{
    The ops that depend on it run only if the predicate is true, or with `not` only if it is false.
    That lasts as far as an `oar.merge` on the same predicate.
  }];
  let arguments = (ins AnyOarTensor:$input, PredicateTensor:$predicate, UnitAttr:$negated);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$input `if` (`not` $negated^)? $predicate attr-dict `:` type($result)";
}

def MergeOp : OarOp<"merge", [Pure, AllTypesMatch<["onTrue", "onFalse", "result"]>]> {
  let summary = "The result of the branch that ran";
  let description = [{
    ```mlir
    %a = oar.enter %x if %p : tensor<4xf32>
    %b = oar.sqrt %a : tensor<4xf32>
    %y = oar.merge %b else %x by %p : tensor<4xf32>
    ```
  }];
  let arguments = (ins AnyOarTensor:$onTrue, AnyOarTensor:$onFalse, PredicateTensor:$predicate);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$onTrue `else` $onFalse `by` $predicate attr-dict `:` type($result)";
}

// Not pure, since two that start alike go their own ways.
def CarryOp : OarOp<"carry", [MemoryEffects<[MemAlloc]>, AllTypesMatch<["first", "result"]>]> {
  let summary = "A variable of a loop, as an iteration begins";
  let description = "The ops that depend on it, as far as its `oar.repeat`, are the loop's body.";
  let arguments = (ins AnyOarTensor:$first);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$first attr-dict `:` type($result)";
}

def RepeatOp : VerifiedOp<"repeat", [SameVariadicOperandSize,
    RangedTypesMatchWith<"each next value has its variable's type", "carried", "next", "$_self">]> {
  let summary = "Ends an iteration, and starts another if the predicate is true";
  let description = [{
    The body runs at least once. The result stands for the finished loop, which `oar.leave` reads.
    `limit` promises that there are no more iterations than that.

    ```mlir
    %x = oar.carry %start : tensor<f32>
    %y = oar.sqrt %x : tensor<f32>
    %again = oar.compare lt %y, %x : tensor<f32>
    %loop = oar.repeat (%x) as (%y) while %again : tensor<f32>
    %last = oar.leave 0 of %loop : tensor<f32>
    ```
  }];
  let arguments = (ins Variadic<AnyOarTensor>:$carried, Variadic<AnyOarTensor>:$next,
                       PredicateTensor:$predicate, OptionalAttr<I64Attr>:$limit);
  let results = (outs PredicateTensor:$result);
  let assemblyFormat = [{
    ` ` `(` $carried `)` `as` ` ` `(` $next `)` `while` $predicate attr-dict `:` type($carried)
  }];
}

def LeaveOp : VerifiedOp<"leave"> {
  let summary = "A variable of a loop, after the last iteration";
  let arguments = (ins PredicateTensor:$loop, I64Attr:$index);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$index `of` $loop attr-dict `:` type($result)";
}

// Not pure, since each has memory of its own.
def CopyOp : OarOp<"copy", [MemoryEffects<[MemAlloc]>, AllTypesMatch<["input", "result"]>]> {
  let summary = "A copy into the memory of a merge or of a loop's variable";
  let arguments = (ins AnyOarTensor:$input, OptionalAttr<SizesAttr>:$offsets);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$input (`at` custom<Sizes>($offsets)^)? attr-dict `:` type($input)";
}

def CommitOp : OarOp<"commit", [MemoryEffects<[MemWrite]>]> {
  let summary = "Ends the call here if any check has failed";
  let description = "No step before it writes to a state or an input, and none after it can fail.";
  let assemblyFormat = "attr-dict";
}
