"""What makes a program a pipeline of stages, and the names of what that adds to it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_dialects import sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import MICRO_BATCH, Axes, Axis
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program
from oarlock_dialects.sizes import Size

# The strategy, and the mesh axis that has it unless the user says otherwise.
PIPELINE, USUAL_AXIS = "pipeline", "pp"
GPIPE, ALTERNATING, INTERLEAVED, ZERO_BUBBLE = SCHEDULES = (
    "gpipe",
    "1f1b",
    "interleaved",
    "zero-bubble",
)
# On a launch whose kernel depends on the dimension `MICRO_BATCH`: its value there.
INDEX = "oar.micro_batch"

_ATTRIBUTE = "oar.pipelining"
# Each micro-batch has steps of its own in the plan.
_MOST_MICRO_BATCHES = 1024


@dataclass(frozen=True)
class Pipelining:
    # Empty until the mesh is known.
    axis: str = ""
    schedule: str = ALTERNATING
    # None until `split-batch` has chosen.
    micro_batches: int | None = None
    # The stages of each position on the axis.
    chunks: int = 1
    # The module that starts each stage but the first. Empty until `place-stages` has chosen.
    stage_starts: Sequence[str] = ()

    @staticmethod
    def checked(
        schedule: object, micro_batches: object, chunks: object, stage_starts: object
    ) -> Pipelining | None:
        """None if the user has said nothing."""
        if all(each is None for each in (schedule, micro_batches, chunks, stage_starts)):
            return None
        count, stages = _count("micro_batches", micro_batches), _count("chunks", chunks)
        if schedule is None:
            schedule = INTERLEAVED if (stages or 1) > 1 else ALTERNATING
        if not isinstance(schedule, str) or schedule not in SCHEDULES:
            raise CompileError(
                f"unknown schedule {schedule!r:.80}; choose from {', '.join(SCHEDULES)}"
            )
        if stages and (stages > 1) != (schedule == INTERLEAVED):
            needed = "2 or more chunks" if schedule == INTERLEAVED else "1 chunk"
            raise CompileError(f"the schedule {schedule} has {needed} on each rank, not {stages}")
        starts = () if stage_starts is None else stage_starts
        if not isinstance(starts, tuple | list) or not all(
            isinstance(s, str) and s for s in starts
        ):
            raise CompileError(
                "stage_starts must be a list of module names, such as ['model.layers.8'], "
                f"not {stage_starts!r:.80}"
            )
        stages = stages or (2 if schedule == INTERLEAVED else 1)
        return Pipelining("", schedule, count, stages, tuple(starts))

    def on(self, axis: Axis) -> Pipelining:
        stages = axis.size * self.chunks
        if self.stage_starts and len(self.stage_starts) != stages - 1:
            raise CompileError(
                f"the pipeline has {stages} stages, so stage_starts must name {stages - 1} "
                f"module{'s' * (stages != 2)}, not {len(self.stage_starts)}: the first stage "
                "starts with the model"
            )
        return dataclasses.replace(self, axis=axis.name)

    @staticmethod
    def of(program: Program) -> Pipelining | None:
        if (text := program.get(_ATTRIBUTE)) is None:
            return None
        try:
            fields = json.loads(text)
            name = fields.pop("axis")
            axis = {axis.name: axis for axis in program.mesh()}[name]
            return (Pipelining.checked(**fields) or Pipelining()).on(axis)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CompileError(f"the module's {_ATTRIBUTE} is not valid: {error!r}") from None

    def record(self, program: Program) -> None:
        program.set(_ATTRIBUTE, json.dumps(dataclasses.asdict(self), separators=(",", ":")))

    def positions(self, program: Program) -> int:
        """The stage `s` is at the position `s % positions`."""
        return next(axis.size for axis in program.mesh() if axis.name == self.axis)


def find_axis(
    mesh: Axes,
    strategies: Mapping[str, Sequence[str]],
    annotated: Collection[str],
    settings: Pipelining | None,
) -> Axis | None:
    """The one with the strategy, or else `pp` unless the user has given that another use."""
    chosen = [axis for axis in mesh if PIPELINE in strategies.get(axis.name, ())]
    if chosen[1:] or any(strategies[axis.name][1:] for axis in chosen):
        raise CompileError(f"the strategy {PIPELINE} is for one mesh axis, which can have no other")
    if not chosen and USUAL_AXIS not in (*strategies, *annotated):
        chosen = [axis for axis in mesh if axis.name == USUAL_AXIS]
    if settings and not chosen:
        raise CompileError(
            "a schedule, micro-batches, chunks and stages are settings of a pipeline, which needs "
            f'a mesh axis of its own, such as {{"{USUAL_AXIS}": 2}} or --mesh {USUAL_AXIS}=2'
        )
    return next(iter(chosen), None)


def _count(name: str, given: object) -> int | None:
    if given is None:
        return None
    if (
        isinstance(given, bool)
        or not hasattr(given, "__index__")
        or not 1 <= given.__index__() <= _MOST_MICRO_BATCHES
    ):
        raise CompileError(
            f"{name} must be an integer from 1 to {_MOST_MICRO_BATCHES}, not {given!r:.80}"
        )
    return int(given.__index__())


def in_micro_batch(launch: ir.Operation, size: Size) -> Size:
    index = attribute(launch, INDEX)
    return size if index is None else sizes.substitute(size, {MICRO_BATCH: index})
