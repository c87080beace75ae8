from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.parameters import stored_ops
from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.annotating import Spec, format_spec
from oarlock_compiler.passes.sharding.auto.names import local_names
from oarlock_compiler.passes.sharding.auto.plans import Plan
from oarlock_compiler.passes.sharding.planning import PlanningPass
from oarlock_dialects import layouts, operations, shardings
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import Axes
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class ApplyPlan(PlanningPass):
    """Writes the annotations of the plan that the module holds.

    A plan names activations, so it takes effect on the graph from which it was made.
    """

    name = "apply-plan"

    def run(self, program: Program) -> None:
        if program.mesh() and (plan := Plan.of(program)):
            apply_plan(program, plan)


def apply_plan(program: Program, plan: Plan) -> None:
    mesh, functions = program.mesh(), program.entry_points()
    shared = annotating.match_patterns(annotating.named_tensors(program), plan.shardings, mesh)
    by_name = {annotating.name_of(value): spec for value, spec in shared.items()}
    constraints = dict(plan.constraints)
    for function in functions:
        stored = (op.result for op in stored_ops(function).values())
        for value in (*operations.body(function).arguments, *stored):
            if (name := annotating.name_of(value)) in by_name:
                _close(value, by_name[name], mesh)
        if specs := constraints.pop(operations.attribute(function, "sym_name"), None):
            found = annotating.match_patterns(local_names(function), specs, mesh, "activation")
            for value, spec in found.items():
                _close(value, spec, mesh)
    if any(constraints.values()):
        raise CompileError("the plan has constraints on a step, but the model cannot generate")


def closed_spec(value: ir.Value, mesh: Axes) -> Spec | None:
    """Its annotation, if that leaves nothing open."""
    given = annotating.annotation_of(value, mesh)
    if given is None or given.open:
        return None
    return tuple(tuple(a.name for a in layouts.axes_of(d)) for d in given.sharding.dimensions)


def _close(value: ir.Value, spec: Spec, mesh: Axes) -> None:
    earlier = closed_spec(value, mesh)
    annotating.note(value, shardings.spell(spec))
    if earlier not in (None, closed_spec(value, mesh)):
        raise CompileError(
            f"the plan conflicts with an annotation: {annotating.name_of(value)} cannot be both "
            f"{format_spec(earlier or ())} and {format_spec(spec)}"
        )
