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
from oarlock_compiler.features.parameters import stored_ops
from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.passes.budget.holdings import variants_of
from oarlock_compiler.passes.pipelining.assignment import AFTER, BACKWARD, BEFORE, FORWARD
from oarlock_compiler.passes.pipelining.check_stages import memory_of
from oarlock_compiler.passes.pipelining.schedule_pipeline import TIMELINE
from oarlock_compiler.passes.pipelining.schedules import WEIGHTS
from oarlock_compiler.passes.sharding.auto.goal import Evaluate, calls_of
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
    positions = [attribute(entry, POSITION) for entry in program.entry_points()]
    words.each(positions * max(len(variants_of(program)), 1), words.integer)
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


def summarize_pipeline(program: Program) -> dict[str, Any]:
    """The summary's `pipeline`, and its figures for one device, which are those of the fullest."""
    if (settings := Pipelining.of(program)) is None:
        return {"pipeline": None}
    described = dataclasses.asdict(settings) | {"stage_starts": list(settings.stage_starts)}
    if (timeline := json.loads(program.get(TIMELINE, "null"))) is None:
        return {"pipeline": described | {"idle_share": None, "positions": None}}
    pairs = zip(program.plain_calls(), timeline["tasks"], strict=True)
    planned, example = calls_of(program)[0].evaluate, program.ranges().example
    positions = [_describe_position(function, tasks, planned) for function, tasks in pairs]
    return {
        "pipeline": described | {"idle_share": timeline["idle_share"], "positions": positions},
        "launches": max(each["launches"] for each in positions),
        "arena_bytes": max(memory_of(f, example)["arena_bytes"] for f in program.plain_calls()),
        "weight_bytes": max(
            sum(example(tensors.byte_count(op.result)) for op in stored.values())
            for stored in map(stored_ops, program.plain_calls())
        ),
    }


def _describe_position(
    function: ir.Operation, tasks: Sequence[Sequence[Any]], evaluate: Evaluate
) -> dict[str, Any]:
    memory = memory_of(function, evaluate)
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
