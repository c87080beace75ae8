"""Products of matrices and tensors."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock.functions.creation import as_data
from oarlock.op_builders import arithmetic, products, scope, views
from oarlock.tensors import recording
from oarlock.tensors.keyword_aliases import with_aliases
from oarlock.tensors.tensor import Data, Tensor, TensorLike, apply
from oarlock_dialects import sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.tensors import rank, shape

_AxisPairs = int | Sequence[int | Sequence[int]]


def matmul(x: Data, y: Data, /) -> Tensor:
    return apply("matmul", products.matmul, x, y, tensor_count=2)


def einsum(subscripts: str, /, *operands: Data) -> Tensor:
    """The operands are contracted from left to right."""
    if not isinstance(subscripts, str):
        recording.refuse("einsum", "the first argument must be a string such as 'ij,jk->ik'")
    listed = list(map(as_data, operands))
    return apply("einsum", products.einsum, subscripts, listed, tensor_count=0)


def _tensordot(left: ir.Value, right: ir.Value, axes: _AxisPairs) -> ir.Value:
    if isinstance(axes, int) and 0 <= axes <= min(rank(left), rank(right)):
        axes = [range(-axes, 0), range(axes)]
    if not isinstance(axes, Sequence) or len(axes) != 2:
        raise CompileError(
            f"axes must be a pair, or a count that ranks {rank(left)} and {rank(right)} allow, "
            f"not {axes!r:.80}"
        )
    last, first = views.resolve_axes(axes[0], rank(left)), views.resolve_axes(axes[1], rank(right))
    summed = [shape(left)[axis] for axis in last], [shape(right)[axis] for axis in first]
    problem = "cannot sum axes of sizes {} with those of {}".format(
        *map(sizes.format_shape, summed)
    )
    if len(last) != len(first):
        raise CompileError(problem)
    for one, other in zip(*summed, strict=True):
        scope.require_equal(one, other, problem)
    left = views.move_axes(left, last, range(-len(last), 0))
    right = views.move_axes(right, first, range(len(first)))
    rows, columns = shape(left)[: rank(left) - len(last)], shape(right)[len(first) :]
    depth = sizes.product(summed[0])
    left = views.reshape(left, [sizes.product(rows), depth])
    right = views.reshape(right, [depth, sizes.product(columns)])
    product = products.matmul(left, right) if last else arithmetic.mul(left, right)
    return views.reshape(product, [*rows, *columns])


@with_aliases
def tensordot(x: Data, y: Data, /, axes: _AxisPairs = 2) -> Tensor:
    """Sums over the last `axes` axes of `x` and the first of `y`, or over a pair of lists."""
    return apply("tensordot", _tensordot, as_data(x), as_data(y), axes)


def dot(x: TensorLike, y: TensorLike, /) -> Tensor:
    """As in NumPy: over the last axis of `x`, and the last but one of `y` or its only one."""
    x, y = as_data(x), as_data(y)
    return apply("dot", _tensordot, x, y, (-1, max(y.ndim - 2, 0)) if x.ndim and y.ndim else 0)


def _outer(left: ir.Value, right: ir.Value) -> ir.Value:
    return arithmetic.mul(views.unsqueeze(views.flatten(left), 1), views.flatten(right))


def outer(x: Data, y: Data, /) -> Tensor:
    """Of the flattened tensors."""
    return apply("outer", _outer, as_data(x), as_data(y))
