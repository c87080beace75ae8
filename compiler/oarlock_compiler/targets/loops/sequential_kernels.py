"""Scan, sort and scatter, whose elements depend on each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from mlir import ir

from oarlock_compiler.backend import loop_name
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.frame import Frame
from oarlock_compiler.targets.loops.generics import Access, first_op
from oarlock_compiler.targets.loops.lanes import Lanes, constant, select
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_compiler.targets.loops.narrow_floats import narrow, widen
from oarlock_compiler.targets.loops.position import Position
from oarlock_compiler.targets.loops.vector_math import EXPANSIONS
from oarlock_dialects import dtypes, sizes, tensors
from oarlock_dialects.dtypes import BOOL, F32, F64, DType
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import reductions
from oarlock_dialects.sizes import Size


class Operand:
    """An `oar.load`, with a loop for each of its axes."""

    def __init__(self, frame: Frame, value: ir.Value) -> None:
        self.shape, self.dtype = tensors.describe_type(value.type)
        self.loops = [loop_name(axis) for axis in range(len(self.shape))]
        self.access = Access.of(value.owner.operation)
        ranges = frame.ranges.with_loops(dict(zip(self.loops, self.shape, strict=True)))
        self.start = Position(frame, ranges)
        self.offset = sizes.flatten_index([*map(sizes.dimension, self.loops)], self.shape)

    def load(self, at: Position) -> Lanes:
        return widen(at.load(self.access), self.dtype)

    def for_each_line(self, axis: int, body: Callable[[Position], object]) -> tuple[Size, Size]:
        """Each line along the axis is a work item."""
        others = [loop for loop in self.loops if loop != self.loops[axis]]
        count = sizes.product(self.shape[:axis] + self.shape[axis + 1 :])
        self.start.frame.for_each_item(count, lambda item: body(self.start.unflatten(item, others)))
        return count, self.shape[axis]


def _combine(kind: str, dtype: DType, running: Lanes, value: Lanes) -> Lanes:
    name = reductions.combiner(kind, dtype)
    return (
        EXPANSIONS[name](running, value)
        if name in EXPANSIONS
        else lanes.apply(name, running, value)
    )


def _scan(frame: Frame, op: ir.Operation) -> tuple[Size, Size]:
    source, axis, kind = (
        Operand(frame, op.operands[0]),
        attribute(op, "axis"),
        attribute(op, "kind"),
    )
    # As in PyTorch, a running f32 is kept in f64.
    wide = F64 if source.dtype == F32 else dtypes.widened(source.dtype)

    def step(at: Position, carried: list[Lanes]) -> list[Lanes]:
        value = source.load(at)
        value = value.cast("arith.extf", F64) if source.dtype == F32 else value
        running = _combine(kind, wide, carried[0], value)
        result = running.cast("arith.truncf", F32) if source.dtype == F32 else running
        at.store(frame.result, source.offset, narrow(result, source.dtype))
        return [running]

    start = constant(reductions.identity(kind, wide), dtypes.signless(wide))
    return source.for_each_line(axis, lambda line: line.nest([source.loops[axis]], step, [start]))


class _Heap:
    """Sorts the positions of one line in place. Ties go by position, so the sort is stable."""

    def __init__(self, source: Operand, line: Position, op: ir.Operation) -> None:
        self._source, self._line = source, line
        self._loop = source.loops[attribute(op, "axis")]
        self._descending = attribute(op, "descending")
        self._count = line.size(source.shape[attribute(op, "axis")])

    def sort(self) -> None:
        count = self._count
        lanes.loop(0, count, 1, lambda i, _: self._slot(i).store(i))

        # Counting down, the first half of the steps builds the heap and the rest empties it.
        def step(done: Lanes, _: list[Lanes]) -> None:
            left = count + (count >> 1) - 1 - done
            lanes.branch(left < count, lambda: self._swap(constant(0), left))
            self._sift(lanes.maximum(left - count, 0), lanes.minimum(left, count))

        lanes.loop(0, count + (count >> 1), 1, step)

    def _slot(self, place: Lanes) -> Pointer:
        return self._line.frame.result + self._line.at({self._loop: place}).size(
            self._source.offset
        )

    def _swap(self, first: Lanes, second: Lanes) -> None:
        a, b = self._slot(first).load(), self._slot(second).load()
        self._slot(first).store(b)
        self._slot(second).store(a)

    def _precedes(self, first: Lanes, second: Lanes) -> Lanes:
        i, j = self._slot(first).load(), self._slot(second).load()
        a, b = (self._source.load(self._line.at({self._loop: position})) for position in (i, j))
        a, b = (b, a) if self._descending else (a, b)
        return self._less(a, b) | (~self._less(b, a) & (i < j))

    def _less(self, a: Lanes, b: Lanes) -> Lanes:
        less = a.compare("lt", b, dtypes.widened(self._source.dtype))
        return less | (b.is_nan() & ~a.is_nan()) if dtypes.is_float(a.dtype) else less

    def _sift(self, root: Lanes, size: Lanes) -> None:
        def descend(carried: list[Lanes]) -> list[Lanes]:
            parent, left = carried[0], carried[0] * 2 + 1
            right = lanes.minimum(left + 1, size - 1)
            child = select(self._precedes(left, right), right, left)
            moves = self._precedes(parent, child)
            lanes.branch(moves, lambda: self._swap(parent, child))
            return [select(moves, child, size)]

        lanes.loop_while(lambda carried: carried[0] * 2 + 1 < size, descend, [root])


def _argsort(frame: Frame, op: ir.Operation) -> tuple[Size, Size]:
    source = Operand(frame, op.operands[0])
    return source.for_each_line(attribute(op, "axis"), lambda line: _Heap(source, line, op).sort())


class Scatter:
    """Updates may meet at one element, and their order is defined."""

    def __init__(self, frame: Frame, op: ir.Operation) -> None:
        self._frame, self._op = frame, op
        self.base, self.updates, *self._indices = (Operand(frame, value) for value in op.operands)
        # Updates that differ in one of these loops never meet.
        self.independent_loops = [
            loop for axis, loop in enumerate(self.updates.loops) if axis in attribute(op, "axes")
        ]

    @property
    def updates_rows(self) -> bool:
        """Whether the updates along the last axis go to adjacent elements."""
        *others, last = attribute(self._op, "axes")
        follows = last == len(self.updates.loops) - 1 >= 0 and last not in others
        return follows and all(self.updates.loops[-1] not in i.access.loops for i in self._indices)

    def copy_base(self, at: Position) -> None:
        at.store(self._frame.result, self.base.offset, at.load(self.base.access))

    def update(self, at: Position) -> None:
        op, dtype = self._op, self.base.dtype
        offset, is_valid = constant(0), constant(True, BOOL)
        remaining = iter(self._indices)
        for length, axis in zip(self.base.shape, attribute(op, "axes"), strict=True):
            bound = at.size(length)
            if axis == -1:
                given = position = next(remaining).load(at)
                if attribute(op, "wrap"):
                    position = select(given < 0, given + bound, given)
                is_bad = (position < 0) | (position >= bound)
                self._frame.report(is_bad, 0, given, bound)
                is_valid = is_valid & ~is_bad
            else:
                position = at.values[self.updates.loops[axis]]
            offset = offset * bound + position

        def write() -> None:
            target, value = self._frame.result + offset, at.load(self.updates.access)
            if (kind := attribute(op, "kind")) != "replace":
                old, new = widen(target.load(at.width, at.mask), dtype), widen(value, dtype)
                value = narrow(_combine(kind, dtypes.widened(dtype), old, new), dtype)
            target.store(value.spread(at.width), at.mask)

        lanes.branch(is_valid, write)


# Each returns the number of work items, and the number of elements in each. Offsets are i64.
SEQUENTIAL_KERNELS: Mapping[str, Callable[[Frame, ir.Operation], tuple[Size, Size]]] = {
    "oar.scan": _scan,
    "oar.argsort": _argsort,
}


def sequential_op(kernel: ir.Operation) -> ir.Operation | None:
    return first_op(kernel, *SEQUENTIAL_KERNELS, "oar.scatter")
