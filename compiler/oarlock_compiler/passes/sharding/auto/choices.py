"""The ways in which one mesh axis may split a node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.auto.places import Place, parts_of, place_of
from oarlock_compiler.passes.sharding.auto.problem import Node
from oarlock_dialects import tensors
from oarlock_dialects.layouts import axes_of
from oarlock_dialects.mesh import Axes, Axis
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.signatures import Factor, Role


@dataclass(frozen=True, eq=False)
class Choice:
    # None if every device along the axis does all of the work.
    factor: Factor | None
    part: str
    # Where the axis splits each operand, and then the result.
    places: tuple[Place | None, ...]
    # Whether it splits a ring's keys too, or the experts to which rows are sent.
    travels: bool = False

    @property
    def is_pending(self) -> bool:
        return self.factor is not None and self.factor.role == Role.REDUCED


def unsplit(node: Node) -> Choice:
    return Choice(None, "", (None,) * len(node.tensors))


def free_choices(node: Node, axis: Axis, mesh: Axes) -> list[Choice]:
    """Those that the annotation of its result, if it has one, allows."""
    value, listed = node.tensors[-1], _all_choices(node)
    given = annotating.annotation_of(value, mesh) if annotating.is_given(value) else None
    if given and (wanted := dimension_of(axis, given.sharding)) is not None:
        return [c for c in listed if _dimension(c.places[-1]) == wanted] or listed[:1]
    return [
        choice
        for choice in listed
        if (
            choice.factor is None
            or node.call.evaluate(parts_of(choice.factor.size)[choice.part]) > 1
        )
        and (
            given is None or choice.places[-1] is None or choice.places[-1].dimension in given.open
        )
    ]


def propagated_choices(
    node: Node, axis: Axis, sharding_of: Callable[[ir.Value], Sharding]
) -> list[Choice]:
    """For an axis that is the user's: those that agree best with what propagation makes of it."""
    found = [dimension_of(axis, sharding_of(value)) for value in node.tensors]

    def agreement(choice: Choice) -> tuple[bool, int]:
        agrees = [
            _dimension(place) == each for place, each in zip(choice.places, found, strict=True)
        ]
        return agrees[-1], sum(agrees)

    listed = _all_choices(node)
    best = max(map(agreement, listed))
    return [choice for choice in listed if agreement(choice) == best]


def dimension_of(axis: Axis, sharding: Sharding) -> int | None:
    return next((n for n, each in enumerate(sharding.dimensions) if axis in axes_of(each)), None)


def _dimension(place: Place | None) -> int | None:
    return place.dimension if place else None


def _all_choices(node: Node) -> list[Choice]:
    found, listed = node.signature, [unsplit(node)]

    def places(factor: Factor, part: str) -> tuple[Place | None, ...]:
        pairs = zip(found.tensors, map(tensors.shape, node.tensors), strict=True)
        return tuple(place_of(factor, part, tensor, shape) for tensor, shape in pairs)

    for factor in (f for f in found.factors if f.role in (Role.PARALLEL, Role.REDUCED)):
        for part in parts_of(factor.size):
            own = places(factor, part)
            leader, partner = found.ring or found.dispatch or (None, None)
            partner_parts = list(parts_of(partner.size)) if partner and factor is leader else []
            is_ring = bool(found.ring) and part in partner_parts
            if not is_ring:
                listed.append(Choice(factor, part, own))
            if partner and (is_ring or (found.dispatch and partner_parts)):
                other = places(partner, part if is_ring else partner_parts[0])
                both = tuple(a or b for a, b in zip(own, other, strict=True))
                listed.append(Choice(factor, part, both, travels=True))
    return listed
