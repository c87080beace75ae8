"""Works around a fault in LLVM 22's code for AVX-512.

It folds a truncation into the masked store that follows. If the mask is known to have one lane, it
then stores that lane at its width before the truncation, over the elements that come next.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm


def hide_store_masks(code: ir.Operation) -> None:
    """Passes the mask of each store of integers through an empty piece of assembly."""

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
