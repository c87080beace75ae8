from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.generation import is_for_step_only
from oarlock_compiler.features.pipelining import PIPELINE
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.remarks import explain
from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.planning import PlanningPass
from oarlock_compiler.passes.sharding.projection import find_signature
from oarlock_dialects import dtypes, layouts, operations, ops, shardings, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import Axis
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.experts import ROUTED, has_factors
from oarlock_dialects.program import Program, input_attributes, input_entry
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.shardings import Annotation, Sharding
from oarlock_dialects.signatures import Blocks, Factor, Role, factors_in

# On the module: for mesh axes, the names of their strategies.
STRATEGIES = "oar.strategies"
# The strategy that `search-shardings` carries out.
AUTO = "auto"
# Those that split the batch, and what a training step keeps, with their stages.
_ZERO = {"zero1": 1, "zero2": 2, "zero3": 3}

# A tensor and one of its dimensions.
_Place = tuple[ir.Value, int]


@dataclass(frozen=True)
class ApplyStrategies(PlanningPass):
    """Writes the few annotations that each named strategy stands for.

    A strategy looks at the graph's structure, and at no name. It adds its axis to one dimension of
    a tensor and leaves the others open, so strategies compose. It never changes a dimension that
    the user has closed.
    """

    name = "apply-strategies"

    def run(self, program: Program) -> None:
        chosen = program.get(STRATEGIES, {})
        for axis in program.mesh():
            for name in chosen.get(axis.name, ()) if axis.size > 1 else ():
                if name in (AUTO, PIPELINE):
                    continue
                if name not in PRESETS:
                    raise CompileError(
                        f"unknown strategy {name!r}; choose from {', '.join(PRESETS)}"
                    )
                if name in _ZERO and not self.training:
                    raise CompileError(f"the strategy {name} needs an optimizer; use data")
                for function in program.entry_points():
                    places = list(dict.fromkeys(PRESETS[name](function)))
                    if not places and function == program.main():
                        raise CompileError(
                            f"the strategy {name} finds nothing to split in this model"
                        )
                    for value, dimension in places:
                        _add_axis(program, value, dimension, axis)
                    if function == program.main():
                        explain(program, self.name, _causes(name, axis, places))


def zero_stages(program: Program) -> dict[Axis, int]:
    chosen = program.get(STRATEGIES, {})
    stages = {a: [_ZERO[n] for n in chosen.get(a.name, ()) if n in _ZERO] for a in program.mesh()}
    return {axis: max(found) for axis, found in stages.items() if found and axis.size > 1}


def _causes(strategy: str, axis: Axis, places: Sequence[_Place]) -> list[tuple[str, str]]:
    told = f"the strategy {strategy} asks to split its dimension {{}} over {axis.name}"
    return [(annotating.name_of(value), told.format(dimension)) for value, dimension in places]


def _add_axis(program: Program, value: ir.Value, dimension: int, axis: Axis) -> None:
    rank = tensors.rank(value)
    old = annotating.annotation_of(value, program.mesh())
    old = old or Annotation(Sharding.replicated(rank), frozenset(range(rank)))
    if dimension in old.open and axis not in old.sharding.axes:
        axes = (*layouts.axes_of(old.sharding.dimensions[dimension]), axis)
        new = old.sharding.with_layout(
            dimension, layouts.evenly(tensors.shape(value)[dimension], axes)
        )
        annotating.note(value, shardings.to_attribute(Annotation(new, old.open)))


def _body(function: ir.Operation) -> list[ir.Operation]:
    return operations.ops_in(operations.body(function))


def _inputs(function: ir.Operation) -> list[ir.Value]:
    pairs = zip(input_attributes(function), operations.body(function).arguments, strict=True)
    is_step = any(op.name == "oar.append" for op in _body(function))
    return [
        value
        for entry, value in pairs
        if tensors.rank(value) and not (is_step and is_for_step_only(entry["oar.name"]))
    ]


def _data(function: ir.Operation) -> list[_Place]:
    """The first dimension of the first input, and of those that share it."""
    inputs = _inputs(function)
    return [(v, 0) for v in inputs if tensors.shape(v)[0] == tensors.shape(inputs[0])[0]]


def _sequence(function: ir.Operation) -> list[_Place]:
    """The second dimension of the inputs that have a batch, but not of a mask."""
    return [
        (value, 1)
        for value, _ in _data(function)
        if tensors.rank(value) in (2, 3) and "oar.default" not in input_entry(value)
    ]


def _spatial(function: ir.Operation) -> list[_Place]:
    """The last dimension of the images."""
    images = (value for value in _inputs(function) if dtypes.is_float(tensors.dtype(value)))
    return [(value, tensors.rank(value) - 1) for value in images if tensors.rank(value) > 2]


def _ulysses(function: ir.Operation) -> Iterator[_Place]:
    """The sequence, but inside attention the heads."""
    attentions = [op for op in _body(function) if op.name == "oar.attention"]
    for op in attentions:
        for position, factor in enumerate(list(op.operands)[:3]):
            rank = tensors.rank(factor)
            if rank > 2:
                if not producer(factor, "oar.shard"):
                    with ir.InsertionPoint(op), op.location:
                        op.operands[position] = ops.shard(factor, shardings.spell([None] * rank))
                yield op.operands[position], rank - 3
    yield from _sequence(function) if attentions else ()


def _stored(place: _Place) -> _Place | None:
    """The dimension of a weight that a constant's dimension comes from."""
    value, dimension = place
    while (op := producer(value)) and op.name != "oar.weight":
        if (found := find_signature(op)) is None:
            return None
        factors = set(factors_in(found.tensors[-1][dimension]))
        sources = (
            (math.prod(operand.type.shape), operand, number)
            for operand, dimensions in zip(op.operands, found.tensors, strict=False)
            for number, each in enumerate(dimensions)
            if not isinstance(each, Blocks) and not factors.isdisjoint(factors_in(each))
        )
        if (largest := max(sources, key=lambda source: source[0], default=None)) is None:
            return None
        _, value, dimension = largest
    return (value, dimension) if op else None


def _tensor(function: ir.Operation) -> Iterator[_Place]:
    """The columns of each matrix whose products can stay split until the next matrices."""
    constants, by_rows = find_constants(function), set[ir.Value]()
    for op in _body(function):
        is_layer = has_factors(op) and op.operands[1] in constants
        if is_layer and op.result not in constants and op.result not in by_rows:
            columns = _stored((op.operands[1], tensors.rank(op.operands[1]) - 1))
            consumers = _consumers((op.result, tensors.rank(op.result) - 1), constants)
            if columns and consumers:
                by_rows |= consumers
                yield columns


def _consumers(start: _Place, constants: set[ir.Value]) -> set[ir.Value]:
    """The layers that sum over a dimension, or none if anything else needs all of it."""
    found, seen, pending = set(), {start}, [start]
    while pending:
        value, dimension = pending.pop()
        for use in value.uses:
            op = use.owner.operation
            if (signature := find_signature(op)) is None:
                return set()
            factors = factors_in(signature.tensors[use.operand_number][dimension])
            factor = _major(factors)
            if factor is None or factor.role in (Role.DECOMPOSED, Role.KEYS):
                return set()
            if has_factors(op) and factor.role == Role.REDUCED:
                found |= {op.result} if op.operands[1] in constants else set()
            for number, each in enumerate(signature.tensors[-1]):
                if factor in factors_in(each) and (op.result, number) not in seen:
                    seen.add((op.result, number))
                    pending.append((op.result, number))
    return found


def _major(factors: tuple[Factor, ...]) -> Factor | None:
    return next((factor for factor in factors if factor.role != Role.WHOLE), None)


def _vocabulary(function: ir.Operation) -> Iterator[_Place]:
    """The rows of the largest embedding, and of a head of that size."""
    constants = find_constants(function)
    body = [op for op in _body(function) if op.results and op.result not in constants]
    gathers = [op for op in body if op.name == "oar.gather" and op.operands[0] in constants]
    tables = [
        op.operands[0]
        for op in gathers
        if attribute(op, "axes")[0] == -1 and tensors.rank(op.operands[0]) == 2
    ]
    if not tables:
        return
    size = max(tensors.shape(table)[0] for table in tables)  # type: ignore[type-var]
    places = [(table, 0) for table in tables if tensors.shape(table)[0] == size]
    layers = [op for op in body if kind_of(op) == Kind.CONTRACTION and op.operands[1] in constants]
    if layers and tensors.shape(layers[-1].result)[-1] == size:
        places.append((layers[-1].operands[1], tensors.rank(layers[-1].operands[1]) - 1))
    yield from filter(None, map(_stored, places))


def _expert(function: ir.Operation) -> Iterator[_Place]:
    """The first dimension of each stack of experts. Propagation then splits the tokens."""
    constants = find_constants(function)
    stacks = (op.operands[1] for op in _body(function) if op.name == ROUTED)
    yield from filter(None, (_stored((stack, 0)) for stack in stacks if stack in constants))


PRESETS: Mapping[str, Callable[[ir.Operation], Iterable[_Place]]] = {
    "data": _data,
    **dict.fromkeys(_ZERO, _data),
    "tensor": _tensor,
    "vocabulary": _vocabulary,
    "sequence": _sequence,
    "ring": _sequence,
    "ulysses": _ulysses,
    "expert": _expert,
    "spatial": _spatial,
}
