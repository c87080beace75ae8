"""Matrix products and einsum."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock.op_builders import creation, ordering, reductions, scope, views
from oarlock.op_builders.arithmetic import add, mul
from oarlock.op_builders.promotion import Scalar
from oarlock_dialects import dtypes, ops, sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size, format_shape
from oarlock_dialects.tensors import dtype, rank, shape


def matmul(left: ir.Value, right: ir.Value, wide: bool = False) -> ir.Value:
    """Batch axes broadcast. A vector is a row on the left, and a column on the right.

    A `wide` result is not rounded to the narrow type of the factors.
    """
    problem = f"cannot multiply {format_shape(shape(left))} by {format_shape(shape(right))}"
    if rank(left) == 0 or rank(right) == 0:
        raise CompileError(problem)
    if dtype(left) != dtype(right):
        raise CompileError(f"cannot multiply a matrix of {dtype(left)} by one of {dtype(right)}")
    depth = shape(left)[-1]
    scope.require_equal(depth, shape(right)[max(rank(right) - 2, 0)], problem)
    if rank(right) == 1:
        return views.squeeze(matmul(left, views.unsqueeze(right, 1), wide), -1)
    if rank(left) == 1:
        return views.squeeze(matmul(views.unsqueeze(left, 0), right, wide), -2)
    batch = views.broadcast_shapes(shape(left)[:-2], shape(right)[:-2])
    shared = all(size == 1 for size in shape(right)[:-2])
    right = ops.reshape(right, shape(right)[-2:]) if shared else right
    right = views.broadcast_to(right, [*(() if shared else batch), depth, shape(right)[-1]])
    return ops.matmul(views.broadcast_to(left, [*batch, *shape(left)[-2:]]), right, wide)


def linear(value: ir.Value, weight: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    columns = views.swap_axes(weight, 0, -1)
    return matmul(value, columns) if bias is None else add_matmul(bias, value, columns)


def add_matmul(
    addend: ir.Value, left: ir.Value, right: ir.Value, beta: Scalar = 1, alpha: Scalar = 1
) -> ir.Value:
    """`beta*addend + alpha*left@right`, rounded once. A beta of 0 ignores the addend's NaNs."""
    product = matmul(left, right, wide=True)
    kind = dtype(product)
    if not dtypes.is_inexact(kind):
        beta, alpha = (int(x) if isinstance(x, float) else x for x in (beta, alpha))
    product = product if alpha == 1 else ops.cast(mul(product, alpha), kind)
    if beta != 0:
        addend = ops.cast(addend, kind)
        product = add(product, addend if beta == 1 else ops.cast(mul(addend, beta), kind))
    return ops.cast(product, dtype(left))


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis. The axes of an ellipsis are "-2", "-1" and so on."""

    value: ir.Value
    labels: list[str]

    def arranged(self, *groups: Sequence[str]) -> ir.Value:
        return ops.transpose(self.value, [self.labels.index(x) for group in groups for x in group])

    def extents(self, labels: Sequence[str]) -> list[Size]:
        return [shape(self.value)[self.labels.index(label)] for label in labels]

    def summed_to(self, needed: set[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        value = reductions.total(self.value, axes, kind=dtype(self.value))
        return _Term(value, [label for label in self.labels if label in needed])


def _labels(subscripts: str, ellipsis_rank: int) -> list[str]:
    before, dots, after = subscripts.partition("...")
    return [*before, *(map(str, range(-ellipsis_rank, 0)) if dots else ()), *after]


def _term(subscripts: str, value: ir.Value) -> _Term:
    labels = _labels(subscripts, rank(value) - len(subscripts) + len("..."))
    if len(labels) != rank(value):
        raise CompileError(f"the subscripts {subscripts!r} do not suit rank {rank(value)}")
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first, second = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        problem = f"the label {repeated!r} has two sizes"
        scope.require_equal(shape(value)[first], shape(value)[second], problem)
        value = views.diagonal(value, 0, first, second)
        labels = [x for axis, x in enumerate(labels) if axis not in (first, second)] + [repeated]
    return _Term(value, labels)


def _contract(left: _Term, right: _Term, needed: set[str]) -> _Term:
    left, right = left.summed_to(needed | {*right.labels}), right.summed_to(needed | {*left.labels})
    batch = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    outer, depth = (
        views.broadcast_shapes(left.extents(group), right.extents(group))
        for group in (batch, inner)
    )
    height, width = left.extents(rows), right.extents(columns)
    first = views.broadcast_to(left.arranged(batch, rows, inner), [*outer, *height, *depth])
    second = views.broadcast_to(right.arranged(batch, inner, columns), [*outer, *depth, *width])
    first = ops.reshape(first, [*outer, sizes.product(height), sizes.product(depth)])
    second = ops.reshape(second, [*outer, sizes.product(depth), sizes.product(width)])
    result = matmul(first, second) if inner else mul(first, second)
    return _Term(ops.reshape(result, [*outer, *height, *width]), [*batch, *rows, *columns])


def einsum(equation: str, operands: Sequence[ir.Value]) -> ir.Value:
    """Contracts the operands from left to right."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    inputs = given.split(",")
    well_formed = all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", x) for x in (*inputs, wanted))
    if not well_formed or len(inputs) != len(operands):
        raise CompileError(f"{equation!r} is not an equation for {len(operands)} operand(s)")
    terms = [_term(*pair) for pair in zip(inputs, operands, strict=True)]
    present = {label for term in terms for label in term.labels}
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    output = _labels(wanted, sum(not label.isalpha() for label in present))
    if not present.issuperset(output) or len(set(output)) < len(output):
        raise CompileError(f"the output of {equation!r} has a repeated or unknown label")
    result, *rest = terms
    while rest:
        term = rest.pop(0)
        result = _contract(result, term, {*output, *(x for later in rest for x in later.labels)})
    return result.summed_to(set(output)).arranged(output)


def grouped_matmul(rows: ir.Value, matrices: ir.Value, ends: ir.Value) -> ir.Value:
    """Multiplies each run of rows by a matrix of its own. Rows past the last end give zeros."""
    if (rank(rows), rank(matrices), rank(ends)) != (2, 3, 1):
        raise CompileError("only a matrix can be multiplied by a stack of matrices in groups")
    scope.require_equal(shape(ends)[0], shape(matrices)[0], "each matrix needs one offset")
    groups = ordering.searchsorted(ends, creation.positions(shape(rows)[0]), right=True)
    return ops.routed_matmul(rows, matrices, groups)
