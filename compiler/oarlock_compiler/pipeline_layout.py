"""What an artifact says of a pipeline: whose each entry point is, and its summary."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any

from mlir import ir

from oarlock_compiler.artifact import plan
from oarlock_compiler.artifact.words import WordWriter
from oarlock_compiler.parameters import stored_ops
from oarlock_compiler.passes.pipelining.assignment import AFTER, BACKWARD, BEFORE, FORWARD
from oarlock_compiler.passes.pipelining.schedule_pipeline import TIMELINE
from oarlock_compiler.passes.pipelining.schedules import WEIGHTS
from oarlock_compiler.pipelining import Pipelining
from oarlock_dialects import operations, tensors
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import POSITION, Program

SECTION = "pipeline"
_VERSION = 1


def encode_positions(program: Program, settings: Pipelining) -> bytes:
    """The section by which a rank picks its entry points: runtime/src/ranks/stages.c reads it."""
    words = WordWriter()
    words.integer(_VERSION)
    words.integer([axis.name for axis in program.mesh()].index(settings.axis))
    words.each([attribute(entry, POSITION) for entry in program.entry_points()], words.integer)
    return bytes(words.data)


def with_common_names(whole: plan.Plan) -> plan.Plan:
    """The positions get the same names and dimensions, by which the ranks compare their calls."""
    entries = [dataclasses.replace(e, name=e.name.partition(".")[0]) for e in whole.entry_points]
    for number, entry in enumerate(entries):
        model = max((e for e in entries if e.name == entry.name), key=lambda e: len(e.dimensions))
        if len(entry.dimensions) < len(model.dimensions):
            # The length of the text is read from the first cache, so this one gets an empty one.
            cache = model.inputs[model.dimensions[-1].input]
            inputs = (*entry.inputs, dataclasses.replace(cache, shape=(cache.shape[0], 0)))
            entries[number] = dataclasses.replace(entry, dimensions=model.dimensions, inputs=inputs)
    return dataclasses.replace(whole, entry_points=tuple(entries))


def _stored(function: ir.Operation, name: str) -> dict[str, ir.Value]:
    body = operations.ops_in(operations.body(function))
    return {attribute(op, "name"): op.result for op in body if op.name == name}


def summarize_pipeline(program: Program) -> dict[str, Any]:
    """The summary's `pipeline`, and its figures for one device, which are those of the fullest."""
    if (settings := Pipelining.of(program)) is None:
        return {"pipeline": None}
    described = dataclasses.asdict(settings) | {"stage_starts": list(settings.stage_starts)}
    if (timeline := json.loads(program.get(TIMELINE, "null"))) is None:
        return {"pipeline": described | {"idle_share": None, "positions": None}}
    pairs = zip(program.plain_calls(), timeline["tasks"], strict=True)
    positions = [_describe_position(program, function, tasks) for function, tasks in pairs]
    return {
        "pipeline": described | {"idle_share": timeline["idle_share"], "positions": positions},
        "weight_bytes": max(
            sum(program.ranges().example(tensors.byte_count(op.result)) for op in stored.values())
            for stored in map(stored_ops, program.plain_calls())
        ),
        **{key: max(each[key] for each in positions) for key in ("arena_bytes", "launches")},
    }


def _describe_position(
    program: Program, function: ir.Operation, tasks: Sequence[Sequence[Any]]
) -> dict[str, Any]:
    example, arena = program.ranges().example, attribute(function, "oar.arena")
    states = _stored(function, "oar.state").values()
    starts = {start for state in states for start in state.owner.operands}
    weights = [value for value in _stored(function, "oar.weight").values() if value not in starts]
    memory = {
        "weight_bytes": sum(example(tensors.byte_count(value)) for value in weights),
        "state_bytes": sum(example(tensors.byte_count(value)) for value in states),
        "arena_bytes": example(arena[0]) if arena else 0,
    }
    return memory | {
        "peak_bytes": sum(memory.values()),
        "launches": sum(op.name == "oar.launch" for op in operations.body(function)),
        "most_in_flight": _most_in_flight([task[0] for task in tasks]),
        "tasks": [
            {
                "kind": kind,
                "stage": stage,
                "micro_batch": index,
                "start": start / 1e9,
                "end": end / 1e9,
            }
            if kind in (FORWARD, BACKWARD, WEIGHTS)
            else {"kind": kind if kind == BEFORE else AFTER, "start": start / 1e9, "end": end / 1e9}
            for kind, stage, index, start, end in tasks
        ],
    }


def _most_in_flight(kinds: Sequence[str]) -> int:
    """The forward tasks whose activations a position holds at once."""
    if BACKWARD not in kinds:
        return 1
    freeing = WEIGHTS if WEIGHTS in kinds else BACKWARD
    return max(itertools.accumulate((kind == FORWARD) - (kind == freeing) for kind in kinds))
