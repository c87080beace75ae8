"""What validation refuses in a sharded artifact."""

from dataclasses import replace

import hand_built
import numpy as np
import pytest
from sharded_plans import OWN, arena, on_mesh, times

import oarlock_runtime
from oarlock_compiler.artifact.plan import (
    Buffer,
    Collective,
    Coordinate,
    Copy,
    RowCounts,
    TensorSpec,
    Wait,
    Weight,
)
from oarlock_runtime._sections import read_sections

SUM = Collective("all_reduce", (0,), "float32", arena(0, 48), arena(64, 48), "the step")
STARTED = replace(SUM, overlapped=True)
COUNTS = RowCounts(arena(128, 24), arena(192, 24), 8)
RAGGED = replace(SUM, kind="all_to_all", counts=COUNTS)
PERMUTE = replace(SUM, kind="permute")


def plan(*steps, mesh=(3, 2), outputs=()):
    weights = [Weight("w", np.zeros(12, np.float32), {})]
    return on_mesh(hand_built.contents([], outputs, steps, arena_bytes=256, weights=weights), mesh)


def test_the_steps_that_the_cases_spoil_are_valid(save):
    valid = plan(STARTED, STARTED, Wait(0), SUM, STARTED, RAGGED, Wait(4), PERMUTE, Wait(1))
    assert read_sections(save(valid)) == {}


CASES = {
    "unknown axis": (plan(replace(SUM, axes=(2,))), "names a mesh axis that it lacks"),
    "axis twice": (plan(replace(SUM, axes=(1, 1))), "names one twice"),
    "unknown kind": (plan(replace(SUM, kind="scan")), "the collective 'scan'.*upgrade"),
    "unknown combiner": (plan(replace(SUM, combiner="mean")), "the combiner 'mean'"),
    "unknown dtype": (plan(replace(SUM, dtype="complex64")), "the dtype 'complex64'"),
    "sizes differ": (plan(replace(SUM, source=arena(0, 44))), r"\(the step\) .* not equal blocks"),
    "part of an element": (
        plan(replace(SUM, source=arena(0, 6), destination=arena(8, 6))),
        "whole elements",
    ),
    "gather": (plan(replace(SUM, kind="all_gather")), "not equal blocks"),
    "scatter": (plan(replace(SUM, kind="reduce_scatter")), "not equal blocks"),
    "misaligned": (plan(replace(SUM, source=arena(2, 48))), "not aligned"),
    "overlap": (plan(replace(SUM, source=arena(20, 48))), "buffers that overlap"),
    "in place": (plan(replace(PERMUTE, source=SUM.destination)), "buffers that overlap"),
    "read-only": (plan(replace(SUM, destination=Buffer("weight", 0, 0, 48))), "read-only"),
    "last rank only": (plan(Copy(arena(times(OWN, 128), 8), arena(8, 8))), "outside its memory"),
    "size by rank": (plan(replace(SUM, source=arena(0, times(OWN, 4)))), "depends on the rank"),
    "shape by rank": (plan(outputs=[TensorSpec("y", "int8", (OWN,))]), "depends on the rank"),
    "coordinate": (plan(Copy(arena(Coordinate(2), 0), arena(0, 0))), "names no mesh axis"),
    "pairs elsewhere": (plan(replace(SUM, pairs=((0, 1),))), "only a permute may have pairs"),
    "no such member": (plan(replace(PERMUTE, pairs=((0, 3),))), "a member that its group lacks"),
    "two senders": (plan(replace(PERMUTE, pairs=((0, 1), (2, 1)))), "names one twice"),
    "two receivers": (plan(replace(PERMUTE, pairs=((0, 1), (0, 2)))), "names one twice"),
    "counts elsewhere": (plan(replace(SUM, counts=COUNTS)), "only an all-to-all may have counts"),
    "few counts": (
        plan(replace(RAGGED, counts=COUNTS._replace(sent=arena(128, 16)))),
        "as many counts",
    ),
    "part of a row": (plan(replace(RAGGED, counts=COUNTS._replace(row_bytes=12))), "whole rows"),
    "no wait": (plan(STARTED), "nothing waits for an overlapped collective"),
    "early wait": (plan(Wait(1), STARTED), "a wait names no collective under way"),
    "two waits": (plan(STARTED, Wait(0), Wait(0)), "a wait names no collective under way"),
    "needless wait": (plan(SUM, Wait(0)), "a wait names no collective under way"),
    "empty mesh": (plan(mesh=(2, 0)), "its mesh is empty or too large"),
    "vast mesh": (plan(mesh=(256, 257)), "its mesh is empty or too large"),
    "one name": (
        hand_built.with_plan(plan(), mesh=(("x", 2), ("x", 2))),
        "two mesh axes have one name",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused(save, case):
    contents, words = CASES[case]
    with pytest.raises(oarlock_runtime.Error, match=words):
        read_sections(save(contents))


def test_the_writer_refuses_a_wrong_number_of_shards(save):
    weights = [Weight("w", np.zeros((3, 4)), {}, axes=(0, 1))]
    with pytest.raises(ValueError, match="the first axis of 'w' must count its 6 shards"):
        save(replace(plan(), weights=weights))
