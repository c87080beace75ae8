// What the chip does, in tiles and loops. Addresses and bounds are Oarlock's symbolic sizes.
include "mlir/IR/SymbolInterfaces.td"
include "oar/Base.td"

def NpuDialect : Dialect {
  let name = "npu";
  let cppNamespace = "::npu";
  let dependentDialects = ["::oar::OarDialect"];
  let useDefaultTypePrinterParser = 1;
}

def Tile : TypeDef<NpuDialect, "Tile"> {
  let mnemonic = "tile";
  let summary = "32 by 32 floats in the scratchpad";
}

def TwoSizes : ConfinedAttr<SizesAttr, [AttrConstraint<
    CPred<"::llvm::cast<::oar::SizesAttr>($_self).getSizes().size() == 2">, "with two sizes">]>;

class NpuOp<string mnemonic, list<Trait> traits = []> : Op<NpuDialect, mnemonic, traits>;

def KernelOp : NpuOp<"kernel", [Symbol, IsolatedFromAbove, NoTerminator, SingleBlock]> {
  let summary = "What one launch runs. Its sizes may name its `scalars` and the loops around them";
  let arguments = (ins SymbolNameAttr:$sym_name, StrArrayAttr:$scalars,
                       OptionalAttr<I64Attr>:$scratchpad_bytes);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat =
      "$sym_name $scalars (`scratchpad` $scratchpad_bytes^)? attr-dict-with-keyword $body";
  let hasRegionVerifier = 1;
}

def LoopOp : NpuOp<"loop", [NoTerminator, SingleBlock]> {
  let summary = "Counts from 0 to below `extent`";
  let arguments = (ins StrAttr:$variable, OneSize:$extent,
                       ConfinedAttr<I64Attr, [IntPositive]>:$step);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$variable `to` $extent `step` $step attr-dict-with-keyword $body";
}

// Makes a tile. `npu-allocate` gives it an address in the scratchpad.
class TileOp<string mnemonic, dag inputs, string format> : NpuOp<mnemonic> {
  let arguments = !con(inputs, (ins OptionalAttr<I64Attr>:$address));
  let results = (outs Tile:$result);
  let assemblyFormat = format # " (`at` $address^)? attr-dict";
}

// Rows and columns of one of the launch's buffers, counted in floats.
defvar window = (ins I64Attr:$buffer, OneSize:$offset, TwoSizes:$strides, TwoSizes:$extents);
defvar windowFormat = "`buffer` $buffer `offset` $offset `strides` $strides `extents` $extents";

def LoadOp : TileOp<"load", window, windowFormat> {
  let summary = "DMA from device memory. The rest of the tile becomes zero";
}

def StoreOp : NpuOp<"store"> {
  let summary = "DMA to device memory";
  let arguments = !con((ins Tile:$tile), window);
  let assemblyFormat = !strconcat("$tile `to` ", windowFormat, " attr-dict");
}

def FillOp : TileOp<"fill", (ins F32Attr:$value), "$value"> {
  let summary = "A tile of one value";
}

def VectorOp : TileOp<"vector",
    (ins OneOf<["add", "sub", "mul", "div", "max", "min"]>:$function, Tile:$lhs, Tile:$rhs),
    "$function $lhs `,` $rhs"> {
  let summary = "The vector unit: a function of each pair of elements";
}

def MatmulOp : NpuOp<"matmul"> {
  let summary = "The matrix unit: adds `lhs @ rhs` to `sums`, in place";
  let arguments = (ins Tile:$sums, Tile:$lhs, Tile:$rhs);
  let assemblyFormat = "$lhs `,` $rhs `into` $sums attr-dict";
}
