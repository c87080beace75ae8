"""Works around what LLVM 22 gets wrong on x86."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm

# It rounds to an f32 with an odd last bit first, so that the second rounding is still right.
_F64_TO_F16 = """
define hidden half @__truncdfhf2(double %x) {
  %near = fptrunc double %x to float
  %back = fpext float %near to double
  %x.bits = bitcast double %x to i64
  %back.bits = bitcast double %back to i64
  %went.up = icmp ugt i64 %back.bits, %x.bits
  %is.inexact = fcmp one double %back, %x
  %bits = bitcast float %near to i32
  %step = zext i1 %went.up to i32
  %down = sub i32 %bits, %step
  %odd = or i32 %down, 1
  %chosen = select i1 %is.inexact, i32 %odd, i32 %bits
  %single = bitcast i32 %chosen to float
  %result = fptrunc float %single to half
  ret half %result
}
"""


def with_library_calls(llvm_ir: str) -> str:
    """To give an f16 the sign of an f64, LLVM calls a library, and an artifact links none."""
    may_call = "@llvm.copysign.f64" in llvm_ir and " to half" in llvm_ir
    return llvm_ir + _F64_TO_F16 if may_call else llvm_ir


def keep_loads_apart() -> None:
    """Goes between the steps of an unrolled sum.

    LLVM would otherwise bring neighbouring loads together, and spill them for lack of registers.
    """
    llvm.inline_asm(None, [], "", "~{memory}", has_side_effects=True)


def hide_store_masks(code: ir.Operation) -> None:
    """Passes the mask of each store of integers through an empty piece of assembly.

    With AVX-512, LLVM folds a truncation into a masked store. If the mask is known to have one
    lane, it then stores that lane at its old width, over the elements that come next.
    """

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "llvm.intr.masked.store":
            element = op.operands[0].type.element_type
            if isinstance(element, ir.IntegerType) and element.width < 64:
                with ir.InsertionPoint(op), op.location:
                    op.operands[2] = _hidden(op.operands[2])
        return ir.WalkResult.ADVANCE

    code.walk(visit)


def _hidden(mask: ir.Value) -> ir.Value:
    count, word = mask.type.shape[0], ir.IntegerType.get_signless(64)
    if count >= 64:
        kind, place = (word, "r") if count == 64 else (ir.VectorType.get([count // 64], word), "v")
        words = llvm.inline_asm(kind, [llvm.bitcast(kind, mask)], "", f"={place},0")
        return llvm.bitcast(mask.type, words)
    bits = ir.IntegerType.get_signless(count)
    number = llvm.inline_asm(word, [llvm.zext(word, llvm.bitcast(bits, mask))], "", "=r,0")
    return llvm.bitcast(mask.type, ir.Operation.create("llvm.trunc", [bits], [number]).result)
