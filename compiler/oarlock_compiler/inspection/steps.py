"""Describes the steps of the entry points: whose they are, their work and their memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from mlir import ir

from oarlock_compiler.backend.code import is_declared, launches_of
from oarlock_compiler.contents.traffic import kind_of_collective, sent_size
from oarlock_compiler.inspection.work import Work
from oarlock_compiler.passes.kernels.form_kernels import all_kernels
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.plan.storage import Storage, writes_results
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.locations import Source
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.program import Program, input_attributes
from oarlock_dialects.sizes import Size

Entry = dict[str, Any]


def describe_steps(program: Program, work: Mapping[str, Work | None]) -> Entry:
    """The keys of the index that a planned program gives. `work` is by the kernels' names."""
    describer = _Describer(work)
    functions = {attribute(f, "sym_name"): describer.steps(f) for f in program.entry_points()}
    return {
        "dimensions": _dimensions(program),
        "kernels": {
            name: [shape.symbol for shape in launches_of(op)] if is_declared(op) else []
            for name, op in all_kernels(program).items()
        },
        "steps": functions,
        "arena": describer.arena(program.main()),
        "places": [[s.layer, s.operation, s.file, s.line] for s in describer.places],
        "sizes": [_spelled(size) for size in describer.sizes],
    }


def _dimensions(program: Program) -> dict[str, Entry]:
    found = {name: {"example": dim.example} for name, dim in program.ranges().dimensions.items()}
    main = program.main()
    for value, entry in zip(operations.body(main).arguments, input_attributes(main), strict=True):
        for axis, size in enumerate(tensors.shape(value)):
            if (linear := sizes.as_linear(size)) and "oar.default" not in entry:
                name, scale, offset = linear
                given = {"input": entry["oar.name"], "axis": axis, "scale": scale, "offset": offset}
                found[name] = given | found[name]
    return found


def _spelled(size: Size) -> object:
    def leaf(item: int | str) -> object:
        return item

    return sizes.fold(size, leaf, lambda operator, left, right: [operator, left, right])


class _Describer:
    def __init__(self, work: Mapping[str, Work | None]) -> None:
        self._work = work
        # Each with its number.
        self.places: dict[Source, int] = {}
        self.sizes: dict[Size, int] = {}
        self._numbers: dict[ir.Attribute, int] = {}

    def steps(self, function: ir.Operation) -> list[Entry]:
        return [self._step(op) for op in _steps_of(function)]

    def _step(self, op: ir.Operation) -> Entry:
        locations = op.location.locations if op.location.is_a_fused() else [op.location]
        entry = {
            "where": operations.where(op),
            "places": list(dict.fromkeys(map(self._place, locations))),
            "on_cpu": is_fallback(op),
        }
        if op.name in COLLECTIVES:
            sent = self._size(sent_size(op))
            return entry | {"kind": "collective", "name": kind_of_collective(op), "bytes": sent}
        written = sizes.total(map(tensors.byte_count, op.results))
        if op.name != "oar.launch":
            name = op.name.removeprefix("oar.")
            return entry | {"kind": "transfer", "name": name, "bytes": self._size(written)}
        work = self._work.get(attribute(op, "kernel"))
        reads = work.reads if work else tuple(map(tensors.byte_count, op.operands))
        stored = (
            count
            for count, value in zip(reads, op.operands, strict=True)
            if operations.producer(value, "oar.weight")
        )
        return entry | {
            "kind": "launch",
            "name": attribute(op, "kernel"),
            "flops": work and self._size(work.flops),
            "factors": work and work.factors,
            "bytes": self._size(sizes.total(reads) + written),
            "weight_bytes": self._size(sizes.total(stored)),
        }

    def arena(self, function: ir.Operation) -> list[Entry]:
        storage = Storage(function)
        # For each op, the number of the last step that is not after it.
        steps = [count - 1 for count in itertools.accumulate(map(writes_results, storage.ops))]
        blocks = []
        for group, (first, last) in storage.arena_lives().items():
            value, op = min(group.values, key=storage.birth), storage.ops[first]
            if not is_fallback(op) and "offsets" in op.attributes:
                offset = attribute(op, "offsets")[ir.OpResult(value).result_number]
                blocks.append(
                    {
                        "first": steps[first],
                        "last": steps[min(last, len(steps) - 1)],
                        "offset": self._size(offset),
                        "bytes": self._size(tensors.byte_count(value)),
                        "dtype": tensors.dtype(value).name,
                        "shape": [self._size(size) for size in tensors.shape(value)],
                    }
                )
        return blocks

    def _place(self, location: ir.Location) -> int:
        if (key := location.attr) not in self._numbers:
            self._numbers[key] = self.places.setdefault(Source.of(location), len(self.places))
        return self._numbers[key]

    def _size(self, size: Size) -> int:
        return self.sizes.setdefault(size, len(self.sizes))


def _steps_of(function: ir.Operation) -> list[ir.Operation]:
    return list(filter(writes_results, operations.ops_in(operations.body(function))))
