"""Products of tiles with no matrix instructions.

A block's threads form a square, and each holds patches of 4x4 sums. In each turn they load one step
of the factors into registers, multiply the step before from shared memory, and then put the new
one there, so that the loads are in flight during the arithmetic.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from oarlock_compiler.targets.gpu.description import BLOCK_THREADS
from oarlock_compiler.targets.gpu.factors import Factor
from oarlock_compiler.targets.gpu.frame import Frame
from oarlock_compiler.targets.loops import lanes, narrow_floats
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer, held_as
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects.dtypes import F32, F64, DType

SIDE, PATCH = 16, 4
# The rows or columns that one patch of each thread covers.
SPAN = SIDE * PATCH
STEP = 16


def first_of_patch(frame: Frame) -> tuple[Lanes, Lanes]:
    """This thread's row and column."""
    thread = frame.thread()
    return thread // SIDE * PATCH, thread % SIDE * PATCH


class SharedLines:
    """A line of rows or columns in shared memory for each of some terms."""

    def __init__(
        self, frame: Frame, terms: int, count: int, dtype: DType, within: SharedLines | None = None
    ) -> None:
        """`within` lends its memory, which must be as large."""
        self._count = count
        # The padding spreads the stores that transpose over the banks.
        self._pitch = count + PATCH
        self._memory: Pointer = (
            within._memory if within else frame.shared(dtype, terms * self._pitch)
        )

    def at(self, term: Lanes, index: Lanes) -> Pointer:
        return self._memory + (term * self._pitch + index)

    def patches(self, term: Lanes, index: Lanes) -> list[Lanes]:
        line = self.at(term, index)
        return [(line + span).load(PATCH, aligned=True) for span in range(0, self._count, SPAN)]


class SharedFactor(SharedLines):
    """One step of a factor. Codes are widened and scaled on their way from registers."""

    def __init__(
        self,
        frame: Frame,
        factor: Factor,
        count: int,
        dtype: DType,
        within: SharedLines | None = None,
    ) -> None:
        super().__init__(frame, STEP, count, dtype, within)
        self._factor, self._dtype = factor, dtype
        self._operands = [
            factor,
            *([factor.reading(factor.scales.access)] if factor.scales else []),
        ]
        # This thread's chunks: each has a row or column, and a term.
        self._chunks = []
        for first in range(0, count * STEP // PATCH, BLOCK_THREADS):
            number = frame.thread() + first
            in_a_line = (STEP if factor.is_depth_major else count) // PATCH
            line, start = number // in_a_line, number % in_a_line * PATCH
            self._chunks.append((line, start) if factor.is_depth_major else (start, line))

    def fetch(self, batch: Position, origin: Lanes, step: Lanes, is_wanted: Lanes) -> list[Lanes]:
        along_depth = self._factor.is_depth_major
        wanted = [(operand, *chunk) for chunk in self._chunks for operand in self._operands]

        def load() -> list[Lanes]:
            return [
                operand.chunk(batch, origin + index, step * STEP + term, PATCH, along_depth).load()
                for operand, index, term in wanted
            ]

        zeros = [lanes.constant(0, held_as(each.access.dtype), PATCH) for each, _, _ in wanted]
        return lanes.branch(is_wanted, load, zeros)

    def _widen(self, values: Lanes, dtype: DType) -> Lanes:
        wide = narrow_floats.widen(values, dtype)
        if wide.dtype == held_as(self._dtype):
            return wide
        if wide.dtype == F64:
            return wide.cast("arith.truncf", self._dtype)
        return wide.cast("arith.sitofp" if self._dtype == F32 else "arith.extsi", self._dtype)

    def put(self, fetched: list[Lanes]) -> None:
        values = iter(fetched)
        for index, term in self._chunks:
            parts = [self._widen(next(values), each.access.dtype) for each in self._operands]
            wide = functools.reduce(operator.mul, parts)
            if self._factor.is_depth_major:
                for lane in range(PATCH):
                    (self.at(term, index) + lane * self._pitch).store(wide.lane(lane))
            else:
                self.at(term, index).store(wide, aligned=True)


def add_products(left: list[Lanes], right: list[Lanes], sums: list[Lanes]) -> list[Lanes]:
    """Of one term's patches. The sums have a vector for each row and each patch on the right."""
    rows = [patch.lane(lane) for patch in left for lane in range(PATCH)]
    pairs = ((row, column) for row in rows for column in right)
    return [lanes.multiply_add(*pair, total) for pair, total in zip(pairs, sums, strict=True)]


def run_steps(
    frame: Frame,
    batch: Position,
    origins: Sequence[tuple[SharedFactor, Lanes]],
    steps: tuple[Lanes, Lanes],
    multiply: Callable[[Lanes, Lanes, list[Lanes]], list[Lanes]],
    sums: list[Lanes],
) -> list[Lanes]:
    """`multiply` takes a step, a term of it, and the sums. A barrier comes before and after."""
    first, stop = steps

    def turn(step: Lanes, sums: list[Lanes]) -> list[Lanes]:
        def step_before() -> list[Lanes]:
            return lanes.loop(
                frame.index(0), STEP, 1, lambda term, sums: multiply(step - 1, term, sums), sums
            )

        fetched = [factor.fetch(batch, origin, step, step < stop) for factor, origin in origins]
        new_sums = lanes.branch(step > first, step_before, sums)
        frame.barrier()
        for (factor, _), values in zip(origins, fetched, strict=True):
            factor.put(values)
        frame.barrier()
        return new_sums

    return lanes.loop(first, stop + 1, 1, turn, sums)
