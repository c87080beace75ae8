"""Turns the solver's choices into a plan: the matrices, the inputs, and few constraints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlir import ir

from oarlock_compiler.features.generation import is_for_step_only
from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.annotating import Spec
from oarlock_compiler.passes.sharding.auto.apply_plan import closed_spec
from oarlock_compiler.passes.sharding.auto.choices import dimension_of
from oarlock_compiler.passes.sharding.auto.costs import PENDING, Costs, Splits, State
from oarlock_compiler.passes.sharding.auto.names import local_names
from oarlock_compiler.passes.sharding.auto.places import parts_of
from oarlock_compiler.passes.sharding.auto.plans import Plan
from oarlock_compiler.passes.sharding.auto.problem import Node, Problem
from oarlock_compiler.passes.sharding.propagate import Graph
from oarlock_dialects import operations, shardings, tensors
from oarlock_dialects.program import Program, input_attributes
from oarlock_dialects.shardings import Sharding

# After this many constraints, each round adds a share of as many again.
_ONE_BY_ONE = 16


class Drafter:
    def __init__(self, program: Program, problem: Problem, costs: Costs, graph: Graph) -> None:
        """The `graph` has one tensor for each of the problem's folds."""
        self._program, self._problem, self._costs, self._graph = program, problem, costs, graph
        self._mesh = program.mesh()
        # For each kind, a value from each of its folds.
        self._samples: dict[int, list[ir.Value]] = {}
        for value in {fold: value for value, fold in problem.folds().items()}.values():
            self._samples.setdefault(problem.kinds[value], []).append(value)

    def draft(self, splits: Splits, base: Plan) -> Plan:
        specs = {
            node.tensors[-1]: self._spec(node.tensors[-1], self._costs.made(split))
            for node, split in splits.items()
            if node.is_matrix and closed_spec(node.tensors[-1], self._mesh) is None
        }
        specs |= self._inputs(splits)
        self._constrain(splits, specs)
        return self._written({self._problem.kinds[v]: spec for v, spec in specs.items()}, base)

    def _spec(self, value: ir.Value, state: State) -> Spec:
        placed = [(a.name, at.dimension) for a, at in zip(self._mesh, state, strict=True) if at]
        return tuple(tuple(a for a, at in placed if at == n) for n in range(tensors.rank(value)))

    def _inputs(self, splits: Splits) -> dict[ir.Value, Spec]:
        """Those that all of their users want split alike. A mask follows what it masks."""
        specs = {}
        for function in self._program.entry_points():
            arguments = operations.body(function).arguments
            for entry, value in zip(input_attributes(function), arguments, strict=True):
                uses = self._problem.input_uses.get(value, ())
                wishes = {self._costs.wanted(use, splits) for use in uses}
                is_minor = "oar.default" in entry or is_for_step_only(entry["oar.name"])
                if len(wishes) == 1 and not is_minor and not annotating.is_given(value):
                    specs[value] = self._spec(value, wishes.pop())
        return {value: spec for value, spec in specs.items() if any(spec)}

    def _constrain(self, splits: Splits, specs: dict[ir.Value, Spec]) -> None:
        """Adds the first result on which propagation differs from the solver, until none does."""
        nodes = [node for node in splits if self._can_constrain(node, splits)]

        def differing() -> list[Node]:
            given = {v: self._sharding(v, spec) for v, spec in specs.items()}
            samples, kinds = self._samples, self._problem.kinds
            found = self._graph.trial({s: given[v] for v in given for s in samples[kinds[v]]})
            return [
                node
                for node in nodes
                if not all(self._agrees(node, splits, found(each)) for each in samples[node.kind])
            ]

        added: list[ir.Value] = []
        while wrong := [node for node in differing() if node.tensors[-1] not in specs]:
            for node in wrong[: 1 + len(added) // _ONE_BY_ONE]:
                added.append(value := node.tensors[-1])
                specs[value] = self._spec(value, self._costs.made(splits[node]))
        # A later one may have made it needless.
        for value in added[:-1][:_ONE_BY_ONE]:
            spec = specs.pop(value)
            if differing():
                specs[value] = spec

    def _can_constrain(self, node: Node, splits: Splits) -> bool:
        """An annotation names a dimension, and so cannot tell the parts of `batch*length` apart."""
        value, places = node.tensors[-1], (choice.places[-1] for choice in splits[node])
        parts = (parts_of(tensors.shape(value)[place.dimension]) for place in places if place)
        return not annotating.is_given(value) and all(len(each) == 1 for each in parts)

    def _agrees(self, node: Node, splits: Splits, found: Sharding) -> bool:
        """A pending result is reduced to what its users want, whatever its sharding says."""
        pairs = zip(self._mesh, self._costs.made(splits[node]), strict=True)
        return all(
            dimension_of(a, found) == (at and at.dimension) for a, at in pairs if at != PENDING
        )

    def _sharding(self, value: ir.Value, spec: Spec) -> Sharding:
        spelled = shardings.spell(spec)
        return shardings.from_attribute(spelled, tensors.shape(value), self._mesh).sharding

    def _written(self, by_kind: Mapping[int, Spec], base: Plan) -> Plan:
        """With the user's annotations, so that it stands alone."""

        def specs_in(named: Mapping[str, ir.Value], with_given: bool) -> dict[str, Spec]:
            found = {}
            for value in dict.fromkeys(named.values()):
                given = closed_spec(value, self._mesh) if with_given else None
                if (spec := by_kind.get(self._problem.kinds[value], given)) is not None:
                    found[self._problem.names[value]] = spec
            return found

        named, functions = annotating.named_tensors(self._program), self._program.entry_points()
        locals_ = [local_names(function) for function in functions]
        own = [specs_in(names, with_given=False) for names in locals_]
        shared = specs_in(named, with_given=True)
        for name in [name for name in shared if name in own[0]]:
            _keep_in_one(name, shared, own)
        shorten, constraints = self._problem.repeats.shorten, {}
        for function, specs, names in zip(functions, own, locals_, strict=True):
            title = operations.attribute(function, "sym_name")
            constraints[title] = {**base.constraints.get(title, {}), **shorten(specs, names)}
        return replace(base, shardings=shorten(shared, named), constraints=constraints)


def _keep_in_one(name: str, shared: dict[str, Spec], own: Sequence[dict[str, Spec]]) -> None:
    """An input stands among the shardings only if every entry point splits it alike."""
    for specs in own if all(specs.get(name) == shared[name] for specs in own) else [shared]:
        del specs[name]
