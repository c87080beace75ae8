"""Reads the planned entry points into the plan that the runtime executes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

from mlir import ir

from oarlock_compiler.artifact import plan
from oarlock_compiler.backend.code import Binary, launches_of
from oarlock_compiler.contents.step_list import StepList
from oarlock_compiler.contents.traffic import collective_step
from oarlock_compiler.features.corruption import turn_of
from oarlock_compiler.features.generation import Generation
from oarlock_compiler.features.pipelining import in_micro_batch
from oarlock_compiler.passes.budget.holdings import planned_functions
from oarlock_compiler.passes.kernels.form_kernels import all_kernels
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.plan.insert_transfers import is_on_host
from oarlock_compiler.passes.plan.storage import Group, Storage, is_given
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import control
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.ops.sources import is_zeroed
from oarlock_dialects.program import Program, Role, input_attributes, output_names, returned
from oarlock_dialects.ranges import Dimension
from oarlock_dialects.scopes import OUTERMOST, Loop, Scope
from oarlock_dialects.sizes import Size

_Space = Literal["input", "output", "weight", "state", "arena"]


def build_plan(program: Program, target: str, binary: Binary, weights: Sequence[str]) -> plan.Plan:
    """`weights` names the stored tensors, in the artifact's order."""
    tables = _Tables(program, weights)
    entries = [
        _EntryBuilder(program, entry, tables).build() for entry in planned_functions(program)
    ]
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
        initial = operations.producer(op.operands[0], "oar.weight") if op.operands else op
        if initial is None or initial.result.type != op.result.type:
            raise CompileError(f"the state {name!r} must start as a weight of its own type")
        weight = None if is_zeroed(op) else self.weights[attribute(initial, "name")]
        state = plan.State(name, dtype, tuple(op.result.type.shape), weight)
        number = self._state_numbers.setdefault(name, len(self.states))
        if number == len(self.states):
            self.states.append(state)
        elif self.states[number] != state:
            raise CompileError(f"the state {name!r} is declared in two different ways")
        return number


class _EntryBuilder:
    def __init__(self, program: Program, function: ir.Operation, tables: _Tables) -> None:
        self._program, self._function, self._tables = program, function, tables
        self._generation, self._mesh = Generation.of(program), program.mesh()
        self._storage = Storage(function)
        self._inputs = list(operations.body(self._function).arguments)
        self._input_attributes = input_attributes(self._function)
        bound = (self._bind(dimension) for dimension in program.ranges().dimensions.values())
        self._dimensions = [dimension for dimension in bound if dimension is not None]
        self._expressions: dict[Size, plan.Expression] = {}
        self._buffers: dict[Group, plan.Buffer] = {}
        self._steps = StepList()
        # The step that each result on its way comes from.
        self._travelling: dict[ir.Value, int] = {}
        entrances = (op for op in self._storage.ops if op.name in (control.ENTER, control.MERGE))
        self._predicates = {op.operands[len(op.operands) - 1] for op in entrances}

    def build(self) -> plan.EntryPoint:
        outputs, body = returned(self._function), self._storage.ops
        for op in body:
            if op.name == "oar.state":
                self._tables.state_number(op)
        self._test(self._inputs, OUTERMOST)
        self._add(self._storage.scopes.items()[:-1])

        # An output that is an input, a weight or another output is copied, before any is updated.
        for number, value in enumerate(outputs):
            self._copy(self._place(value), self._buffer("output", number, value))
        updates = [tuple(op.operands) for op in body if op.name == "oar.update"]
        for target, new in updates:
            self._copy(self._place(new), self._place(target))

        caches = [op.operands[0] for op in body if op.name == "oar.append"]
        if caches and self._generation:
            # The kernels may rely on this bound, which those of `past` and `sequence` do not give.
            longest, first = self._generation.max_length, self._inputs.index(caches[0])
            self._dimensions.append(plan.Dimension("length", 1, longest, 1, first, axis=0))
        written = {*caches, *(target for target, _ in updates)}
        inputs = (
            self._spec(
                "inputs", entry["oar.name"], value, entry.get("oar.default"), value in written
            )
            for entry, value in zip(self._input_attributes, self._inputs, strict=True)
        )
        return plan.EntryPoint(
            attribute(self._function, "sym_name").partition(".variant")[0],
            tuple(self._dimensions),
            tuple(inputs),
            tuple(
                map(functools.partial(self._spec, "outputs"), output_names(self._function), outputs)
            ),
            self._expression(attribute(self._function, "oar.arena")[0]),
            self._steps.finish(),
        )

    def _add(self, items: Sequence[ir.Operation | Loop]) -> None:
        scopes = self._storage.scopes
        for item in items:
            if isinstance(item, Loop):
                predicate = self._place(control.parts_of(item.repeat)[2])
                with self._steps.loop(scopes.of(item.repeat), predicate):
                    self._add([*item.carries, *item.body])
            else:
                self._add_op(item, scopes.of(item))
                self._test(item.results, scopes.of(item))

    def _add_op(self, op: ir.Operation, scope: Scope) -> None:
        travelling = self._travelling
        for started in sorted({travelling[v] for v in op.operands if v in travelling}):
            self._steps.add(plan.Wait(started))
            self._travelling = {v: step for v, step in self._travelling.items() if step != started}
        if op.name == "oar.launch":
            for launch in self._launches(op):
                if turn := turn_of(op):
                    self._steps.add(plan.Turn(*turn), scope)
                self._steps.add(launch, scope)
        elif op.name == "oar.transfer" and "overlapped" in op.attributes:
            copy = plan.Copy(self._place(op.operands[0]), self._place(op.result), overlapped=True)
            self._travelling[op.result] = self._steps.add(copy)
        elif op.name in ("oar.transfer", control.COPY):
            self._copy(self._place(op.operands[0]), self._place(op.result), scope)
        elif op.name == "oar.append":
            self._copy(self._place(op.operands[1]), self._last_rows(op))
        elif op.name == "oar.commit":
            self._steps.add(plan.Commit())
        elif op.name in COLLECTIVES:
            buffers = [self._place(value) for value in (*op.operands, *op.results)]
            index = self._steps.add(collective_step(op, self._mesh, buffers, self._expression))
            if "overlapped" in op.attributes:
                self._travelling |= dict.fromkeys(op.results, index)
        elif op.name not in (
            "oar.weight",
            "oar.state",
            "oar.update",
            "oar.await",
            *control.CONTROL,
        ):
            raise CompileError(f"{operations.where(op)} is not a launch with a place in the arena")

    def _copy(
        self, source: plan.Buffer, destination: plan.Buffer, scope: Scope = OUTERMOST
    ) -> None:
        if source != destination:
            self._steps.add(plan.Copy(source, destination), scope)

    def _test(self, values: Iterable[ir.Value], scope: Scope) -> None:
        for value in filter(self._predicates.__contains__, values):
            self._steps.test(value, self._place(value), scope)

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
        self,
        role: Role,
        name: str,
        value: ir.Value,
        default: int | None = None,
        written: bool = False,
    ) -> plan.TensorSpec:
        shape, dtype = self._program.outer_type(role, name, value)
        return plan.TensorSpec(
            name, dtype.name, tuple(map(self._expression, shape)), default, written
        )

    def _buffer(self, space: _Space, index: int, value: ir.Value, offset: Size = 0) -> plan.Buffer:
        size = self._expression(tensors.byte_count(value))
        return plan.Buffer(space, index, self._expression(offset), size, bool(is_on_host(value)))

    def _seen_by(self, launch: ir.Operation) -> tuple[plan.Buffer, ...]:
        """Weights and inputs are read on the launch's own side."""
        buffers = [self._place(value) for value in (*launch.operands, *launch.results)]
        if is_fallback(launch):
            buffers = [dataclasses.replace(buffer, on_host=True) for buffer in buffers]
        return tuple(buffers)

    def _last_rows(self, append: ir.Operation) -> plan.Buffer:
        cache, rows = append.operands
        offset = tensors.byte_count(cache) - tensors.byte_count(rows)
        buffer = self._buffer("input", ir.BlockArgument(cache).arg_number, rows, offset)
        return dataclasses.replace(buffer, on_host=is_fallback(append))

    def _place(self, value: ir.Value) -> plan.Buffer:
        group = self._storage.group(value)
        if group not in self._buffers:
            self._buffers[group] = self._home(group.values)
        return self._buffers[group]

    def _home(self, values: Sequence[ir.Value]) -> plan.Buffer:
        """The memory of values that share it."""
        for value in filter(is_given, values):
            op = operations.producer(value)
            if op is None:
                return self._buffer("input", ir.BlockArgument(value).arg_number, value)
            if op.name == "oar.weight":
                return self._buffer("weight", self._tables.weights[attribute(op, "name")], value)
            if op.name == "oar.state":
                return self._buffer("state", self._tables.state_number(op), value)
            return self._place(op.operands[0])
        for value in values:
            if value in self._storage.appended:
                return self._last_rows(self._storage.appended[value])
            if value in self._storage.outputs:
                return self._buffer("output", returned(self._function).index(value), value)
        for value in values:
            if offsets := attribute(value.owner, "offsets"):
                return self._buffer("arena", 0, value, offsets[ir.OpResult(value).result_number])
        where = operations.where(values[0].owner.operation)
        raise CompileError(f"{where} is not a launch with a place in the arena")

    def _launches(self, op: ir.Operation) -> list[plan.Launch]:
        first_code = 1 + len(self._tables.checks)
        self._tables.checks += [
            plan.Check(c["kind"], c["where"]) for c in attribute(op, "checks", ())
        ]

        def express(size: Size) -> plan.Expression:
            return self._expression(in_micro_batch(op, size))

        return [
            plan.Launch(
                self._tables.kernels[shape.symbol],
                self._seen_by(op),
                (first_code, *map(express, shape.scalars)),
                express(shape.work),
                express(shape.grain),
                express(shape.scratch_bytes),
                operations.where(op),
                is_fallback(op),
            )
            for shape in self._tables.shapes[attribute(op, "kernel")]
        ]
