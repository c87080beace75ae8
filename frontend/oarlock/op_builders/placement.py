"""Constraints on where a tensor is held."""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.passes.sharding.annotating import check_rank, check_spec
from oarlock_dialects import ops, shardings


def constrain(value: ir.Value, sharding: object) -> ir.Value:
    spec = check_spec("a constraint", sharding, None)
    check_rank("a constraint", spec, value)
    return ops.shard(value, shardings.spell(spec))
