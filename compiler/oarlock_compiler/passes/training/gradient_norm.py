"""The norm of all gradients together."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

from oarlock_compiler.passes.training.placement import place
from oarlock_dialects import tensors
from oarlock_dialects.dtypes import F32, F64
from oarlock_dialects.formulas import Term
from oarlock_dialects.mesh import Axes
from oarlock_dialects.shardings import Sharding


def joint_norm(gradients: Iterable[tuple[Term, Sharding]], mesh: Axes) -> Term:
    """Gradients that are split over the same axes share one all-reduce."""
    totals: dict[tuple[Axes, bool], Term] = {}
    for gradient, sharding in gradients:
        axes = tuple(axis for axis in mesh if axis in sharding.axes)
        pending, key = Sharding((), axes), (axes, tensors.dtype(gradient.value) == F64)
        with gradient.value.location:
            total = Term(place(_sum_of_squares(gradient, sharding).value, pending))
        totals[key] = Term(place((totals[key] + total).value, pending)) if key in totals else total
    kind = F64 if any(is_double for _, is_double in totals) else F32
    whole = functools.reduce(operator.add, (total.cast(kind) for total in totals.values()))
    return whole.apply("sqrt").cast(F32)


def _sum_of_squares(tensor: Term, sharding: Sharding) -> Term:
    """In two steps, so that threads share the first."""
    squares = tensor * tensor
    whole = [axis for axis, layout in enumerate(sharding.dimensions) if not layout]
    if inner := whole[not sharding.axes :]:
        squares = squares.sum(inner)
    rest = range(tensors.rank(squares.value))
    return squares.sum(rest) if rest else squares
