"""Checks what a user asks for with `mesh` and `sharding`, and records it in a program."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from oarlock_compiler.features.pipelining import PIPELINE, USUAL_AXIS, Pipelining, find_axis
from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.annotating import Spec
from oarlock_compiler.passes.sharding.auto.goal import Goal
from oarlock_compiler.passes.sharding.auto.plans import Plan, read_plan
from oarlock_compiler.passes.sharding.strategies import AUTO, PRESETS, STRATEGIES
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class ShardingRequest:
    mesh: Axes
    # By pattern.
    specs: Mapping[str, Spec] = field(default_factory=dict)
    # By mesh axis.
    strategies: Mapping[str, list[str]] = field(default_factory=dict)
    plan: Plan | None = None
    goal: Goal = field(default_factory=Goal)
    # Its axis is not among the `strategies`.
    pipelining: Pipelining | None = None

    @staticmethod
    def checked(
        mesh: object,
        sharding: object,
        memory_limit: object = None,
        plan_sizes: object = None,
        pipelining: Pipelining | None = None,
    ) -> ShardingRequest | None:
        """All that can be checked without the model."""
        goal, plan = Goal.checked(memory_limit, plan_sizes), None
        if path := plan_path(sharding):
            sharding = read_plan(path)
        if isinstance(sharding, Plan):
            plan, sharding = sharding, sharding.strategies
            goal = replace(goal, sizes={**plan.sizes, **goal.sizes})
        if mesh is None and plan is None:
            find_axis((), {}, (), pipelining)
            if sharding is not None:
                raise CompileError('a sharding needs a mesh, such as {"tp": 2} or --mesh tp=2')
            if memory_limit is None and plan_sizes is not None:
                raise CompileError("planning needs a mesh or a memory limit")
            return None if memory_limit is None else ShardingRequest((), goal=goal)
        axes = plan.mesh if plan and mesh is None else annotating.check_mesh(mesh)
        if plan and set(plan.mesh) != set(axes):
            raise CompileError(
                f"the plan {path} is for the mesh {_spelled(plan.mesh)}, not {_spelled(axes)}; "
                "edit its mesh, or leave the mesh to it"
            )
        plan = plan and replace(plan, mesh=axes)
        specs, strategies = _checked_entries(sharding, axes)
        used = [name for spec in specs.values() for names in spec for name in names]
        if axis := find_axis(axes, strategies, [USUAL_AXIS] if plan else used, pipelining):
            pipelining = (pipelining or Pipelining()).on(axis) if axis.size > 1 else None
            strategies.pop(axis.name, None)
        return ShardingRequest(axes, specs, strategies, plan, goal, pipelining)

    @property
    def names_auto(self) -> bool:
        return any(AUTO in names for names in self.strategies.values())

    @property
    def may_have_plan(self) -> bool:
        is_unsaid = not (self.specs or self.strategies) and len(self.mesh) > bool(self.pipelining)
        return self.names_auto or self.plan is not None or is_unsaid

    def record(self, program: Program) -> None:
        """A mesh of one device is checked, and then changes nothing."""
        if not self.mesh:
            self.goal.record(program)
            return
        target = program if device_count(self.mesh) > 1 else program.copy()
        annotating.declare_mesh(target, self.mesh)
        annotating.annotate(target, self.specs)
        self.goal.record(program)
        if self.plan:
            self.plan.record(target)
        if self.strategies:
            target.set(STRATEGIES, dict(self.strategies))
        elif not self.plan and not _has_annotations(target):
            target.set(STRATEGIES, {axis.name: [AUTO] for axis in self.mesh})
        if self.pipelining:
            chosen = {axis: list(names) for axis, names in target.get(STRATEGIES, {}).items()}
            target.set(STRATEGIES, chosen | {self.pipelining.axis: [PIPELINE]})
            self.pipelining.record(target)


def plan_path(sharding: object) -> str | None:
    """No strategy has a dot or a slash in its name."""
    if isinstance(sharding, os.PathLike):
        return os.fsdecode(sharding)
    return sharding if isinstance(sharding, str) and re.search(r"[./]", sharding) else None


def _spelled(mesh: Axes) -> str:
    return ",".join(f"{axis.name}={axis.size}" for axis in mesh)


def _has_annotations(program: Program) -> bool:
    body = operations.body(program.main())
    results = (result for op in operations.ops_in(body) for result in op.results)
    return any(map(annotating.is_given, (*body.arguments, *results)))


def _checked_entries(sharding: object, mesh: Axes) -> tuple[dict[str, Spec], dict[str, list[str]]]:
    """The annotations and the strategies."""
    names = [axis.name for axis in mesh]
    if isinstance(sharding, str):
        is_auto = sharding.strip() == AUTO
        searched = dict.fromkeys((name for name in names if name != USUAL_AXIS), AUTO)
        sharding = searched if is_auto else _parse_strategies(sharding, names)
    if not isinstance(sharding, Mapping | None):
        raise CompileError(
            "sharding must be a dict of patterns, a strategy, 'auto' or the path of a plan, "
            f"not {sharding!r:.80}"
        )
    specs, strategies = {}, {}
    for key, given in (sharding or {}).items():
        if not isinstance(key, str):
            raise CompileError(f"a sharding's key must be a string, not {key!r:.80}")
        if isinstance(given, str) and key in names:
            strategies[key] = _checked_names(given)
        else:
            specs[key] = annotating.check_spec(f"{key!r:.80}", given, mesh)
    return specs, strategies


def _parse_strategies(text: str, axes: list[str]) -> dict[str, str]:
    """`data,tensor` for the axes in order, or `dp=data,tp=tensor`."""
    entries = [entry.strip().rpartition("=") for entry in text.split(",")]
    for _, _, names in entries:
        _checked_names(names)
    if not any(sign for _, sign, _ in entries):
        if len(entries) == len(axes) - 1:
            axes = [axis for axis in axes if axis != USUAL_AXIS]
        if len(entries) != len(axes):
            raise CompileError(
                f"give a strategy for each of the axes {', '.join(axes)}, or name them as in "
                f"{axes[-1]}={entries[0][2]}"
            )
        return {axis: names for axis, (_, _, names) in zip(axes, entries, strict=True)}
    named = [axis.strip() for axis, _, _ in entries]
    for axis in named:
        if axis not in axes:
            raise CompileError(
                f"the sharding names the unknown axis {axis!r:.80}; the mesh has {', '.join(axes)}"
            )
        if named.count(axis) > 1:
            raise CompileError(f"the sharding uses the axis {axis} twice; join strategies with '+'")
    return {axis: names for axis, (_, _, names) in zip(named, entries, strict=True)}


def _checked_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split("+")]
    for name in names:
        if name not in (*PRESETS, PIPELINE, AUTO):
            raise CompileError(
                f"unknown strategy {name!r:.80}; choose from {', '.join(PRESETS)}, {PIPELINE}, "
                f"{AUTO}, or give the path of a plan, such as ./plan.json"
            )
    return names
