from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.matching import operands_of
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import dtypes, ops, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class RecognizeRotary(Pass):
    """Finds `x*cos + concat(-b, a)*sin` in f32 or f64, where `a` and `b` are the halves of `x`."""

    name = "recognize-rotary"

    def run(self, program: Program) -> None:
        rewrite(program, _rotary)


def _rotary(op: ir.Operation) -> ir.Value | None:
    if tensors.dtype(op.result) not in (dtypes.F32, dtypes.F64):
        return None
    for straight, crossed in operands_of(op.result, "oar.add"):
        for source, cos in operands_of(straight, "oar.mul"):
            for turned, sin in operands_of(crossed, "oar.mul"):
                if _is_turned(turned, source):
                    return ops.rotary(source, cos, sin)
    return None


def _is_turned(value: ir.Value, source: ir.Value) -> bool:
    concat = producer(value, "oar.concat")
    if concat is None or len(concat.operands) != 2:
        return False
    negated = producer(concat.operands[0], "oar.neg")
    return (
        negated is not None
        and _is_half(negated.operands[0], source, 1)
        and _is_half(concat.operands[1], source, 0)
    )


def _is_half(value: ir.Value, source: ir.Value, which: int) -> bool:
    *outer, width = tensors.shape(source)
    half = producer(value, "oar.slice")
    return (
        half is not None
        and isinstance(width, int)
        and width % 2 == 0
        and half.operands[0] == source
        and tensors.shape(value) == (*outer, width // 2)
        and attribute(half, "starts") == (*[0] * len(outer), which * width // 2)
        and set(attribute(half, "steps")) == {1}
    )
