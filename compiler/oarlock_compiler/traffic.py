"""Describes the collectives of a partitioned function, for the summary and for the plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from mlir import ir

from oarlock_compiler.artifact import plan
from oarlock_dialects import operations, tensors
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.collectives import COLLECTIVES, pairs_of
from oarlock_dialects.program import Program
from oarlock_dialects.ranks import axes_named


def list_collectives(program: Program, delivery: bool) -> list[dict[str, Any]]:
    """The plain call's deliveries, or its other collectives. Bytes are of the larger side."""
    example, body = program.ranges().example, operations.ops_in(operations.body(program.main()))
    return [
        {
            "kind": op.name.removeprefix("oar."),
            "axes": list(attribute(op, "axes")),
            "bytes": max(example(tensors.byte_count(v)) for v in (op.operands[0], op.results[0])),
            "where": operations.where(op),
        }
        for op in body
        if op.name in COLLECTIVES and attribute(op, "delivery", False) == delivery
    ]


def collective_step(
    op: ir.Operation, mesh: Axes, buffers: Sequence[plan.Buffer]
) -> plan.Collective:
    """`buffers` are those of its operands, and then of its results."""
    axes = axes_named(op, mesh)
    return plan.Collective(
        cast(Any, op.name.removeprefix("oar.")),
        tuple(map(mesh.index, axes)),
        tensors.dtype(op.operands[0]).name,
        buffers[0],
        buffers[len(op.operands)],
        operations.where(op),
        attribute(op, "kind", "sum"),
        tuple(pairs_of(op, device_count(axes))) if op.name == "oar.permute" else (),
        overlapped=attribute(op, "overlapped", False),
    )
