"""Traces each collective back to the annotations that led to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from mlir import ir

from oarlock_compiler.contents.traffic import kind_of_collective
from oarlock_compiler.passes.sharding import annotating
from oarlock_dialects import operations, shardings
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.collectives import COLLECTIVES

_PURPOSES = {
    "all_reduce": "combines the devices' partial results",
    "reduce_scatter": "combines the devices' partial results, and splits them",
    "all_gather": "joins the shares of a tensor that is needed whole",
    "all_to_all": "deals a tensor out among the devices in another way",
    "permute": "passes a share on to a neighbour",
}


class Causes:
    """Made before partitioning, while the values still say where their shardings came from."""

    def __init__(self, function: ir.Operation) -> None:
        self._function = function
        # For the ops at a location and a mesh axis, the annotations behind their tensors. Equal
        # locations hash alike only as attributes.
        self._origins: dict[tuple[ir.Attribute, str], dict[str, None]] = defaultdict(dict)
        known: dict[ir.Value, list[tuple[str, str]]] = {}
        for op in operations.ops_in(operations.body(function)):
            for value in (*op.operands, *op.results):
                if value not in known:
                    known[value] = _origins_of(value)
                for axis, name in known[value]:
                    self._origins[op.location.attr, axis][name] = None

    def of_collectives(self) -> Iterator[tuple[str, str]]:
        """The place of each collective that the function has by now, and why it is there."""
        for op in operations.ops_in(operations.body(self._function)):
            if op.name not in COLLECTIVES:
                continue
            kind, axes = kind_of_collective(op), attribute(op, "axes")
            is_delivery = attribute(op, "delivery", False)
            purpose = "makes an output whole" if is_delivery else _PURPOSES[kind]
            names = dict.fromkeys(name for axis in axes for name in self._nearest(op, axis))
            cause = f"; it follows from the sharding of {' and '.join(names)}" if names else ""
            yield operations.where(op), f"{kind} over {','.join(axes)} {purpose}{cause}"

    def _nearest(self, op: ir.Operation | None, axis: str) -> dict[str, None]:
        while op is not None and (op.location.attr, axis) not in self._origins:
            op = producer(op.operands[0]) if len(op.operands) else None
        return {} if op is None else self._origins[op.location.attr, axis]


def _origins_of(value: ir.Value) -> list[tuple[str, str]]:
    """Each mesh axis of its sharding, with the name of the tensor whose annotation gave it."""
    if origin := annotating.origin_of(value):
        pairs = (part.partition(" from ") for part in origin.split("; "))
        return [(axis, name) for axis, _, name in pairs]
    if (given := annotating.spelled_annotation(value)) is None:
        return []
    return [(axis, annotating.name_of(value)) for axis in shardings.axis_names(given)]
