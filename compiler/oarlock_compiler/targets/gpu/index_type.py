"""Chooses 32-bit offsets for the kernels that provably need no more."""

from __future__ import annotations

from collections.abc import Sequence

from oarlock_compiler.targets.loops.generics import Generic
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.dtypes import I32, I64, DType
from oarlock_dialects.operations import attribute
from oarlock_dialects.sizes import Size

# Leaves room for a last tile or block that reaches past the end.
_LIMIT = 2**31 - 2**20


def choose_index_dtype(generics: Sequence[Generic]) -> DType:
    return I32 if all(_largest_value(generic) < _LIMIT for generic in generics) else I64


def _largest_value(generic: Generic) -> int:
    body = operations.ops_in(generic.body)
    computed: list[Size] = [generic.count(generic.parallel), generic.count(generic.reduced)]
    computed += [attribute(op, "size")[0] for op in body if op.name == "oar.evaluate"]
    for access in generic.accesses():
        computed += [access.offset, *access.guards, tensors.element_count(access.source)]
    # Indices that come from data have been checked, so their terms are below their source's size.
    from_data = [tensors.element_count(op.operands[0]) for op in body if op.name == "oar.read"]
    margin = max((_magnitude(count, generic) for count in from_data), default=0)
    return margin + max(_magnitude(size, generic) for size in computed)


def _magnitude(size: Size, generic: Generic) -> int:
    """A bound on the absolute value of a size and of each step towards it."""
    ranges = generic.ranges

    def leaf(item: int | str) -> int:
        if isinstance(item, int):
            return abs(item)
        if item in ranges.extents:
            return max(ranges.interval(ranges.extents[item])[1] - 1, 1)
        return max(ranges.dimensions[item].maximum, 1) if item in ranges.dimensions else 1

    steps = [0]

    def combine(operator: str, left: int, right: int) -> int:
        steps.extend((left, right))
        if operator == "floordiv":
            return left
        return {"add": left + right, "mul": left * right}.get(operator, max(left, right))

    return max(sizes.fold(size, leaf, combine), *steps)
