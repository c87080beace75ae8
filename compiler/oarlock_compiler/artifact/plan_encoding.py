"""Encodes a plan as words. runtime/src/plan.c decodes them, in the same order."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from oarlock_compiler.artifact.plan import (
    Arithmetic,
    Buffer,
    Check,
    Collective,
    Coordinate,
    Copy,
    Dimension,
    DimValue,
    EntryPoint,
    Expression,
    Jump,
    Launch,
    Plan,
    State,
    Step,
    TensorSpec,
    Test,
    Turn,
    Wait,
)
from oarlock_compiler.artifact.words import WordWriter

# An operator and its two operands.
_Row = tuple[str, int, int]


def encode_plan(plan: Plan) -> bytes:
    words = WordWriter()

    def check(item: Check) -> None:
        words.string(item.kind)
        words.string(item.where)

    def state(item: State) -> None:
        words.string(item.name)
        words.string(item.dtype)
        words.each(item.shape, words.integer)
        words.integer(item.initial_weight is not None)
        if item.initial_weight is not None:
            words.integer(item.initial_weight)

    def entry_point(item: EntryPoint) -> None:
        words.data += _EntryPointEncoder().encode(item)

    words.string(plan.target)
    words.string(plan.device)
    words.string(plan.architecture)
    words.each(plan.features, words.string)
    words.each(plan.kernels, words.string)
    words.each(plan.checks, check)
    words.each(plan.states, state)
    words.each(plan.entry_points, entry_point)
    return bytes(words.data)


class _ExpressionTable:
    """Holds each distinct expression once, after its operands."""

    def __init__(self) -> None:
        self.rows: dict[_Row, int] = {}
        # By identity, since hashing an expression walks its shared operands again and again.
        self._added: dict[int, int] = {}

    def add(self, root: Expression) -> int:
        # Arena offsets chain deeper than Python recurses.
        pending = [root]
        while pending:
            node = pending[-1]
            row: _Row
            if isinstance(node, Arithmetic):
                missing = [side for side in (node.right, node.left) if id(side) not in self._added]
                if missing:
                    pending += missing
                    continue
                row = (node.operator, self._added[id(node.left)], self._added[id(node.right)])
            elif isinstance(node, DimValue):
                row = ("dimension", node.index, 0)
            elif isinstance(node, Coordinate):
                row = ("coordinate", node.axis, 0)
            else:
                row = ("constant", node, 0)
            self._added[id(pending.pop())] = self.rows.setdefault(row, len(self.rows))
        return self._added[id(root)]


class _EntryPointEncoder:
    def __init__(self) -> None:
        self._table = _ExpressionTable()
        self._head = WordWriter()
        # What refers to the table is encoded first, to fill it, and stored after it.
        self._body = WordWriter()

    def encode(self, entry_point: EntryPoint) -> bytearray:
        self._body.each(entry_point.inputs, self._tensor)
        self._body.each(entry_point.outputs, self._tensor)
        self._expression(entry_point.arena_bytes)
        self._body.each(entry_point.steps, self._step)
        self._head.string(entry_point.name)
        self._head.each(entry_point.dimensions, self._dimension)
        self._head.each(self._table.rows, self._row)
        return self._head.data + self._body.data

    def _dimension(self, dimension: Dimension) -> None:
        self._head.string(dimension.name)
        self._head.integer(dimension.minimum)
        self._head.integer(dimension.maximum)
        self._head.integer(dimension.example)
        self._head.integer(dimension.input)
        self._head.integer(dimension.axis)
        self._head.integer(dimension.scale)
        self._head.integer(dimension.offset)

    def _row(self, row: _Row) -> None:
        operator, left, right = row
        self._head.string(operator)
        self._head.integer(left)
        self._head.integer(right)

    def _expression(self, expression: Expression) -> None:
        self._body.integer(self._table.add(expression))

    def _tensor(self, tensor: TensorSpec) -> None:
        self._body.string(tensor.name)
        self._body.string(tensor.dtype)
        self._body.each(tensor.shape, self._expression)
        self._body.integer(tensor.written)
        self._body.integer(tensor.default is not None)
        if tensor.default is None:
            self._body.integer(0)
        else:
            dtype = getattr(ml_dtypes, tensor.dtype, tensor.dtype)
            self._body.bits(np.array(tensor.default, dtype).tobytes())

    def _buffer(self, buffer: Buffer) -> None:
        self._body.string(f"host {buffer.space}" if buffer.on_host else buffer.space)
        self._body.integer(0 if buffer.space == "arena" else buffer.index)
        self._expression(buffer.offset)
        self._expression(buffer.size)

    def _step(self, step: Step) -> None:
        self._body.string(type(step).__name__.lower())
        # The device, its queue, and the events to wait for.
        self._body.integer(isinstance(step, Launch) and step.on_host)
        self._body.integer(isinstance(step, Collective | Copy) and step.overlapped)
        self._body.each([step.step] if isinstance(step, Wait) else [], self._body.integer)
        if isinstance(step, Launch):
            self._launch(step)
        elif isinstance(step, Collective):
            self._collective(step)
        elif isinstance(step, Copy):
            self._buffer(step.source)
            self._buffer(step.destination)
        elif isinstance(step, Test):
            self._buffer(step.predicate)
        elif isinstance(step, Jump):
            for number in (step.test, step.when, step.target):
                self._body.integer(number)
        elif isinstance(step, Turn):
            self._body.integer(step.period)
            self._body.integer(step.remainder)

    def _launch(self, step: Launch) -> None:
        self._body.integer(step.kernel)
        self._body.each(step.buffers, self._buffer)
        self._body.each(step.scalars, self._expression)
        self._expression(step.work)
        self._expression(step.grain)
        self._expression(step.scratch_bytes)
        self._body.string(step.label)

    def _collective(self, step: Collective) -> None:
        def pair(members: tuple[int, int]) -> None:
            for member in members:
                self._body.integer(member)

        self._body.string(step.kind)
        self._body.each(step.axes, self._body.integer)
        self._body.string(step.dtype)
        self._body.string(step.combiner)
        self._body.each(step.pairs, pair)
        self._buffer(step.source)
        self._buffer(step.destination)
        self._body.integer(step.counts is not None)
        if step.counts is not None:
            sent, received, row_bytes = step.counts
            self._buffer(sent)
            self._buffer(received)
            self._expression(row_bytes)
        self._body.string(step.label)
