"""Describes the collectives of a partitioned function, for the summary and for the plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from mlir import ir

from oarlock_compiler.artifact import plan
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.collectives import COLLECTIVES, RAGGED, RECV, SEND, pairs_of
from oarlock_dialects.program import POSITION, Program
from oarlock_dialects.ranks import axes_named
from oarlock_dialects.sizes import Size

_Express = Callable[[Size], plan.Expression]


def list_collectives(program: Program, delivery: bool) -> list[dict[str, Any]]:
    """The plain call's deliveries, or its other collectives. Bytes are of the larger side.

    A pipeline has those of each position in turn.
    """
    example = program.ranges().example
    return [
        {
            "kind": kind_of_collective(op),
            "axes": list(attribute(op, "axes")),
            "bytes": sent_bytes(op, example),
            "where": operations.where(op),
        }
        | ({"position": attribute(function, POSITION)} if POSITION in function.attributes else {})
        for function in program.plain_calls()
        for op in operations.ops_in(operations.body(function))
        if op.name in COLLECTIVES and attribute(op, "delivery", False) == delivery
    ]


def kind_of_collective(op: ir.Operation) -> str:
    return str(op.name).removeprefix("oar.").removeprefix("ragged_")


def sent_bytes(op: ir.Operation, example: Callable[[Size], int]) -> int:
    return example(sent_size(op))


def sent_size(op: ir.Operation) -> Size:
    """The blocks of a ragged all-to-all hold, on average over the devices, one block's rows."""
    if op.name == RECV:
        return tensors.byte_count(op.result)
    most = sizes.maximum(*(tensors.byte_count(v) for v in (op.operands[0], op.results[0])))
    return most // tensors.shape(op.operands[0])[0] if op.name == RAGGED else most


def _row_counts(
    op: ir.Operation, buffers: Sequence[plan.Buffer], express: _Express
) -> plan.RowCounts | None:
    if op.name != RAGGED:
        return None
    shape, dtype = tensors.describe_type(op.operands[0].type)
    return plan.RowCounts(
        buffers[1], buffers[3], express(sizes.product(shape[2:]) * dtype.itemsize)
    )


def collective_step(
    op: ir.Operation, mesh: Axes, buffers: Sequence[plan.Buffer], express: _Express
) -> plan.Collective:
    """`buffers` are those of its operands, and then of its results."""
    axes, is_message = axes_named(op, mesh), op.name in (SEND, RECV)
    return plan.Collective(
        cast(Any, kind_of_collective(op)),
        tuple(map(mesh.index, axes)),
        tensors.dtype(op.results[0]).name,
        buffers[0],
        buffers[0 if is_message else len(op.operands)],
        operations.where(op),
        attribute(op, "kind", "sum"),
        tuple(pairs_of(op, device_count(axes))) if is_message or op.name == "oar.permute" else (),
        _row_counts(op, buffers, express),
        overlapped=attribute(op, "overlapped", False),
    )
