"""Chooses 32-bit offsets for the kernels that provably need no more."""

from __future__ import annotations

from collections.abc import Sequence

from oarlock_compiler.targets.loops.attention import TiledScores
from oarlock_compiler.targets.loops.generics import Access, Generic
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.dtypes import I32, I64, DType
from oarlock_dialects.operations import attribute
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# Leaves room for a last tile or block that reaches past the end.
_LIMIT = 2**31 - 2**20


def choose_index_dtype(generics: Sequence[Generic]) -> DType:
    counts = [
        _magnitude(generic.count(loops), generic.ranges)
        for generic in generics
        for loops in (generic.parallel, generic.reduced)
    ]
    return _holding([*counts, *map(_largest_value, generics)])


def attention_index_dtype(attention: TiledScores, more: Sequence[Access] = ()) -> DType:
    """Nothing counts the scores, which may be too many for 32 bits."""
    accesses = [attention.query, attention.key, attention.value, attention.tiles, *more]
    computed = [size for access in accesses if access for size in _sizes_of(access)]
    computed += [attention.queries, attention.keys, attention.parts * attention.key_tiles]
    computed += [result.offset for result in attention.results.values()]
    own = [_magnitude(size, attention.ranges) for size in computed]
    return _holding([*own, *map(_largest_value, attention.terms.values())])


def _holding(values: Sequence[int]) -> DType:
    return I32 if max(values) < _LIMIT else I64


def _sizes_of(access: Access) -> list[Size]:
    return [access.offset, *access.guards, tensors.element_count(access.source)]


def _largest_value(generic: Generic) -> int:
    body, ranges = operations.ops_in(generic.body), generic.ranges
    computed = [attribute(op, "size")[0] for op in body if op.name == "oar.evaluate"]
    computed += [size for access in generic.accesses() for size in _sizes_of(access)]
    # Indices that come from data have been checked, so their terms are below their source's size.
    from_data = [tensors.element_count(op.operands[0]) for op in body if op.name == "oar.read"]
    margin = max((_magnitude(count, ranges) for count in from_data), default=0)
    return margin + max((_magnitude(size, ranges) for size in computed), default=0)


def _magnitude(size: Size, ranges: Ranges) -> int:
    """A bound on the absolute value of a size and of each step towards it."""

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
