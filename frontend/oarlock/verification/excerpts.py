"""Cuts a few ops out of a function, as a program that takes their operands as inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock.in_process.scratch import fix_weights
from oarlock.verification.calls import Call
from oarlock.verification.findings import Excerpt
from oarlock_dialects import dtypes, operations, sizes, tensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.mesh import is_coordinate
from oarlock_dialects.program import MAIN, Program, ProgramBuilder, named_inputs

# The module's attributes that bear on any part of it.
_KEPT = ("oar.stage", "oar.precision", "oar.slacks")


def cone(results: Iterable[ir.Value], admits: Callable[[ir.Operation], bool]) -> list[ir.Operation]:
    """The admitted ops behind some values, operands first."""
    found: dict[ir.Operation, None] = {}
    pending = [(value, False) for value in results]
    while pending:
        value, is_ready = pending.pop()
        op = operations.producer(value)
        if op is None or op in found or not admits(op):
            continue
        if is_ready:
            found[op] = None
        else:
            pending += [(value, True), *((operand, False) for operand in list(op.operands)[::-1])]
    return list(found)


def cut_out(
    program: Program,
    members: Sequence[ir.Operation],
    results: Sequence[ir.Value],
    values: Mapping[ir.Value, Array],
    dimensions: Mapping[str, int],
) -> Excerpt:
    """`values` has the data of their operands and weights."""
    inputs: dict[str, Array] = {}
    copies: dict[ir.Value, ir.Value] = {}
    with ProgramBuilder() as builder:
        for dim in program.ranges().dimensions.values():
            if not is_coordinate(dim.name):
                builder.dimension(dim.name, dim.minimum, dim.maximum, dim.example)

        def copy_of(value: ir.Value) -> ir.Value:
            if value not in copies:
                inputs[name := f"x{len(inputs)}"] = np.array(values[value], order="C")
                copies[value] = builder.input(name, *tensors.describe_type(value.type))
            return copies[value]

        for op in members:
            if op.name == "oar.weight":
                with op.location:
                    name = operations.attribute(op, "name")
                    copies[op.result] = builder.weight(name, values[op.result])
                continue
            operands = list(map(copy_of, op.operands))
            clone = op.clone()
            for position, operand in enumerate(operands):
                clone.operands[position] = operand
            copies[op.result] = clone.result
        outputs = {f"output{number}": copy_of(value) for number, value in enumerate(results)}
        for name in _unbound(members, copies.values()):
            inputs[f"size of {name}"] = np.zeros(dimensions[name], dtypes.BOOL)
            builder.input(f"size of {name}", [sizes.dimension(name)], dtypes.BOOL)
        part = builder.finish(outputs)
        with ir.InsertionPoint.at_block_begin(part.module.body):
            for axis in operations.ops_in(program.module.body):
                if axis.name == "oar.axis":
                    axis.clone()
    attributes = program.module.operation.attributes
    for name in _KEPT:
        if name in attributes:
            part.set(name, attributes[name])
    fix_weights(part)
    return Excerpt(part, inputs)


def whole(program: Program, call: Call) -> Excerpt:
    return Excerpt(program, {name: call.inputs[name] for name in named_inputs(program.main())})


def call_of(excerpt: Excerpt, dimensions: Mapping[str, int]) -> Call:
    return Call(MAIN, excerpt.inputs, dimensions)


def _unbound(members: Sequence[ir.Operation], values: Iterable[ir.Value]) -> list[str]:
    """The dimensions that no input's shape gives."""
    used: set[str] = set()
    bound: set[str] = set()
    for value in values:
        used |= sizes.names_in(tensors.shape(value))
        if operations.producer(value) is None:
            bound |= {linear[0] for linear in map(sizes.as_linear, tensors.shape(value)) if linear}
    for op in members:
        for items in map(operations.from_attribute, operations.attributes_of(op).values()):
            if isinstance(items, tuple):
                used |= sizes.names_in(x for x in items if isinstance(x, sizes.Symbolic))
    return sorted(name for name in used - bound if not is_coordinate(name))
