"""Reads the compiled `@bind` into the section by which a runtime binds a checkpoint."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from mlir import ir

from oarlock_compiler.artifact import plan
from oarlock_compiler.artifact.binding import Binding, FixedLaunch
from oarlock_compiler.backend.code import launches_of
from oarlock_compiler.features.parameters import BIND, find_parameters
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program, output_names, returned
from oarlock_dialects.sizes import Size


def build_binding(
    program: Program, base: plan.Plan, weights: Sequence[str]
) -> tuple[plan.Plan, Binding]:
    """The plan gains the checks of `@bind`. `weights` is in the artifact's order."""
    builder = _Builder(program, base, weights)
    if bind := program.functions().get(BIND):
        builder.add_function(bind)
    parameters, surplus = find_parameters(program)
    if unbound := [p.name for p in parameters if p.name not in builder.named_slots]:
        raise CompileError(f"the weight {unbound[0]!r} is prepared, but @{BIND} does not read it")
    slots = [builder.named_slots[parameter.name] for parameter in parameters]
    binding = Binding(parameters, surplus, builder.temporary_bytes, slots, builder.launches)
    return dataclasses.replace(base, checks=tuple(builder.checks)), binding


class _Builder:
    def __init__(self, program: Program, base: plan.Plan, weights: Sequence[str]) -> None:
        self.named_slots = {name: slot for slot, name in enumerate(weights)}
        self.temporary_bytes: list[int] = []
        self.launches: list[FixedLaunch] = []
        self.checks = list(base.checks)
        self._weight_count = len(weights)
        self._kernels = {symbol: number for number, symbol in enumerate(base.kernels)}
        self._functions = program.functions()
        # Nothing in `@bind` depends on a dimension, so any value of one will do.
        self._evaluate = program.ranges().example
        self._coordinates: dict[Size, plan.Coordinate] = {
            sizes.dimension(axis.coordinate): plan.Coordinate(number)
            for number, axis in enumerate(program.mesh())
        }

    def add_function(self, bind: ir.Operation) -> None:
        destinations: dict[ir.Value, list[int]] = {}
        for name, value in zip(output_names(bind), returned(bind), strict=True):
            destinations.setdefault(value, []).append(self.named_slots[name])
        slots: dict[ir.Value, int] = {}
        for op in operations.ops_in(operations.body(bind))[:-1]:
            if op.name == "oar.weight":
                name = attribute(op, "name")
                if name not in self.named_slots:
                    self.named_slots[name] = self._temporary(op.result)
                slots[op.result] = self.named_slots[name]
            elif op.name == "oar.launch":
                choices = (destinations.get(r) or [self._temporary(r)] for r in op.results)
                for written in itertools.product(*choices):
                    slots.update(zip(op.results, written, strict=True))
                    self._add_launch(op, [*(slots[value] for value in op.operands), *written])
            else:
                raise CompileError(f"{operations.where(op)} in @{BIND} is not a launch")

    def _temporary(self, value: ir.Value) -> int:
        self.temporary_bytes.append(self._evaluate(tensors.byte_count(value)))
        return self._weight_count + len(self.temporary_bytes) - 1

    def _add_launch(self, op: ir.Operation, slots: Sequence[int]) -> None:
        first_code = 1 + len(self.checks)
        self.checks += [plan.Check(c["kind"], c["where"]) for c in attribute(op, "checks", ())]
        self.launches += [
            FixedLaunch(
                self._kernels[shape.symbol],
                slots,
                [
                    first_code,
                    *(self._coordinates.get(s) or self._evaluate(s) for s in shape.scalars),
                ],
                self._evaluate(shape.work),
                self._evaluate(shape.grain),
                self._evaluate(shape.scratch_bytes),
                result_count=len(op.results),
            )
            for shape in launches_of(self._functions[attribute(op, "kernel")])
        ]
