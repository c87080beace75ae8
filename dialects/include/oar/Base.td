// The dialect, its attribute, and the constraints that its ops share.
#ifndef OAR_BASE_TD
#define OAR_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/BuiltinAttributeInterfaces.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def OarDialect : Dialect {
  let name = "oar";
  let cppNamespace = "::oar";
  let summary = "Neural networks as graphs over tensors with named sizes";
  let description = [{
    Values are builtin tensors. A tensor with dynamic sizes names them all in its encoding:
    `tensor<?x?x384xf32, #oar.sizes<batch, seq, 384>>`. A static tensor has no encoding.

    `i1` is bool, `i8` to `i64` are signed, and `ui8` to `ui64` are unsigned. Nothing is implicit:
    operands are broadcast and cast by ops of their own. Arithmetic on floats narrower than `f32`
    is done in `f32` and rounded once for each op.
  }];
  let hasOperationAttrVerify = 1;
  let hasRegionArgAttrVerify = 1;
  let useDefaultAttributePrinterParser = 1;
  let extraClassDeclaration = "void registerAttributes();";
}

def SizesAttr : AttrDef<OarDialect, "Sizes"> {
  let mnemonic = "sizes";
  let summary = "A list of symbolic sizes";
  let description = [{
    A size is built from integers, dimensions, `+`, `-`, `*`, `floordiv(a, b)`, `min(a, b)` and
    `max(a, b)`. It is held as a canonical polynomial, so `2*(seq + 1)` and `seq + 2 + seq` are the
    same attribute.
  }];
  let parameters = (ins AttrParameter<"std::vector<::oar::Size>", "",
                                      "const std::vector<::oar::Size> &">:$sizes);
  let hasCustomAssemblyFormat = 1;
}

def OneSize : ConfinedAttr<SizesAttr, [AttrConstraint<
    CPred<"::llvm::cast<::oar::SizesAttr>($_self).getSizes().size() == 1">, "with one size">]>;

class OneOf<list<string> words> : StringBasedAttr<
    Or<!foreach(word, words, CPred<"::llvm::isa<::mlir::StringAttr>($_self) && "
        "::llvm::cast<::mlir::StringAttr>($_self).getValue() == \"" # word # "\"">)>,
    "one of " # !interleave(words, ", ")>;

def Scalar : AnyAttrOf<[APIntAttr, Attr<CPred<"::llvm::isa<::mlir::FloatAttr>($_self)">, "float">],
                       "an integer or a float">;

def Float : AnyTypeOf<[F4E2M1FN, F8E8M0FNU, F8E4M3FN, F8E5M2, F16, BF16, F32, F64], "float">;
def Integer : AnyTypeOf<[I8, I16, I32, I64, UI8, UI16, UI32, UI64], "integer">;

class SizedTensorOf<list<Type> elements, string what> : Type<
    And<[CPred<"::oar::hasNamedSizes($_self)">, RankedTensorOf<elements>.predicate]>,
    "tensor of " # what # " with static or named sizes", "::mlir::RankedTensorType">;

def AnyOarTensor : SizedTensorOf<[I1, Integer, Float], "bools or numbers">;
def NumberTensor : SizedTensorOf<[Integer, Float], "numbers">;
def FloatTensor : SizedTensorOf<[Float], "floats">;
def IntegerTensor : SizedTensorOf<[Integer], "integers">;
def BitsTensor : SizedTensorOf<[I1, Integer], "bools or integers">;
def BoolTensor : SizedTensorOf<[I1], "bools">;
def PositionTensor : SizedTensorOf<[I64], "i64">;

class OarOp<string mnemonic, list<Trait> traits = []> : Op<OarDialect, mnemonic, traits>;

// A pure op with constraints that Verifiers.cpp checks.
class VerifiedOp<string mnemonic, list<Trait> traits = []> : OarOp<mnemonic, traits # [Pure]> {
  let hasVerifier = 1;
}

#endif
