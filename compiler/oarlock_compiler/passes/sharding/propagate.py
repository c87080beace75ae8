from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.projection import find_signature, from_factors, onto_factors
from oarlock_compiler.passes.sharding.provenance import Provenance, is_trained
from oarlock_dialects import layouts, operations, shardings, sizes, tensors
from oarlock_dialects.layouts import Layout, axes_of
from oarlock_dialects.mesh import MICRO_BATCH, Axes, Axis
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES, Kind, kind_of
from oarlock_dialects.shardings import Annotation, Sharding
from oarlock_dialects.signatures import Blocks, Dimension, Factor, Role, Signature, factors_in
from oarlock_dialects.sizes import Size

# On the module: the sharding of each input and weight that is split, and where it came from.
SHARDINGS = "oar.shardings"

# The user's annotations take effect in this order, so that an earlier one wins a conflict.
_WEIGHTS, _INPUTS, _CONSTRAINTS = range(3)
# A prime, so that two layouts of a dynamic size seldom give a device equal shares.
_ANY_SIZE = 1009
# A share is rounded up to whole blocks if it grows by less than this, or else to the shortest run
# that is worth a scale.
_LEAST_GROWTH, _SHORTEST_RUN = 1 / 32, 16


@dataclass(frozen=True)
class PropagateShardings(Pass):
    """Gives every tensor a sharding, from the few that have one. It names no op.

    A step projects an op's tensors onto the factors of its signature, takes each factor's longest
    layout, and extends the tensors. Steps run in both directions to a fixed point, those of ops
    that reduce nothing first. They only add axes, or move the boundaries between shares to where an
    op can use them, as between heads. Weights' annotations spread first, then inputs', and then
    constraints. Last, an axis that splits only experts splits their tokens too.
    """

    name = "propagate-shardings"

    def run(self, program: Program) -> None:
        if mesh := program.mesh():
            graph = Graph(program.entry_points(), mesh)
            graph.settle()
            graph.find_pending()
            graph.record()
            program.set(SHARDINGS, _listing(program))


@dataclass(eq=False)
class _Tensor:
    values: list[ir.Value]
    sharding: Sharding
    open: frozenset[int]
    # When it starts to take part.
    turn: int = _WEIGHTS
    is_given: bool = False
    is_constant: bool = False
    # It is a weight with an annotation, or the same elements in another form.
    is_pinned: bool = False
    # It can be had in any sharding, so what one user wants of it says nothing to the others.
    ignores_users: bool = False
    origins: dict[Axis, str] = field(default_factory=dict)
    # The dimensions that some user needs whole.
    awkward: set[int] = field(default_factory=set)
    steps: list[_Step] = field(default_factory=list)
    count: int = 0


@dataclass(eq=False)
class _Step:
    op: ir.Operation
    signature: Signature
    tensors: list[_Tensor]
    awkward: frozenset[Factor] = frozenset()

    @property
    def reduces(self) -> bool:
        return any(f.role in (Role.REDUCED, Role.KEYS) for f in self.signature.factors)


class Graph:
    """The entry points share their weights, so that each is stored in one sharding."""

    def __init__(
        self, functions: list[ir.Operation], mesh: Axes, kinds: Mapping[ir.Value, int] | None = None
    ) -> None:
        """Values of one kind share a tensor too, which folds repeated layers into one."""
        self._mesh, self._kinds = mesh, kinds
        self._tensors: dict[Hashable, _Tensor] = {}
        self._steps: list[_Step] = []
        folded: set[tuple[_Tensor, ...]] = set()
        for function in functions:
            provenance, body = Provenance(function), operations.body(function)
            for op in (op for op in operations.ops_in(body) if op.results):
                members = [self._tensor(v, provenance) for v in (*op.operands, op.result)]
                if (kinds is None or tuple(members) not in folded) and (
                    found := find_signature(op)
                ):
                    folded.add(tuple(members))
                    self._steps.append(_Step(op, found, members))
                    for tensor in members:
                        tensor.steps.append(self._steps[-1])
        for step in reversed(self._steps):
            _mark_awkward(step)

    def _tensor(self, value: ir.Value, provenance: Provenance) -> _Tensor:
        weight = producer(value, "oar.weight")
        key = self._kinds[value] if self._kinds else attribute(weight, "name") if weight else value
        if key not in self._tensors:
            rank = tensors.rank(value)
            tensor = _Tensor([], Sharding.replicated(rank), frozenset(range(rank)))
            tensor.count = _typical(tensors.element_count(value))
            tensor.is_constant = provenance.is_weight(value)
            tensor.is_pinned = tensor.is_constant and value in provenance.pinned
            tensor.ignores_users = provenance.is_free(value) and not tensor.is_constant
            if annotating.is_given(value) and (
                given := annotating.annotation_of(value, self._mesh)
            ):
                tensor.sharding, tensor.open, tensor.is_given = given.sharding, given.open, True
                tensor.origins = dict.fromkeys(given.sharding.axes, annotating.name_of(value))
                tensor.turn = _turn_of(value)
            self._tensors[key] = tensor
        if value not in self._tensors[key].values:
            self._tensors[key].values.append(value)
        return self._tensors[key]

    def settle(self) -> None:
        # What a user wants of a closed weight's transpose must not split the weight after all.
        for *operands, result in (step.tensors for step in self._steps):
            weights = [tensor for tensor in operands if tensor.is_pinned]
            if result.is_pinned and weights:
                result.ignores_users = all(w.ignores_users or not w.open for w in weights)
        for turn in (_WEIGHTS, _INPUTS, _CONSTRAINTS):
            self.spread(turn)
        self.spread(_CONSTRAINTS, self.split_rows_like_experts())

    def trial(self, added: Mapping[ir.Value, Sharding]) -> Callable[[ir.Value], Sharding]:
        """What some more annotations would lead to, in a folded graph. It changes nothing."""
        kinds = self._kinds or {}
        before = [(tensor, dict(vars(tensor))) for tensor in self._tensors.values()]
        for value, sharding in added.items():
            tensor = self._tensors[kinds[value]]
            tensor.sharding, tensor.open, tensor.is_given = sharding, frozenset(), True
            tensor.turn, tensor.origins = _turn_of(value), dict.fromkeys(sharding.axes, "")
        self.settle()
        found = {key: tensor.sharding for key, tensor in self._tensors.items()}
        for tensor, fields in before:
            vars(tensor).update(fields)
        return lambda value: found.get(kinds[value]) or Sharding.replicated(tensors.rank(value))

    def spread(self, turn: int, changed: list[_Tensor] | None = None) -> None:
        """From the annotations of that turn, unless other tensors have `changed`."""
        queues: tuple[deque[_Step], deque[_Step]] = (deque(), deque())
        waiting: set[_Step] = set()

        def wake(tensor: _Tensor) -> None:
            for step in tensor.steps:
                if step not in waiting:
                    waiting.add(step)
                    queues[step.reduces].append(step)

        given = [t for t in self._tensors.values() if t.is_given and t.turn == turn]
        for tensor in given if changed is None else changed:
            wake(tensor)
        while waiting:
            step = (queues[0] or queues[1]).popleft()
            waiting.remove(step)
            for tensor in _take_step(step, turn):
                wake(tensor)

    def split_rows_like_experts(self) -> list[_Tensor]:
        """Along an axis that splits only weights, every device would repeat all the other work."""
        busy = {a for t in self._tensors.values() if not t.is_constant for a in t.sharding.axes}
        changed = []
        for step in (step for step in self._steps if step.signature.dispatch):
            experts, result = step.tensors[1], step.tensors[-1]
            idle = [a for a in axes_of(experts.sharding.dimensions[0]) if a not in busy]
            count = tensors.shape(step.op.result)[0]
            first, *rest = result.sharding.dimensions[0] or (layouts.whole(count),)
            if idle and 0 in result.open:
                runs = (*layouts.evenly(first.size, (*first.axes, *idle)), *rest)
                result.sharding = result.sharding.with_layout(0, layouts.join(runs))
                result.origins = experts.origins | result.origins
                changed.append(result)
        return changed

    def find_pending(self) -> None:
        for step in self._steps:
            *operands, result = step.tensors
            if result.is_given or result.ignores_users:
                continue
            pending: dict[Axis, str] = {}
            for tensor, dimensions in zip(operands, step.signature.tensors, strict=False):
                for factor, layout in _project(step, tensor, dimensions).items():
                    if factor.role == Role.REDUCED:
                        pending |= dict.fromkeys(axes_of(layout), factor.combiner)
                        result.origins = tensor.origins | result.origins
            if _keeps_pending(step):
                pending = dict.fromkeys(operands[0].sharding.pending, operands[0].sharding.combiner)
                result.origins = operands[0].origins | result.origins
            elif not pending and (term := _weighted_term(step)):
                pending = dict.fromkeys(term.sharding.pending, "sum")
                result.origins = term.origins | result.origins
            axes = tuple(a for a in self._mesh if a in pending and a not in result.sharding.axes)
            if axes:
                result.sharding = replace(result.sharding, pending=axes, combiner=pending[axes[0]])

    def record(self) -> None:
        for tensor in self._tensors.values():
            axes = (*tensor.sharding.axes, *tensor.sharding.pending)
            origin = "; ".join(
                f"{a.name} from {tensor.origins[a]}" for a in axes if a in tensor.origins
            )
            for value in tensor.values if axes or tensor.is_given else ():
                spelled = shardings.to_attribute(Annotation(tensor.sharding))
                annotating.note(value, spelled, None if tensor.is_given else origin)


def _turn_of(value: ir.Value) -> int:
    if producer(value, "oar.weight") or is_trained(producer(value)):
        return _WEIGHTS
    return _INPUTS if producer(value) is None or producer(value, "oar.state") else _CONSTRAINTS


def _mark_awkward(step: _Step) -> None:
    *operands, result = step.signature.tensors
    blocked = (factors_in(result[number]) for number in step.tensors[-1].awkward)
    inherited = {factor for factors in blocked for factor in factors}
    is_view = kind_of(step.op) == Kind.VIEW
    step.awkward = frozenset(inherited if is_view else ())
    for tensor, dimensions in zip(step.tensors, operands, strict=False):
        for number, dimension in enumerate(dimensions):
            if all(f.role == Role.WHOLE or f in step.awkward for f in factors_in(dimension)):
                tensor.awkward.add(number)


def _keeps_pending(step: _Step) -> bool:
    operands, rules = step.tensors[:-1], RULES.get(step.op.name)
    kinds = {(tensor.sharding.pending, tensor.sharding.combiner) for tensor in operands}
    if rules is None or len(kinds) != 1 or any(len(tensor.steps) > 2 for tensor in operands):
        return False
    ((pending, combiner),) = kinds
    return bool(pending) and (rules.kind == Kind.VIEW or (rules.is_additive and combiner == "sum"))


def _weighted_term(step: _Step) -> _Tensor | None:
    """The pending operand of a weighted sum, whose result is cheaper to reduce."""
    terms = [tensor for tensor in step.tensors[:-1] if tensor.sharding.pending]
    last = step if step.reduces else step.tensors[-1].steps[-1]
    if len(terms) != 1 or terms[0].sharding.combiner != "sum" or not last.reduces:
        return None
    is_linear = all(s.op.name in RULES and RULES[s.op.name].is_linear(s.op) for s in (step, last))
    has_one_use = len(terms[0].steps) <= 2 and (step is last or len(step.tensors[-1].steps) == 2)
    source = terms[0].values[0]
    while (view := producer(source)) and kind_of(view) == Kind.VIEW:
        source = view.operands[0]
    is_cheaper = _typical(tensors.element_count(source)) > last.tensors[-1].count
    is_wide = tensors.dtype(source).itemsize > 1
    return terms[0] if is_linear and has_one_use and is_cheaper and is_wide else None


def _project(
    step: _Step, tensor: _Tensor, dimensions: tuple[Dimension, ...]
) -> dict[Factor, Layout]:
    found: dict[Factor, Layout] = {}
    for dimension, layout in zip(dimensions, tensor.sharding.dimensions, strict=True):
        found |= onto_factors(dimension, layout, step.awkward)
    return found


def _take_step(step: _Step, turn: int) -> list[_Tensor]:
    """Returns the tensors that have changed."""
    members = list(zip(step.tensors, step.signature.tensors, strict=True))
    chosen: dict[Factor, Layout] = {}
    origins: dict[Axis, str] = {}
    for tensor, dimensions in sorted(members, key=lambda m: (not m[0].is_given, -m[0].count)):
        if tensor.turn <= turn:
            origins = tensor.origins | origins
            for factor, layout in _project(step, tensor, dimensions).items():
                if _improves(layout, chosen.get(factor, ())):
                    chosen[factor] = layout
    _suit_the_op(step.signature, chosen)

    changed = []
    for number, (tensor, dimensions) in enumerate(members):
        is_operand = number < len(members) - 1
        may_grow = not (tensor.ignores_users and is_operand)
        if tensor.turn <= turn and _extend(step, tensor, dimensions, chosen, may_grow):
            tensor.origins = {a: origins[a] for a in tensor.sharding.axes} | tensor.origins
            changed.append(tensor)
    return changed


def _extend(
    step: _Step,
    tensor: _Tensor,
    dimensions: tuple[Dimension, ...],
    chosen: dict[Factor, Layout],
    may_grow: bool,
) -> bool:
    before, shape = tensor.sharding, tensors.shape(tensor.values[0])
    places = {f: number for number, each in enumerate(dimensions) for f in factors_in(each)}
    for factor, layout in chosen.items():
        if (number := places.get(factor)) is None:
            continue
        old = tensor.sharding.dimensions[number]
        own = onto_factors(dimensions[number], old, step.awkward)
        new = from_factors(dimensions[number], own | {factor: layout}, shape[number])
        if not new or not _improves(new, old) or len(set(axes_of(new))) < len(axes_of(new)):
            continue
        added = set(axes_of(new)) - set(axes_of(old))
        # The user's constraints know nothing of micro-batches.
        is_unsaid = not tensor.is_constant and {axis.name for axis in added} == {MICRO_BATCH}
        is_open = may_grow and (number in tensor.open or is_unsaid)
        if not added or (
            is_open and added.isdisjoint(tensor.sharding.axes + tensor.sharding.pending)
        ):
            tensor.sharding = tensor.sharding.with_layout(number, new)
    return tensor.sharding != before


def _improves(new: Layout, old: Layout) -> bool:
    """By more axes, or by boundaries that some op has asked for. No chain of these is endless."""
    if new == old or not set(axes_of(new)) >= set(axes_of(old)):
        return False
    if len(axes_of(new)) > len(axes_of(old)):
        return True
    return axes_of(new) == axes_of(old) and _structure(new) > _structure(old)


def _structure(layout: Layout) -> tuple[bool, int, int]:
    share = _typical(layouts.local_size(layout, 1))
    return any(run.folded for run in layout), len(layout), share


def _typical(size: Size) -> int:
    return sizes.evaluate(size, dict.fromkeys(sizes.names(size), _ANY_SIZE))


def _suit_the_op(found: Signature, chosen: dict[Factor, Layout]) -> None:
    if found.ring and found.is_triangle:
        queries, keys = (axes_of(chosen.get(factor, ())) for factor in found.ring)
        if queries and queries == keys:
            chosen |= {f: layouts.evenly(f.size, queries, folded=True) for f in found.ring}
    for dimension in (each for tensor in found.tensors for each in tensor):
        if isinstance(dimension, Blocks) and len(layout := chosen.get(dimension.factor, ())) == 1:
            (run,) = layout
            if isinstance(run.chunk, int) and run.chunk > 8 * _SHORTEST_RUN:
                spare = -run.chunk % dimension.extent
                if spare > run.chunk * _LEAST_GROWTH:
                    spare = -run.chunk % math.gcd(dimension.extent, _SHORTEST_RUN)
                chosen[dimension.factor] = (replace(run, chunk=run.chunk + spare),)


def _listing(program: Program) -> list[dict[str, object]]:
    entries: list[dict[str, object]] = []
    for value in dict.fromkeys(annotating.named_tensors(program).values()):
        found = annotating.annotation_of(value, program.mesh())
        if found and found.sharding.axes:
            axes = [[axis.name for axis in axes_of(each)] for each in found.sharding.dimensions]
            name, origin = annotating.name_of(value), annotating.origin_of(value)
            entries.append({"name": name, "axes": axes, "origin": origin})
    return entries
