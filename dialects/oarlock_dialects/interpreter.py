"""Runs graph IR in NumPy, by the ops' references. It is the oracle for every pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from mlir import ir

from oarlock_dialects import complexes, operations, sizes, tensors
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.execution import steps
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.control import CONTROL
from oarlock_dialects.ops.sources import is_zeroed
from oarlock_dialects.program import (
    COMPLEX,
    Program,
    finish_function,
    new_function,
    output_names,
    returned,
)
from oarlock_dialects.rules import RULES, InvalidValueError


@dataclass
class Interpreter:
    """A call writes to the inputs that the program updates, and keeps its state for the next."""

    program: Program
    state: dict[str, Array] = field(default_factory=dict)

    def __call__(self, *inputs: Array) -> list[Array]:
        main = self.program.main()
        if self.program.get(COMPLEX) is None:
            return self.run(main, inputs, bind_dimensions(main, inputs))
        held, paired = (
            list(map(complexes.pairs_view, inputs)),
            self.program.complex_names("outputs"),
        )
        results = zip(
            output_names(main), self.run(main, held, bind_dimensions(main, held)), strict=True
        )
        return [complexes.complex_array(x) if name in paired else x for name, x in results]

    def run(
        self, function: ir.Operation, inputs: Sequence[Array], dimensions: Mapping[str, int]
    ) -> list[Array]:
        block = operations.body(function)
        given = dict(zip(block.arguments, inputs, strict=True))
        values = dict(given)
        updates = []
        for op, operands in steps(function, values, bool):
            if op.name == "oar.update":
                updates.append((op.operands[0], operands[1].copy()))
            else:
                values.update(zip(op.results, self.results(op, operands, dimensions), strict=True))
        results = [values[value] for value in returned(function)]
        results = [result.copy() for result in results] if updates else results
        self.apply_updates(updates, given)
        return results

    def apply_updates(
        self, updates: Sequence[tuple[ir.Value, Array]], given: Mapping[ir.Value, Array]
    ) -> None:
        for target, new in updates:
            if state := operations.producer(target):
                self.state[attribute(state, "name")] = new
            else:
                given[target][...] = new

    def results(
        self, op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
    ) -> list[Array]:
        if op.name == "oar.launch":
            return self.run(self.program.functions()[attribute(op, "kernel")], operands, dimensions)
        return [self.evaluate(op, operands, dimensions)]

    def evaluate(
        self, op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
    ) -> Array:
        if op.name == "oar.state" and attribute(op, "name") in self.state:
            return self.state[attribute(op, "name")]
        if op.name in ("oar.weight", "oar.state"):
            return operands[0] if operands else stored_value(self.program, op)
        if op.name in CONTROL:
            return operands[0]
        if op.name == "oar.append":
            cache, rows = operands
            cache[len(cache) - len(rows) :] = rows
            return cache
        if op.name == "oar.custom" and "reference" in op.attributes:
            replaced = self.program.functions()[attribute(op, "reference")]
            return self.run(replaced, operands, dimensions)[0]
        if op.name not in RULES or op.name in ("oar.custom", "oar.gradient"):
            raise CompileError(f"{operations.where(op)} cannot be interpreted")
        reference = RULES[op.name].reference
        if reference is None:
            return self._evaluate_decomposition(op, operands, dimensions)
        try:
            with np.errstate(all="ignore"):
                result = np.asarray(reference(op, operands, dimensions))
        except InvalidValueError as error:
            raise CompileError(f"{error} in {operations.where(op)}") from None
        shape, dtype = tensors.describe_type(op.result.type)
        expected = tuple(sizes.evaluate(size, dimensions) for size in shape)
        assert (result.shape, result.dtype) == (expected, dtype), f"the reference of {op} is wrong"
        return result

    def _evaluate_decomposition(
        self, op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
    ) -> Array:
        decompose = RULES[op.name].decompose
        assert decompose is not None
        with CONTEXT, op.location:
            scratch = ir.Module.create()
            with ir.InsertionPoint(scratch.body):
                function = new_function("decomposition")
            block = operations.body(function)
            arguments = [block.add_argument(value.type, op.location) for value in op.operands]
            with ir.InsertionPoint(block):
                copy = operations.rebuild(op, arguments, tensors.shape(op.result)).owner.operation
                result = decompose(copy)
            copy.erase()
            finish_function(function, [result])
        return self.run(function, operands, dimensions)[0]


def stored_value(program: Program, op: ir.Operation) -> Array:
    """The data that an `oar.weight` or `oar.state` names, checked against its type."""
    name = attribute(op, "name")
    if is_zeroed(op):
        return np.zeros(op.result.type.shape, tensors.dtype(op.result))
    if name not in program.weights:
        raise CompileError(f"the weight {name!r} is missing")
    data = program.weights[name]
    shape, dtype = tensors.describe_type(op.result.type)
    if (data.shape, data.dtype) != (shape, dtype):
        raise CompileError(
            f"the weight {name!r} is {data.dtype} {sizes.format_shape(data.shape)}, "
            f"but the program needs {dtype} {sizes.format_shape(shape)}"
        )
    return data


def bind_dimensions(function: ir.Operation, inputs: Sequence[Array]) -> dict[str, int]:
    bound: dict[str, int] = {}
    for argument, data in zip(operations.body(function).arguments, inputs, strict=True):
        for size, extent in zip(tensors.shape(argument), data.shape, strict=True):
            if linear := sizes.as_linear(size):
                name, scale, offset = linear
                bound.setdefault(name, (extent - offset) // scale)
    return bound
