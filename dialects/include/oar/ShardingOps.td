// Meshes of devices, how tensors are split over them, and what the devices exchange.
include "oar/Base.td"

def SplitAttr : AttrDef<OarDialect, "Split"> {
  let mnemonic = "split";
  let summary = "Mesh axes, major first, that split a run of a dimension";
  let description = [{
    `tp` splits all of the dimension evenly, and `tp : 768` each run of 768 in it. `tp : 576 by 320`
    gives each device 320, of which the last device's end in padding. With `folded` there are twice
    as many chunks as devices, and device `r` holds chunk `r` from each end.
  }];
  let parameters = (ins ArrayRefParameter<"::mlir::StringAttr">:$axes,
                        "::oar::SizesAttr":$sizes, "bool":$folded);
  let hasCustomAssemblyFormat = 1;
}

def DimensionAttr : AttrDef<OarDialect, "Dimension"> {
  let mnemonic = "dimension";
  let summary = "How one dimension is split";
  let description = [{
    `{}` is whole, and `{dp : batch | sp : seq}` has two splits, major first. A `?` leaves it open:
    propagation may add axes.
  }];
  let parameters = (ins ArrayRefParameter<"::oar::SplitAttr">:$splits, "bool":$open);
  let hasCustomAssemblyFormat = 1;
}

def ShardingAttr : AttrDef<OarDialect, "Sharding"> {
  let mnemonic = "sharding";
  let summary = "How a tensor is spread over the mesh";
  let description = [{
    Each axis appears at most once. Along a `pending` one, the tensor is the combination of what the
    devices hold. An op or an input may carry one as `oar.sharding`, and with it `oar.origin`, which
    names the annotations that it was inferred from.

    ```mlir
    #oar.sharding<[{dp}, {?}, {} ] pending sum {tp}>
    ```
  }];
  let parameters = (ins ArrayRefParameter<"::oar::DimensionAttr">:$dimensions,
                        "::mlir::StringAttr":$combiner,
                        ArrayRefParameter<"::mlir::StringAttr">:$pending);
  let hasCustomAssemblyFormat = 1;
}

def AxisOp : OarOp<"axis", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "Declares an axis of the mesh. The first is the major one";
  let description = "In sizes, `rank.NAME` is a device's position on it.";
  let arguments = (ins StrAttr:$name, ConfinedAttr<I64Attr, [IntPositive]>:$size);
  let assemblyFormat = "custom<Word>($name) `size` $size attr-dict";
  let hasVerifier = 1;
}

def ShardOp : VerifiedOp<"shard", [AllTypesMatch<["input", "result"]>]> {
  let summary = "The input, held in this sharding";
  let description = "In a module with no mesh it does nothing.";
  let arguments = (ins AnyOarTensor:$input, ShardingAttr:$sharding);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$input `as` $sharding attr-dict `:` type($result)";
}

class CollectiveOp<string mnemonic, dag attributes, string before, string after, string what>
    : VerifiedOp<mnemonic> {
  let summary = what;
  let description = [{
    Among the devices that differ only on `axes`, in row-major order. A `delivery` only gathers an
    output for the caller. An `overlapped` one runs until its result is first used.
  }];
  let arguments = !con((ins AnyOarTensor:$input, StrArrayAttr:$axes), attributes,
                       (ins UnitAttr:$delivery, UnitAttr:$overlapped));
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = before # " $input `over` custom<Axes>($axes) " # after # [{
    (`delivery` $delivery^)? (`overlapped` $overlapped^)? attr-dict `:` type($input) `->`
    type($result)
  }];
}

def AllReduceOp : CollectiveOp<"all_reduce", (ins Combiner:$kind), "custom<Word>($kind)", "",
                               "Combines the devices' inputs">;
def AllGatherOp : CollectiveOp<"all_gather", (ins), "", "",
                               "Stacks the devices' inputs along a new first axis">;
def ReduceScatterOp : CollectiveOp<"reduce_scatter", (ins Combiner:$kind), "custom<Word>($kind)",
                                   "", "Device `r` gets the combination of each one's row `r`">;
def AllToAllOp : CollectiveOp<"all_to_all", (ins), "", "",
                              "Row `s` on device `r` comes from row `r` on device `s`">;
def PermuteOp : CollectiveOp<"permute", (ins I64Attr:$shift, UnitAttr:$cyclic), "",
                             "`by` $shift (`cyclic` $cyclic^)?",
                             "Device `r` gets the input of device `r - shift`, or zeros">;

def RaggedAllToAllOp : VerifiedOp<"ragged_all_to_all", [AllTypesMatch<["input", "result"]>,
                                                        AllTypesMatch<["sent", "received"]>]> {
  let summary = "An all-to-all in which only the first rows of each block travel";
  let description = [{
    `input` is `[devices, rows, ...]` and `sent` is `[devices, groups]`. The rows that go to a
    device are as many as the sum of its counts, which travel too and arrive as `received`. The rest
    of each block of the result is undefined. A count that is negative or too large fails the call.
  }];
  let arguments = (ins AnyOarTensor:$input, PositionTensor:$sent, StrArrayAttr:$axes,
                       UnitAttr:$overlapped);
  let results = (outs AnyOarTensor:$result, PositionTensor:$received);
  let assemblyFormat = [{
    $input `counts` $sent `over` custom<Axes>($axes) (`overlapped` $overlapped^)? attr-dict `:`
    type($input) `,` type($sent)
  }];
}
