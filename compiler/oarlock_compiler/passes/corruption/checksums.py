"""The kernels that test one matmul's sums.

Each row's sum should be its factors times the right operand's row sums. Rounding blurs that too
much for any sound tolerance to be of use, so it only picks the row that is furthest off. That row
is computed again in f64, and each of its elements is held to its own bound.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from mlir import ir

from oarlock_compiler.passes.corruption.error_bound import ErrorBound
from oarlock_compiler.passes.corruption.parts import Part, Read, build_part
from oarlock_dialects import ops, sizes, tensors
from oarlock_dialects.dtypes import F32, F64
from oarlock_dialects.formulas import Term
from oarlock_dialects.ops.blocks import Blocking
from oarlock_dialects.ops.scaled_products import factors_of


def build_checks(
    kernel: ir.Operation, matmul: ir.Operation, bound: ErrorBound, names: Iterator[str]
) -> list[Part]:
    """In order. The last fails the call, and none has a result that anything else needs."""
    parts: list[Part] = []

    def add(body: Callable[[Read], Term]) -> ir.Value:
        stored = [matmul.result]
        parts.append(build_part(next(names), kernel, lambda read: [body(read).value], stored))
        return parts[-1].results[0]

    check = _Check(matmul, bound)
    lines = add(lambda read: _sum_of_rows(check.factor(read, 1)))
    expected = add(lambda read: check.expected(read, read(lines)))
    distances = add(lambda read: check.distances(read, Term(read(expected))))
    suspect = add(lambda read: _furthest(read(distances)))
    row = add(lambda read: check.left_row(read, read(suspect)))
    add(lambda read: check.verdict(read, read(suspect), Term(read(row))))
    return parts


class _Check:
    def __init__(self, matmul: ir.Operation, bound: ErrorBound) -> None:
        self._bound, self._sums, self._factors = bound, matmul.result, factors_of(matmul)
        *self._batch, self._terms, self._columns = tensors.shape(matmul.operands[1])

    def factor(self, read: Read, side: int) -> Term:
        factor = self._factors[side]
        if factor.scales is None or factor.block is None:
            return _exactly(read(factor.values))
        blocking = Blocking(tensors.shape(factor.values), factor.block)
        scales = blocking.join(blocking.repeat(read(factor.scales)))
        return _exactly(read(factor.values)) * _exactly(scales)

    def expected(self, read: Read, lines: ir.Value) -> Term:
        left = self.factor(read, 0)
        shape = tensors.shape(left.value)
        axes = [*range(len(self._batch)), len(shape) - 1]
        return _sum_of_rows(left * Term(ops.broadcast(lines, shape, axes)))

    def distances(self, read: Read, expected: Term) -> Term:
        """A row whose factors are not finite says nothing of the hardware."""
        distance = (_sum_of_rows(_exactly(read(self._sums))) - expected).apply("abs")
        distance = distance.where(distance < math.inf, math.inf)
        return distance.where(expected.apply("abs") < math.inf)

    def left_row(self, read: Read, suspect: ir.Value) -> Term:
        row = _row(self.factor(read, 0), suspect)
        return row.where(row.apply("abs") < self._bound.largest, math.inf)

    def verdict(self, read: Read, suspect: ir.Value, row: Term) -> Term:
        bound, shape = self._bound, [self._terms, self._columns]
        right = self.factor(read, 1)
        if self._batch:
            rows = Term(ops.size(tensors.shape(self._sums)[-2]))
            matrices = ops.reshape(right.value, [sizes.product(self._batch), *shape])
            chosen = ops.broadcast((Term(suspect) / rows).value, shape, [])
            right = Term(ops.gather(matrices, [chosen, 0, 1]))
        left = Term(ops.broadcast(row.value, shape, [0]))
        magnitudes = (bound.magnitude(left) * bound.magnitude(right)).sum([0])
        tolerance = bound.tolerance(magnitudes, ops.size(self._terms, [self._columns]))
        distance = (_row(_exactly(read(self._sums)), suspect) - (left * right).sum([0])).apply(
            "abs"
        )
        is_right = Term(ops.compare("le", distance.value, tolerance.value))
        is_wrong = ~is_right & (magnitudes + tolerance < bound.largest)
        signal = Term(ops.full([self._columns], math.nan, F32)).where(is_wrong)
        return signal.apply("finite")


def _exactly(value: ir.Value) -> Term:
    return Term(value).wide().cast(F64)


def _sum_of_rows(rows: Term) -> Term:
    return rows.sum([tensors.rank(rows.value) - 1])


def _row(rows: Term, index: ir.Value) -> Term:
    *outer, length = tensors.shape(rows.value)
    matrix = ops.reshape(rows.value, [sizes.product(outer), length])
    return Term(ops.gather(matrix, [ops.broadcast(index, [length], []), 0]))


def _furthest(distances: ir.Value) -> Term:
    shape = [tensors.element_count(distances)]
    flat = Term(ops.reshape(distances, shape))
    largest = Term(ops.reduce("max", flat.value, [0])).spread(flat, [0])
    candidates = Term(ops.iota(shape, 0)).where(flat.equals(largest))
    return Term(ops.reduce("max", candidates.value, [0]))
