"""Builds kernels out of another kernel's ops, and launches them in its place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_dialects import operations, tensors
from oarlock_dialects.program import finish_function, new_function
from oarlock_dialects.rules import RULES

# Gives, inside a new kernel, a value of the old one or a result of an earlier part.
Read = Callable[[ir.Value], ir.Value]


@dataclass(frozen=True)
class Part:
    """A kernel. Values of the old kernel, or of other parts, name its operands and results."""

    name: str
    operands: Sequence[ir.Value]
    results: Sequence[ir.Value]
    check_count: int

    def launch(self, known: dict[ir.Value, ir.Value], attributes: Mapping[str, object]) -> None:
        """`known` has what each name stands for in the caller, and gains the results."""
        launch = operations.create(
            "oar.launch",
            [known[value] for value in self.operands],
            [value.type for value in self.results],
            **{**attributes, "kernel": ir.FlatSymbolRefAttr.get(self.name)},
        )
        known.update(zip(self.results, launch.results, strict=True))


def build_part(
    name: str,
    old: ir.Operation,
    body: Callable[[Read], Sequence[ir.Value]],
    stored: Sequence[ir.Value] = (),
    stands_for: Sequence[ir.Value] = (),
) -> Part:
    """Values of `old` are computed again from its operands, unless they are `stored`."""
    with ir.InsertionPoint(old), old.location:
        function = new_function(name, private=True)
    block, operands = operations.body(function), []
    copies: dict[ir.Value, ir.Value] = {}

    def read(value: ir.Value) -> ir.Value:
        if value not in copies:
            op = operations.producer(value)
            if op is None or op.parent != old or value in stored:
                operands.append(value)
                copies[value] = block.add_argument(value.type, old.location)
            else:
                sources = list(map(read, op.operands))
                with op.location:
                    copies[value] = operations.rebuild(op, sources, tensors.shape(value))
        return copies[value]

    with ir.InsertionPoint(block), old.location:
        results = body(read)
        checks = sum(bool(RULES[op.name].check(op)) for op in operations.ops_in(block))
        finish_function(function, results)
    return Part(name, operands, stands_for or results, checks)
