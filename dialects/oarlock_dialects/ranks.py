"""Runs a partitioned function on every device of its mesh, op by op, in NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir

from oarlock_dialects import operations, sizes
from oarlock_dialects.dtypes import Array
from oarlock_dialects.execution import steps
from oarlock_dialects.interpreter import Interpreter, bind_dimensions
from oarlock_dialects.mesh import Axes, devices, position
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.collectives import COLLECTIVES, receive
from oarlock_dialects.program import Program, returned
from oarlock_dialects.shardings import SHARE


@dataclass(frozen=True)
class Shards:
    """A value on each device. Those that differ only on other axes hold the same."""

    axes: Axes
    parts: Sequence[Array]

    def on(self, device: Mapping[str, int]) -> Array:
        return self.parts[sizes.evaluate(position(self.axes), device)]


def simulate(
    program: Program, *inputs: Array, state: dict[str, Array] | None = None
) -> list[Shards]:
    """The plain call. Every device is given the whole inputs. It updates those, and `state`."""
    main = program.main()
    given = [Shards((), [data]) for data in inputs]
    interpreter = Interpreter(program, {} if state is None else state)
    return run_on_mesh(program, main, given, bind_dimensions(main, inputs), interpreter)


def run_on_mesh(
    program: Program,
    function: ir.Operation,
    inputs: Sequence[Shards],
    dimensions: Mapping[str, int],
    interpreter: Interpreter | None = None,
    prepared: Mapping[str, Shards] = {},
) -> list[Shards]:
    """Work that no coordinate bears on is done once. Updates are those of the last device,
    but a split state is kept with a first axis that counts the ranks.

    `prepared` holds the results of `@prepare`, by name.
    """
    mesh, block = program.mesh(), operations.body(function)
    interpreter, updates = interpreter or Interpreter(program), []
    split: dict[str, Shards] = {}
    values = dict(zip(block.arguments, inputs, strict=True))
    given = {value: shards.parts[-1] for value, shards in values.items()}
    for op, operands in steps(function, values, lambda shards: bool(shards.parts[-1])):
        if op.name == "oar.update":
            new = Shards(operands[1].axes, [part.copy() for part in operands[1].parts])
            if state := _split_state(op.operands[0]):
                split[state] = new
            else:
                updates.append((op.operands[0], new.parts[-1]))
        if not op.results:
            continue
        if op.name == "oar.weight" and attribute(op, "name") in prepared:
            values[op.result] = prepared[attribute(op, "name")]
            continue
        if (state := _split_state(op.results[0])) in interpreter.state:
            values[op.result] = _unstacked(interpreter.state[state], mesh)
            continue
        group = axes_named(op, mesh) if op.name in COLLECTIVES else ()
        bearing = {*group, *(axis for operand in operands for axis in operand.axes)}
        mentioned = _mentioned_by_step(program, op) if mesh else frozenset()
        axes = tuple(axis for axis in mesh if axis in bearing or axis.coordinate in mentioned)
        parts = []
        for device in devices(axes):
            if op.name in COLLECTIVES:
                sent = [[x.on(device | member) for member in devices(group)] for x in operands]
                place = sizes.evaluate(position(group), device)
                parts.append(receive(op, sent, place))
            else:
                local = [operand.on(device) for operand in operands]
                parts.append(interpreter.results(op, local, {**dimensions, **device}))
        for number, result in enumerate(op.results):
            values[result] = Shards(axes, [part[number] for part in parts])
    results = [values[value] for value in returned(function)]
    if updates:
        results = [Shards(each.axes, [part.copy() for part in each.parts]) for each in results]
    interpreter.apply_updates(updates, given)
    for name, shards in split.items():
        interpreter.state[name] = np.stack([shards.on(device) for device in devices(mesh)])
    return results


def _split_state(value: ir.Value) -> str:
    op = operations.producer(value, "oar.state")
    is_share = op is not None and SHARE in op.attributes
    return str(attribute(value.owner, "name")) if is_share else ""


def _unstacked(data: Array, mesh: Axes) -> Shards:
    return Shards(mesh, [data[rank, ...] for rank in range(len(data))])


def axes_named(collective: ir.Operation, mesh: Axes) -> Axes:
    return tuple(a for name in attribute(collective, "axes") for a in mesh if a.name == name)


def _mentioned_by_step(program: Program, op: ir.Operation) -> frozenset[str]:
    if op.name != "oar.launch":
        return mentioned_dimensions(op)
    members = operations.nested_ops(program.functions()[attribute(op, "kernel")])
    return frozenset().union(*map(mentioned_dimensions, members))


def mentioned_dimensions(op: ir.Operation) -> frozenset[str]:
    """In its attributes, and not in its types."""
    offsets = (*attribute(op, "starts", ()), *attribute(op, "low", ()))
    return sizes.names_in(attribute(op, "value") if op.name == "oar.size" else offsets)
