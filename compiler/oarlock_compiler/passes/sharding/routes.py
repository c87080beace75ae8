"""The two ways in which rows meet experts that are spread over some devices.

Each device holds `share` experts in a run, and `local_choices` counts from its first. A choice that
is out of range there stands for a row that is not the device's, or for no row at all.
"""

from __future__ import annotations

from mlir import ir

from oarlock_dialects import mesh, ops
from oarlock_dialects.dtypes import I64
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import collectives
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import shape


class InPlace:
    """Every device has all rows, and gives zeros for those of the others' experts."""

    def __init__(self, choices: ir.Value, axes: Axes, experts: Size, share: Size) -> None:
        self._names = {axis.name for axis in axes}
        counted = _with("sub", choices, mesh.position(axes) * share)
        self.local_choices = ops.select(
            _is_valid(choices, experts), counted, ops.full_like(choices, -1)
        )

    def send(self, rows: ir.Value) -> ir.Value:
        return rows

    def bring_back(self, products: ir.Value) -> ir.Value:
        """As terms of a pending sum."""
        return products

    def sums_over_experts(self, op: ir.Operation) -> bool:
        return op.name == "oar.all_reduce" and set(attribute(op, "axes")) == self._names


class Dispatch:
    """Each row travels to its expert's device, in a block that has room for all of them.

    The rows of a block are in the order of their experts, so a count for each says whose they are.
    """

    def __init__(self, choices: ir.Value, axes: Axes, experts: Size, share: Size) -> None:
        self._axes, (self._count,), devices = axes, shape(choices), device_count(axes)
        self._is_valid, slots = _is_valid(choices, experts), devices * share
        keys = ops.select(self._is_valid, choices, ops.size(slots, [self._count]))
        pairs = [slots, self._count]
        is_chosen = ops.compare("eq", ops.broadcast(keys, pairs, [1]), ops.iota(pairs, 0))
        self._sent = ops.reshape(_count_true(is_chosen), [devices, share])

        # In sorted order: where each device's rows start, which row has each place, and the reverse.
        pairs = [devices, self._count]
        first_experts = _with("mul", ops.iota(pairs, 0), share)
        starts = _count_true(ops.compare("lt", ops.broadcast(keys, pairs, [1]), first_experts))
        order = ops.argsort(keys, 0)
        places = ops.scatter("replace", order, ops.iota([self._count], 0), [order])

        wanted = ops.elementwise("add", ops.broadcast(starts, pairs, [0]), ops.iota(pairs, 1))
        self._sources = ops.gather(order, [_with("min", wanted, self._count - 1)])
        owners = _with("min", _with("div", keys, share), devices - 1)
        in_block = ops.elementwise("sub", places, ops.gather(starts, [owners]))
        self._returns = ops.elementwise("add", _with("mul", owners, self._count), in_block)

    def send(self, rows: ir.Value) -> ir.Value:
        blocks = _take_rows(rows, self._sources)
        arrived, self._received = collectives.ragged_all_to_all(blocks, self._sent, self._axes)
        return ops.reshape(arrived, [shape(blocks)[0] * self._count, shape(rows)[1]])

    @property
    def local_choices(self) -> ir.Value:
        """Once some rows have been sent."""
        devices, share = shape(self._received)
        grid = [devices, self._count, share]
        ends = ops.broadcast(ops.scan("sum", self._received, 1), grid, [0, 2])
        choices = _count_true(ops.compare("le", ends, ops.iota(grid, 1)))
        return ops.reshape(choices, [devices * self._count])

    def bring_back(self, products: ir.Value) -> ir.Value:
        blocks = ops.reshape(products, [*shape(self._sources), shape(products)[1]])
        arrived, _ = collectives.ragged_all_to_all(blocks, self._received, self._axes)
        rows = _take_rows(ops.reshape(arrived, shape(products)), self._returns)
        is_valid = ops.broadcast(self._is_valid, shape(rows), [0])
        return ops.select(is_valid, rows, ops.full_like(rows, 0))


def _with(name: str, values: ir.Value, number: Size) -> ir.Value:
    return ops.elementwise(name, values, ops.size(number, shape(values)))


def _is_valid(choices: ir.Value, experts: Size) -> ir.Value:
    is_below = ops.compare("lt", choices, ops.size(experts, shape(choices)))
    return ops.elementwise("and", is_below, ops.compare("ge", choices, ops.full_like(choices, 0)))


def _count_true(conditions: ir.Value) -> ir.Value:
    return ops.reduce("sum", ops.cast(conditions, I64), [len(shape(conditions)) - 1])


def _take_rows(rows: ir.Value, numbers: ir.Value) -> ir.Value:
    outer = shape(numbers)
    spread = ops.broadcast(numbers, [*outer, shape(rows)[1]], range(len(outer)))
    return ops.gather(rows, [spread, len(outer)])
