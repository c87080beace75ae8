from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.rewriting import has_op, rewrite
from oarlock_dialects import dtypes, operations, ops, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.contractions import conv_like
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class FoldBatchNorm(Pass):
    """Folds a constant scale and shift for each feature into the convolution before them.

    That is what batch norm is at inference. The new filter and bias are expressions over the old
    weights, which other users keep. Narrow floats are left alone, since they round at each step.
    """

    name = "fold-batch-norm"

    def run(self, program: Program) -> None:
        if has_op(program, "oar.conv"):
            rewrite(program, _Folder(program).fold)


class _Folder:
    def __init__(self, program: Program) -> None:
        self._constants = find_constants(program.main())

    def fold(self, op: ir.Operation) -> ir.Value | None:
        if op.name not in ("oar.mul", "oar.div", "oar.add", "oar.sub"):
            return None
        if tensors.dtype(op.result) not in (dtypes.F32, dtypes.F64):
            return None
        name = op.name.removeprefix("oar.")
        source, vector = self._split(op)
        if vector is None or not _has_one_user(source):
            return None
        bias = None
        if biased := producer(source, "oar.add"):
            source, bias = self._split(biased)
            if bias is None or not _has_one_user(source):
                return None
        conv = producer(source, "oar.conv")
        if conv is None or conv.operands[1] not in self._constants:
            return None

        if name in ("mul", "div"):
            kernel = conv.operands[1]
            kernel = self._constant(ops.elementwise(name, kernel, _by_feature(vector, kernel)))
            with conv.location:
                source = conv_like(conv, conv.operands[0], kernel)
        elif bias is None:
            if name == "add":
                return None
            bias = ops.full_like(vector, 0)
        if bias is None:
            return source
        bias = self._constant(ops.elementwise(name, bias, vector))
        return ops.elementwise("add", source, _by_feature(bias, source))

    def _split(self, op: ir.Operation) -> tuple[ir.Value, ir.Value | None]:
        """One operand, and the constant vector that the other repeats for every position."""
        left, right = op.operands
        commutes = op.name in ("oar.mul", "oar.add")
        for source, other in [(left, right), (right, left)][: 1 + commutes]:
            repeat = producer(other, "oar.broadcast")
            by_feature = repeat and attribute(repeat, "axes") == (tensors.rank(other) - 1,)
            if repeat and by_feature and repeat.operands[0] in self._constants:
                return source, repeat.operands[0]
        return left, None

    def _constant(self, value: ir.Value) -> ir.Value:
        self._constants.add(value)
        return value


def _has_one_user(value: ir.Value) -> bool:
    return len(operations.users(value)) == 1


def _by_feature(vector: ir.Value, like: ir.Value) -> ir.Value:
    return ops.broadcast(vector, tensors.shape(like), [tensors.rank(like) - 1])
