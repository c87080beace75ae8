"""A program as the search sees it: a node for each op, and one for all of its repeats.

Views and work on constants or masks are no nodes, since partitioning builds them for each user.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mlir import ir

from oarlock_compiler.features.parameters import stored_ops
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.auto.footprints import Footprints, Work, weight_bytes
from oarlock_compiler.passes.sharding.auto.goal import Call, calls_of
from oarlock_compiler.passes.sharding.auto.names import Repeats, local_names
from oarlock_compiler.passes.sharding.auto.places import (
    Place,
    Units,
    factor_at,
    place_of,
    places_in,
)
from oarlock_compiler.passes.sharding.projection import find_signature
from oarlock_compiler.passes.sharding.provenance import Provenance
from oarlock_compiler.passes.sharding.strategies import zero_stages
from oarlock_dialects import dtypes, operations, shardings, tensors
from oarlock_dialects.locations import Source
from oarlock_dialects.mesh import device_count
from oarlock_dialects.operations import producer
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.signatures import Signature, factors_for, signature

# The kinds of the views between a tensor and its user, the user's operand first, each with the
# number of the operand that leads on.
Path = tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Node:
    """An op, a matrix, or an input that the user has annotated."""

    kind: int
    call: Call
    signature: Signature
    # The operands and the result of the first repeat, and the results of all.
    tensors: list[ir.Value]
    values: list[ir.Value] = field(default_factory=list)
    work: Work | None = None
    is_matrix: bool = False
    # Of all repeats: what stays in memory between calls.
    resident_bytes: int = 0
    # The operand that is a matrix, if one is.
    matrix: int | None = None


@dataclass(frozen=True)
class Use:
    # None if the tensor is needed whole.
    node: Node | None
    operand: int
    path: Path


@dataclass(frozen=True)
class Flow:
    """A node's result and all of its users, which share the work of resharding it."""

    source: Node
    uses: tuple[Use, ...]


class Problem:
    def __init__(self, program: Program) -> None:
        """Gives each matrix that has no annotation an open one, as a plan will annotate it."""
        calls, step = calls_of(program), Training.of(program)
        self.trains = step is not None
        # How many tensors of a weight's size a device keeps for each weight.
        self._copies = 1.0 if step is None else _training_copies(step, program)
        constants = [find_constants(call.function) for call in calls]
        readers = dict(_matrix_readers(calls[0], constants[0]))
        self._matrices = {annotating.name_of(weight) for weight in readers.values()}
        layers = (Source.of(op.location).layer for op in readers)
        self.repeats = Repeats([*self._matrices, *(f"{layer}.weight" for layer in layers)])
        for call in calls:
            for name, op in stored_ops(call.function).items():
                if name in self._matrices and not annotating.is_given(op.result):
                    annotating.note(op.result, shardings.spell([None] * tensors.rank(op.result)))

        # Values have the same kind if they are repeats of each other.
        self.kinds: dict[ir.Value, int] = {}
        self.names: dict[ir.Value, str] = {}
        self.nodes: dict[int, Node] = {}
        self.flows: Counter[Flow] = Counter()
        # The results that are in memory together, each node with the number of its repeats.
        self.live_sets: dict[tuple[tuple[Node, int], ...], None] = {}
        self.input_uses: dict[ir.Value, list[Use]] = {}
        self.units = Units()
        # What no choice changes.
        self.fixed_bytes = 0
        self._numbers: dict[Hashable, int] = {}
        self._signatures: dict[int, tuple[Signature, list[ir.Value]] | None] = {}
        for call, own in zip(calls, constants, strict=True):
            self._add(call, own, is_main=call is calls[0])

    @property
    def delivered(self) -> list[Node]:
        """Those whose results are needed whole, as outputs are."""
        whole = (flow for flow in self.flows if any(use.node is None for use in flow.uses))
        return list(dict.fromkeys(flow.source for flow in whole))

    def folds(self) -> dict[ir.Value, int]:
        """Like `kinds`, but the first and the last repeat stand apart from those between.

        Propagation then has to pass through a layer, as it does in the whole graph.
        """
        first: dict[int, str] = {}
        last: dict[int, str] = {}
        for value, kind in self.kinds.items():
            first.setdefault(kind, self.names[value])
            last[kind] = self.names[value]
        return {
            value: 4 * kind
            + 2 * (self.names[value] == first[kind])
            + (self.names[value] == last[kind])
            for value, kind in self.kinds.items()
        }

    def follow(self, place: Place | None, path: Path) -> Place | None:
        """From a place in a user's operand to that in the tensor behind it."""
        for kind, number in path:
            entry = self._signatures[kind]
            factor = factor_at(place, entry[0].tensors[-1]) if place and entry else None
            if not (place and entry and factor):
                return None
            found, values = entry
            place = place_of(
                factor, place.part, found.tensors[number], tensors.shape(values[number])
            )
        return place

    def _add(self, call: Call, constants: Collection[ir.Value], is_main: bool) -> None:
        body = operations.body(call.function)
        provenance, footprints = Provenance(call.function), Footprints(call, constants)
        self._classify(call.function)
        matrices, caches = {op for op, _ in _matrix_readers(call, constants)}, footprints.caches()
        uses: dict[ir.Value, list[Use]] = {}
        held: dict[ir.Value, int] = {}
        for value in body.arguments:
            if value in provenance.pinned:
                self._node(value, call, uses)
        for op in operations.ops_in(body):
            node = None
            if op.name == "oar.weight" and annotating.name_of(op.result) in self._matrices:
                self._node(op.result, call, uses).is_matrix = True
            elif kind_of(op) == Kind.STORED and is_main:
                self.fixed_bytes += int(call.byte_count(op.result) * self._copies)
            if op.results:
                if (
                    _is_passed_over(op.result, provenance)
                    or not self._signatures[self.kinds[op.result]]
                ):
                    continue
                node = self._node(op.result, call, uses)
                node.work = node.work or footprints.work(op)
                node.resident_bytes += caches.get(op.result, 0)
                node.matrix = _matrix_operand(op, constants) if op in matrices else None
            for number, operand in enumerate(op.operands):
                is_matrix = op in matrices and number == _matrix_operand(op, constants)
                if operand in constants and not is_matrix:
                    continue
                source, path = self._trace(operand, provenance)
                if source in provenance.given_whole and source not in uses:
                    self.input_uses.setdefault(source, []).append(Use(node, number, path))
                elif source in uses and (is_matrix or operand not in provenance.derived):
                    uses[source].append(Use(node, number, path))
                    if is_matrix and is_main:
                        held[source] = _held(call, operand, source)
        for value, count in held.items():
            self.nodes[self.kinds[value]].resident_bytes += int(count * self._copies)
        for value, found in uses.items():
            self.flows[Flow(self.nodes[self.kinds[value]], tuple(dict.fromkeys(found)))] += 1
        live_sets: Iterable[Collection[ir.Value]] = footprints.live_sets()
        if self.trains:
            # The backward pass needs most of them.
            live_sets = [dict.fromkeys(value for alive in live_sets for value in alive)]
        for alive in live_sets:
            counts = Counter(self.nodes[self.kinds[value]] for value in alive if value in uses)
            self.live_sets[tuple(counts.items())] = None
        self.fixed_bytes += footprints.boundary_bytes() if is_main else 0

    def _classify(self, function: ir.Operation) -> None:
        stored = {name: op.result for name, op in stored_ops(function).items()}
        self.names |= {value: name for name, value in (local_names(function) | stored).items()}
        body = operations.body(function)
        for value in body.arguments:
            self.kinds[value] = self._numbers.setdefault(value, len(self._numbers))
        listed = [op for op in operations.ops_in(body) if op.results]
        for op in listed:
            self.names.setdefault(op.result, operations.attribute(op, "name", ""))
        variants = self._variants(stored.values())
        for op in listed:
            values, name = [*op.operands, op.result], self.names[op.result]
            attributes = [
                item for item in operations.attributes_of(op).items() if item[0] != "name"
            ]
            key = (
                None if kind_of(op) == Kind.STORED else function,
                variants.get(self.repeats.layer_of(name)),
                self.repeats.pattern(name),
                *attributes,
                *(value.type for value in values),
            )
            kind = self.kinds[op.result] = self._numbers.setdefault(key, len(self._numbers))
            if kind not in self._signatures:
                found = find_signature(op)
                self._signatures[kind] = (found, values) if found else None
                if found:
                    self.units.join(found, [self.kinds[value] for value in values])

    def _variants(self, values: Iterable[ir.Value]) -> dict[str | None, int]:
        """Layers are repeats only if their weights are annotated alike."""
        given: dict[str | None, set[Hashable]] = {}
        for value in values:
            name, weight = self.names[value], producer(value, "oar.weight")
            if weight and (layer := self.repeats.layer_of(name)):
                annotation = operations.attribute(weight, shardings.SHARDING)
                given.setdefault(layer, set()).add((self.repeats.pattern(name), annotation))
        numbers = self._numbers
        return {n: numbers.setdefault(frozenset(each), len(numbers)) for n, each in given.items()}

    def _node(self, value: ir.Value, call: Call, uses: dict[ir.Value, list[Use]]) -> Node:
        kind = self.kinds[value]
        if kind not in self.nodes:
            found, values = self._signatures.get(kind) or (signature(factors_for(value)), [value])
            self.nodes[kind] = Node(kind, call, found, values)
        self.nodes[kind].values.append(value)
        uses[value] = []
        return self.nodes[kind]

    def _trace(self, value: ir.Value, provenance: Provenance) -> tuple[ir.Value, Path]:
        path = []
        while (op := producer(value)) and len(op.operands) and _is_passed_over(value, provenance):
            path.append((self.kinds[value], number := _leading_operand(op, provenance.constants)))
            value = op.operands[number]
        return value, tuple(path)


def _training_copies(step: Training, program: Program) -> float:
    """The optimizer's moments, the gradient and the parameter, as ZeRO's stages split them."""
    stages = zero_stages(program).items()
    counts = enumerate((step.optimizer._moments, 1, 1), 1)
    return sum(n / device_count(a for a, last in stages if last >= stage) for stage, n in counts)


def _is_passed_over(value: ir.Value, provenance: Provenance) -> bool:
    is_lazy = value in provenance.derived or value in provenance.constants
    return is_lazy or kind_of(producer(value)) in (Kind.VIEW, Kind.STORED)


def _leading_operand(op: ir.Operation, constants: Collection[ir.Value]) -> int:
    """One that comes from an input, or else the largest, such as a kernel and not its scale."""
    operands = list(op.operands)
    if len(operands) == 1:
        return 0
    ranks = [(0, _origin_size(v)) if v in constants else (1, 0) for v in operands]
    return ranks.index(max(ranks))


def _origin_size(constant: ir.Value) -> int:
    while (op := producer(constant)) and kind_of(op) == Kind.VIEW:
        constant = op.operands[0]
    count = tensors.element_count(constant)
    return count if isinstance(count, int) and kind_of(op) != Kind.GENERATED else 0


def _matrix_operand(op: ir.Operation, constants: Collection[ir.Value]) -> int | None:
    numbers: Sequence[int] = (1, 0) if has_factors(op) else (0,) * (kind_of(op) == Kind.GATHER)
    return next((number for number in numbers if op.operands[number] in constants), None)


def _matrix_readers(
    call: Call, constants: Collection[ir.Value]
) -> Iterator[tuple[ir.Operation, ir.Value]]:
    """The ops that multiply by a weight or look rows up in one, each with that weight."""
    for op in operations.ops_in(operations.body(call.function)):
        if (number := _matrix_operand(op, constants)) is not None and op.result not in constants:
            value = op.operands[number]
            while (step := producer(value)) and len(step.operands):
                value = step.operands[_leading_operand(step, constants)]
            is_table = tensors.rank(value) > 1 and dtypes.is_float(tensors.dtype(value))
            if producer(value, "oar.weight") and is_table:
                yield op, value


def _held(call: Call, operand: ir.Value, weight: ir.Value) -> int:
    """The bytes of a weight in the type that its user reads."""
    read, stored = (call.evaluate(tensors.element_count(value)) for value in (operand, weight))
    return weight_bytes(operand, call) * min(read, stored) // max(read, 1)


def part_sizes(value: ir.Value, call: Call) -> Mapping[Place, int]:
    return {place: call.evaluate(n) for place, n in places_in(tensors.shape(value)).items()}
