from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.matching import operands_of, without_unit_axes
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import dtypes, ops, sizes, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.views import long_axes
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class RecognizeNorms(Pass):
    """Finds RMS norm and layer norm written out in simplified primitives, in f32 or f64."""

    name = "recognize-norms"

    def run(self, program: Program) -> None:
        rewrite(program, _rms_norm, _layer_norm)


def _operands(value: ir.Value, name: str) -> Iterator[tuple[ir.Value, ...]]:
    return operands_of(without_unit_axes(value), name)


def _mean(value: ir.Value) -> tuple[ir.Value, tuple[int, ...]] | None:
    """What the value is the mean of, and over which axes."""
    for total, count in _operands(value, "oar.div"):
        reduce = producer(without_unit_axes(total), "oar.reduce")
        if reduce and attribute(reduce, "kind") == "sum":
            source, axes = reduce.operands[0], attribute(reduce, "axes")
            if ops.splat_value(count) == sizes.product(tensors.shape(source)[a] for a in axes):
                return source, axes
    return None


def _restores(spread: ir.Operation, axes: tuple[int, ...]) -> bool:
    """Whether a broadcast puts back exactly the axes that were reduced."""
    kept = [axis for axis in long_axes(spread.result) if axis not in axes]
    return list(attribute(spread, "axes")) == kept


def _divisions(value: ir.Value) -> Iterator[tuple[ir.Value, ir.Operation, ir.Value]]:
    """(dividend, broadcast, divisor), also when the product with a reciprocal is taken."""
    for dividend, divisor in operands_of(value, "oar.div"):
        if spread := producer(divisor, "oar.broadcast"):
            yield dividend, spread, spread.operands[0]
    for dividend, factor in operands_of(value, "oar.mul"):
        if spread := producer(factor, "oar.broadcast"):
            for one, divisor in _operands(spread.operands[0], "oar.div"):
                if ops.splat_value(one) == 1:
                    yield dividend, spread, divisor


def _rms_norm(op: ir.Operation) -> ir.Value | None:
    if tensors.dtype(op.result) not in (dtypes.F32, dtypes.F64):
        return None
    for source, spread, divisor in _divisions(op.result):
        for (radicand,) in _operands(divisor, "oar.sqrt"):
            for power, offset in _operands(radicand, "oar.add"):
                mean, epsilon = _mean(power), ops.splat_value(offset)
                if mean is None or epsilon is None or not _restores(spread, mean[1]):
                    continue
                if (source, source) in operands_of(mean[0], "oar.mul"):
                    return ops.rms_norm(source, mean[1], epsilon)
    return None


def _layer_norm(op: ir.Operation) -> ir.Value | None:
    """Layer norm is the RMS norm of what is left when the mean is taken away."""
    if op.name != "oar.rms_norm" or dtypes.is_narrow_float(tensors.dtype(op.result)):
        return None
    axes = attribute(op, "axes")
    for source, centre in operands_of(op.operands[0], "oar.sub"):
        spread = producer(centre, "oar.broadcast")
        if spread and _restores(spread, axes) and _mean(spread.operands[0]) == (source, axes):
            return ops.layer_norm(source, axes, attribute(op, "epsilon"))
    return None
