from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.batch_views import BatchViews
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.remarks import remark
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import dtypes, operations, ops
from oarlock_dialects.dtypes import F8E4M3FN, F32, F64
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formats import WHOLE, Format
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.program import Program
from oarlock_dialects.tensors import dtype, rank, shape

# A row is one token of one head, so no token's codes depend on another's.
ROWS = Format(F8E4M3FN, (1, WHOLE), "power_of_two")
# A row of zeros would get a scale of 1, and that would crowd the other keys' weights out of E4M3.
_LEAST_AMAX = 2.0**-64


@dataclass(frozen=True)
class QuantizeAttention(Pass):
    """Rounds the queries, keys and values of each `oar.attention` to E4M3, and marks it `fp8`.

    They stay in their own type, as `oar.dequantize` of codes with a scale for each row. Grouped
    heads are rounded before they are repeated, and a cache's rows once, as they are appended.
    """

    name = "quantize-attention"
    rounds = True

    def run(self, program: Program) -> None:
        found = [
            op
            for function in program.entry_points()
            for op in operations.ops_in(operations.body(function))
            if op.name == "oar.attention"
        ]
        if not found:
            raise CompileError(
                "attention cannot be in fp8, since the model has no fused attention; "
                "without that option, inspect says why any was left unfused"
            )
        rounded_caches: set[ir.Value] = set()
        for op in found:
            if dtype(op.operands[0]) == F64:
                remark(program, self.name, op, "attention is not in FP8, since it computes in f64")
                continue
            for position in range(3):
                _round_factor(op, position, rounded_caches)
            op.attributes["fp8"] = ir.UnitAttr.get()
        rewrite(program, *SIMPLIFICATIONS)


def _round_factor(op: ir.Operation, position: int, rounded_caches: set[ir.Value]) -> None:
    factor = op.operands[position]
    append = _cache_behind(factor)
    if append is None:
        views = BatchViews.of(factor)
        with ir.InsertionPoint(op), op.location:
            op.operands[position] = views.over(_rounded(views.source))
    elif append.result not in rounded_caches:
        rounded_caches.add(append.result)
        rows, head = append.operands[1], shape(factor)[-1]
        *outer, width = shape(rows)
        with ir.InsertionPoint(append), op.location:
            heads = _rounded(ops.reshape(rows, [*outer, width // head, head]))
            append.operands[1] = ops.reshape(heads, shape(rows))


def _rounded(value: ir.Value) -> ir.Value:
    return ops.cast(ops.quantize_as(value, ROWS, least_amax=_LEAST_AMAX).wide(), dtype(value))


def _cache_behind(factor: ir.Value) -> ir.Operation | None:
    """The `oar.append` whose heads are the factor's rows, if only attention reads them."""
    source, head = factor, shape(factor)[-1]
    while (op := producer(source)) and _keeps_rows(op):
        source = op.operands[0]
    if split := producer(source, "oar.reshape"):
        source = split.operands[0]
    append = producer(source, "oar.append")
    if append is None or head == 0 or shape(source)[-1] % head != 0:
        return None
    return append if _is_only_attended_to(source) else None


def _keeps_rows(op: ir.Operation) -> bool:
    """Whether each row of its result has the values of a row of its operand."""
    if not op.operands or shape(op.operands[0])[-1:] != shape(op.result)[-1:]:
        return False
    if op.name == "oar.cast":
        return dtypes.is_narrow_float(dtype(op.operands[0])) and dtype(op.result) == F32
    if op.name in ("oar.transpose", "oar.broadcast"):
        return rank(op.result) - 1 in attribute(op, "permutation", attribute(op, "axes"))[-1:]
    return op.name in ("oar.reshape", "oar.slice")


def _is_only_attended_to(value: ir.Value) -> bool:
    def is_harmless(user: ir.Operation, position: int) -> bool:
        if user.name == "oar.attention":
            return position < 3
        is_view = user.name == "oar.reshape" or (len(user.results) == 1 and _keeps_rows(user))
        return is_view and _is_only_attended_to(user.result)

    return all(is_harmless(use.owner.operation, use.operand_number) for use in value.uses)
