"""Reads the planned entry points into the plan that the runtime executes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, cast

from mlir import ir

from oarlock_compiler.artifact import plan
from oarlock_compiler.backend.code import Binary, launches_of
from oarlock_compiler.generation import Generation
from oarlock_compiler.passes.kernels.form_kernels import all_kernels
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.plan.insert_transfers import is_on_host
from oarlock_compiler.passes.plan.plan_memory import appends_in_place, writes_results
from oarlock_compiler.traffic import collective_step
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.ops.sources import is_zeroed
from oarlock_dialects.program import Program, input_attributes, output_names, returned
from oarlock_dialects.ranges import Dimension
from oarlock_dialects.sizes import Size

_Space = Literal["input", "output", "weight", "state", "arena"]


def build_plan(program: Program, target: str, binary: Binary, weights: Sequence[str]) -> plan.Plan:
    """`weights` names the stored tensors, in the artifact's order."""
    tables = _Tables(program, weights)
    entries = [_EntryBuilder(program, entry, tables).build() for entry in program.entry_points()]
    return plan.Plan(
        target,
        binary.device,
        binary.architecture,
        binary.features,
        tuple(tables.kernels),
        tuple(tables.checks),
        tuple(tables.states),
        tuple(entries),
        tuple((axis.name, axis.size) for axis in program.mesh()),
    )


def kernel_symbols(program: Program, on_host: bool) -> list[str]:
    kernels = (op for op in all_kernels(program).values() if is_fallback(op) == on_host)
    return list(dict.fromkeys(shape.symbol for op in kernels for shape in launches_of(op)))


class _Tables:
    """What the entry points share."""

    def __init__(self, program: Program, weights: Sequence[str]) -> None:
        self.checks: list[plan.Check] = []
        self.states: list[plan.State] = []
        self._state_numbers: dict[str, int] = {}
        self.shapes = {name: launches_of(op) for name, op in all_kernels(program).items()}
        symbols = kernel_symbols(program, on_host=False) + kernel_symbols(program, on_host=True)
        self.kernels = {symbol: number for number, symbol in enumerate(symbols)}
        self.weights = {name: number for number, name in enumerate(weights)}

    def state_number(self, op: ir.Operation) -> int:
        name, dtype = attribute(op, "name"), tensors.dtype(op.result).name
        weight = None if is_zeroed(op) else self.weights[name]
        state = plan.State(name, dtype, tuple(op.result.type.shape), weight)
        number = self._state_numbers.setdefault(name, len(self.states))
        if number == len(self.states):
            self.states.append(state)
        elif self.states[number] != state:
            raise CompileError(f"the state {name!r} is declared in two different ways")
        return number


class _EntryBuilder:
    def __init__(self, program: Program, function: ir.Operation, tables: _Tables) -> None:
        self._function, self._tables = function, tables
        self._generation, self._mesh = Generation.of(program), program.mesh()
        self._appended = appends_in_place(function)
        self._inputs = list(operations.body(self._function).arguments)
        self._input_attributes = input_attributes(self._function)
        bound = (self._bind(dimension) for dimension in program.ranges().dimensions.values())
        self._dimensions = [dimension for dimension in bound if dimension is not None]
        self._expressions: dict[Size, plan.Expression] = {}
        self._buffers: dict[ir.Value, plan.Buffer] = {}

    def build(self) -> plan.EntryPoint:
        outputs = returned(self._function)
        for number, value in enumerate(self._inputs):
            self._buffers[value] = self._buffer("input", number, value)
        steps: list[plan.Step] = []
        updates, caches = [], []
        # The step that each result on its way comes from.
        travelling: dict[ir.Value, int] = {}
        for op in operations.ops_in(operations.body(self._function)):
            for started in sorted({travelling[v] for v in op.operands if v in travelling}):
                steps.append(plan.Wait(started))
                travelling = {v: step for v, step in travelling.items() if step != started}
            if op.name == "oar.update":
                updates.append(tuple(op.operands))
            elif op.name == "oar.append":
                cache, rows = op.operands
                if self._buffers[rows] != self._last_rows(op):
                    steps.append(plan.Copy(self._buffers[rows], self._last_rows(op)))
                self._buffers[op.result] = self._buffers[cache]
                caches.append(cache)
            elif op.name != "func.return":
                for number, result in enumerate(op.results):
                    self._buffers[result] = self._place(op, number, outputs)
                if op.name == "oar.launch":
                    steps += self._launches(op)
                elif op.name == "oar.transfer":
                    steps.append(plan.Copy(self._buffers[op.operands[0]], self._buffers[op.result]))
                elif op.name in COLLECTIVES:
                    if "overlapped" in op.attributes:
                        travelling |= dict.fromkeys(op.results, len(steps))
                    buffers = [self._buffers[value] for value in (*op.operands, *op.results)]
                    steps.append(collective_step(op, self._mesh, buffers, self._expression))

        # An output that is an input, a weight or another output is copied, before any is updated.
        for number, value in enumerate(outputs):
            if (destination := self._buffer("output", number, value)) != self._buffers[value]:
                steps.append(plan.Copy(self._buffers[value], destination))
        steps += [plan.Copy(self._buffers[new], self._buffers[target]) for target, new in updates]

        if caches and self._generation:
            # The kernels may rely on this bound, which those of `past` and `sequence` do not give.
            longest, first = self._generation.max_length, self._inputs.index(caches[0])
            self._dimensions.append(plan.Dimension("length", 1, longest, 1, first, axis=0))
        written = {*caches, *(target for target, _ in updates)}
        inputs = (
            self._spec(entry["oar.name"], value, entry.get("oar.default"), value in written)
            for entry, value in zip(self._input_attributes, self._inputs, strict=True)
        )
        return plan.EntryPoint(
            attribute(self._function, "sym_name"),
            tuple(self._dimensions),
            tuple(inputs),
            tuple(map(self._spec, output_names(self._function), outputs)),
            self._expression(attribute(self._function, "oar.arena")[0]),
            tuple(steps),
        )

    def _bind(self, dim: Dimension) -> plan.Dimension | None:
        for number, (value, entry) in enumerate(
            zip(self._inputs, self._input_attributes, strict=True)
        ):
            for axis, size in enumerate(tensors.shape(value)):
                linear = sizes.as_linear(size)
                if linear and linear[0] == dim.name and "oar.default" not in entry:
                    bounds = (dim.minimum, dim.maximum, dim.example)
                    return plan.Dimension(dim.name, *bounds, number, axis, *linear[1:])
        return None

    def _expression(self, size: Size) -> plan.Expression:
        def leaf(item: int | str) -> plan.Expression:
            if isinstance(item, int):
                return item
            for number, dimension in enumerate(self._dimensions):
                if dimension.name == item:
                    return plan.DimValue(number)
            for number, axis in enumerate(self._mesh):
                if axis.coordinate == item:
                    return plan.Coordinate(number)
            raise CompileError(
                f"no required input gives the dimension {item}: one needs a size such as "
                f"{item} or 2*{item} + 1"
            )

        if size not in self._expressions:
            self._expressions[size] = sizes.fold(
                size, leaf, lambda name, a, b: plan.Arithmetic(cast(Any, name), a, b)
            )
        return self._expressions[size]

    def _spec(
        self, name: str, value: ir.Value, default: int | None = None, written: bool = False
    ) -> plan.TensorSpec:
        shape = tuple(map(self._expression, tensors.shape(value)))
        return plan.TensorSpec(name, tensors.dtype(value).name, shape, default, written)

    def _buffer(self, space: _Space, index: int, value: ir.Value, offset: Size = 0) -> plan.Buffer:
        size = self._expression(tensors.byte_count(value))
        return plan.Buffer(space, index, self._expression(offset), size, bool(is_on_host(value)))

    def _seen_by(self, launch: ir.Operation) -> tuple[plan.Buffer, ...]:
        """Weights and inputs are read on the launch's own side."""
        buffers = [self._buffers[value] for value in (*launch.operands, *launch.results)]
        if is_fallback(launch):
            buffers = [dataclasses.replace(buffer, on_host=True) for buffer in buffers]
        return tuple(buffers)

    def _last_rows(self, append: ir.Operation) -> plan.Buffer:
        cache, rows = append.operands
        offset = tensors.byte_count(cache) - tensors.byte_count(rows)
        buffer = self._buffer("input", ir.BlockArgument(cache).arg_number, rows, offset)
        return dataclasses.replace(buffer, on_host=is_fallback(append))

    def _place(self, op: ir.Operation, number: int, outputs: list[ir.Value]) -> plan.Buffer:
        value = op.results[number]
        if op.name == "oar.weight":
            return self._buffer("weight", self._tables.weights[attribute(op, "name")], value)
        if op.name == "oar.state":
            return self._buffer("state", self._tables.state_number(op), value)
        if value in self._appended:
            return self._last_rows(self._appended[value])
        is_computed = writes_results(op)
        if is_computed and value in outputs:
            return self._buffer("output", outputs.index(value), value)
        if not is_computed or "offsets" not in op.attributes:
            raise CompileError(f"{operations.where(op)} is not a launch with a place in the arena")
        return self._buffer("arena", 0, value, attribute(op, "offsets")[number])

    def _launches(self, op: ir.Operation) -> list[plan.Launch]:
        first_code = 1 + len(self._tables.checks)
        self._tables.checks += [
            plan.Check(c["kind"], c["where"]) for c in attribute(op, "checks", ())
        ]
        return [
            plan.Launch(
                self._tables.kernels[shape.symbol],
                self._seen_by(op),
                (first_code, *map(self._expression, shape.scalars)),
                self._expression(shape.work),
                self._expression(shape.grain),
                self._expression(shape.scratch_bytes),
                operations.where(op),
                is_fallback(op),
            )
            for shape in self._tables.shapes[attribute(op, "kernel")]
        ]
