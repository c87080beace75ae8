"""Between the layouts of an op's tensors and those of its factors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from mlir import ir

from oarlock_dialects import layouts, tensors
from oarlock_dialects.layouts import Layout
from oarlock_dialects.rules import RULES, signature_of
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.signatures import (
    Blocks,
    Dimension,
    Factor,
    Role,
    Signature,
    Window,
    factors_for,
    signature,
    unsplit,
)
from oarlock_dialects.sizes import Size

# The layouts of the factors that are split.
Assignment = Mapping[Factor, Layout]


def find_signature(op: ir.Operation) -> Signature | None:
    """None for an op whose tensors' shardings have no bearing on each other."""
    if op.name == "oar.append":
        cache = factors_for(op.result, [0])
        return signature(cache, [unsplit(tensors.shape(op.operands[1])[0]), *cache[1:]], cache)
    return signature_of(op) if op.name in RULES else None


def onto_factors(
    dimension: Dimension, layout: Layout, awkward: Collection[Factor] = ()
) -> dict[Factor, Layout]:
    """Axes that fall on a factor which is whole or `awkward` move to the next, if that is free."""
    if not layout or isinstance(dimension, Blocks):
        return {}
    if isinstance(dimension, Window):
        return {dimension.factor: layouts.evenly(dimension.factor.size, layouts.axes_of(layout))}
    parts = list(layouts.factorize(layout, tuple(factor.size for factor in dimension)))
    is_apt = [f.role != Role.WHOLE and f not in awkward for f in dimension]
    for number, part in enumerate(parts):
        later = (n for n in range(number + 1, len(parts)) if is_apt[n] and not parts[n])
        if part and not is_apt[number] and (heir := next(later, None)) is not None:
            parts[number] = ()
            parts[heir] = layouts.evenly(dimension[heir].size, layouts.axes_of(part))
    pairs = zip(dimension, parts, strict=True)
    return {factor: part for factor, part in pairs if part and factor.role != Role.WHOLE}


def from_factors(dimension: Dimension, assignment: Assignment, size: Size) -> Layout | None:
    """None if the dimension counts blocks, and the shares would cut them."""
    if isinstance(dimension, Blocks):
        return layouts.in_blocks(assignment.get(dimension.factor, ()), dimension.extent)
    if isinstance(dimension, Window):
        return layouts.evenly(size, layouts.axes_of(assignment.get(dimension.factor, ())))
    parts = [assignment.get(factor, ()) for factor in dimension]
    return layouts.product(parts, [factor.size for factor in dimension]) if any(parts) else ()


def sharding_from(
    dimensions: Sequence[Dimension], assignment: Assignment, value: ir.Value
) -> Sharding:
    pairs = zip(dimensions, tensors.shape(value), strict=True)
    return Sharding(tuple(from_factors(each, assignment, size) or () for each, size in pairs))


def cut_blocks(found: Signature, assignment: Assignment) -> list[Blocks]:
    counts = (d for tensor in found.tensors for d in tensor if isinstance(d, Blocks))
    return [blocks for blocks in counts if from_factors(blocks, assignment, 0) is None]
