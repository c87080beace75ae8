"""Checks what a user asks for with `mesh` and `sharding`, and records it in a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.annotating import Spec
from oarlock_compiler.passes.sharding.strategies import PRESETS, STRATEGIES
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

    @staticmethod
    def checked(mesh: object, sharding: object) -> ShardingRequest | None:
        """All that can be checked without the model."""
        if mesh is None:
            if sharding is not None:
                raise CompileError('a sharding needs a mesh, such as {"tp": 2} or --mesh tp=2')
            return None
        axes = annotating.check_mesh(mesh)
        names = [axis.name for axis in axes]
        if isinstance(sharding, str):
            sharding = _parse_strategies(sharding, names)
        if not isinstance(sharding, Mapping | None):
            raise CompileError(
                f"sharding must be a dict of patterns, a strategy or 'auto', not {sharding!r:.80}"
            )
        specs, strategies = {}, {}
        for key, given in (sharding or {}).items():
            if not isinstance(key, str):
                raise CompileError(f"a sharding's key must be a string, not {key!r:.80}")
            if isinstance(given, str) and key in names:
                strategies[key] = _checked_names(given)
            else:
                specs[key] = annotating.check_spec(f"{key!r:.80}", given, axes)
        return ShardingRequest(axes, specs, strategies)

    def record(self, program: Program) -> None:
        """A mesh of one device is checked, and then changes nothing."""
        target = program if device_count(self.mesh) > 1 else program.copy()
        annotating.declare_mesh(target, self.mesh)
        annotating.annotate(target, self.specs)
        if self.strategies:
            target.set(STRATEGIES, dict(self.strategies))


def _parse_strategies(text: str, axes: list[str]) -> dict[str, str]:
    """`data,tensor` for the axes in order, or `dp=data,tp=tensor`."""
    entries = [entry.strip().rpartition("=") for entry in text.split(",")]
    for _, _, names in entries:
        _checked_names(names)
    if not any(sign for _, sign, _ in entries):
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
        if name not in PRESETS:
            raise CompileError(f"unknown strategy {name!r:.80}; choose from {', '.join(PRESETS)}")
    return names
