"""States of which each device holds a share, and the record by which a checkpoint joins them."""

from __future__ import annotations

import json
from typing import Any

from mlir import ir

from oarlock_compiler.passes.sharding import resharding
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.sources import is_zeroed
from oarlock_dialects.program import Program
from oarlock_dialects.shardings import SHARE, TRAINED, Sharding

_RECORD = "oar.split_state"


def share_of_state(op: ir.Operation, sharding: Sharding) -> ir.Value:
    """It starts as its part of the whole weight, which is cut out ahead of time."""
    name, (shape, dtype) = attribute(op, "name"), tensors.describe_type(op.result.type)
    initial = []
    if not is_zeroed(op):
        share = ops.weight(name, shape, dtype)
        for step in resharding.plan(Sharding.replicated(len(shape)), sharding):
            share = resharding.take_step(step, share)
        initial.append(ops.materialize(share))
    return operations.rebuild(
        op, initial, sharding.local_shape(shape), **{TRAINED: True, SHARE: True}
    )


def describe(op: ir.Operation, sharding: Sharding) -> dict[str, Any]:
    runs = [
        [{"size": r.size, "chunk": r.chunk, "axes": [a.name for a in r.axes]} for r in layout]
        for layout in sharding.dimensions
    ]
    return {"shape": list(op.result.type.shape), "runs": runs}


def record(program: Program, entries: dict[str, dict[str, Any]]) -> None:
    if entries:
        program.set(_RECORD, json.dumps(entries, separators=(",", ":")))


def split_states(program: Program) -> dict[str, dict[str, Any]]:
    """By name, as the section `training` has them: docs/artifact-format.md."""
    entries: dict[str, dict[str, Any]] = json.loads(program.get(_RECORD, "{}"))
    return entries
