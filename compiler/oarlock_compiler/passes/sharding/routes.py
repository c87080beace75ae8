"""The two ways in which rows meet experts that are spread over some devices."""

from __future__ import annotations

import abc

from mlir import ir

from oarlock_dialects import mesh, operations, ops
from oarlock_dialects.dtypes import I64
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import collectives
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import shape


class Route(abc.ABC):
    """Each device holds a run of `share` experts."""

    # For each row that is at this device's experts, counting from the first of those. It is out of
    # range where there is no row for them. It may be read once some rows have been sent.
    local_choices: ir.Value

    def __init__(self, choices: ir.Value, axes: Axes, experts: Size, share: Size) -> None:
        self.choices, self.experts, self._axes = choices, experts, axes
        self._first = mesh.position(axes) * share
        is_below = ops.compare("lt", choices, ops.size(experts, shape(choices)))
        is_counted = ops.compare("ge", choices, ops.full_like(choices, 0))
        self._is_valid = ops.elementwise("and", is_below, is_counted)

    def chosen_experts(self) -> ir.Value:
        """`local_choices` in the numbers of the whole stack, and always in range."""
        numbers = _with("add", self.local_choices, self._first)
        return _with("min", _with("max", numbers, 0), self.experts - 1)

    @abc.abstractmethod
    def send(self, rows: ir.Value) -> ir.Value: ...

    @abc.abstractmethod
    def bring_back(self, products: ir.Value) -> ir.Value: ...

    @abc.abstractmethod
    def complete_forms(self, brought: ir.Value, replaced: ir.Value) -> list[ir.Value]:
        """The values that have every row's product, once `brought` stands for `replaced`."""


class InPlace(Route):
    """Every device has all rows, and gives zeros for those of the others' experts."""

    def __init__(self, choices: ir.Value, axes: Axes, experts: Size, share: Size) -> None:
        super().__init__(choices, axes, experts, share)
        counted = _with("sub", choices, self._first)
        self.local_choices = ops.select(self._is_valid, counted, ops.full_like(choices, -1))

    def send(self, rows: ir.Value) -> ir.Value:
        return rows

    def bring_back(self, products: ir.Value) -> ir.Value:
        return products

    def complete_forms(self, brought: ir.Value, replaced: ir.Value) -> list[ir.Value]:
        names = {axis.name for axis in self._axes}
        sums = (user for user in operations.users(replaced) if user.name == "oar.all_reduce")
        return [op.result for op in sums if set(attribute(op, "axes")) == names]


class Dispatch(Route):
    """Each row travels to its expert's device, in a block that has room for all of them.

    The rows of a block are in the order of their experts, so a count for each says whose they are.
    """

    def __init__(self, choices: ir.Value, axes: Axes, experts: Size, share: Size) -> None:
        super().__init__(choices, axes, experts, share)
        (self._count,), devices = shape(choices), device_count(axes)
        slots = devices * share
        keys = ops.select(self._is_valid, choices, ops.size(slots, [self._count]))
        pairs = [slots, self._count]
        is_chosen = ops.compare("eq", ops.broadcast(keys, pairs, [1]), ops.iota(pairs, 0))
        self._sent = ops.reshape(_count_true(is_chosen), [devices, share])

        # Once sorted: where each device's rows start, which row has each place, and the reverse.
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
        devices, share = shape(self._received)
        grid = [devices, self._count, share]
        ends = ops.broadcast(ops.scan("sum", self._received, 1), grid, [0, 2])
        choices = _count_true(ops.compare("le", ends, ops.iota(grid, 1)))
        self.local_choices = ops.reshape(choices, [devices * self._count])
        return ops.reshape(arrived, [devices * self._count, shape(rows)[1]])

    def bring_back(self, products: ir.Value) -> ir.Value:
        blocks = ops.reshape(products, [*shape(self._sources), shape(products)[1]])
        arrived, _ = collectives.ragged_all_to_all(blocks, self._received, self._axes)
        rows = _take_rows(ops.reshape(arrived, shape(products)), self._returns)
        is_valid = ops.broadcast(self._is_valid, shape(rows), [0])
        return ops.select(is_valid, rows, ops.full_like(rows, 0))

    def complete_forms(self, brought: ir.Value, replaced: ir.Value) -> list[ir.Value]:
        return [brought]


def _with(name: str, values: ir.Value, number: Size) -> ir.Value:
    return ops.elementwise(name, values, ops.size(number, shape(values)))


def _count_true(conditions: ir.Value) -> ir.Value:
    return ops.reduce("sum", ops.cast(conditions, I64), [len(shape(conditions)) - 1])


def _take_rows(rows: ir.Value, numbers: ir.Value) -> ir.Value:
    outer = shape(numbers)
    spread = ops.broadcast(numbers, [*outer, shape(rows)[1]], range(len(outer)))
    return ops.gather(rows, [spread, len(outer)])
