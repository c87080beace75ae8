"""Sharded artifacts made without the compiler. As a script, it writes some for the C tests."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gpu_built
import hand_built
import numpy as np
from hand_built import TABLE, N, launch, times

from oarlock_compiler.artifact import binding
from oarlock_compiler.artifact.plan import (
    AbsentWeight,
    Arithmetic,
    Buffer,
    Collective,
    Contents,
    Coordinate,
    Copy,
    Dimension,
    DimValue,
    Expression,
    RowCounts,
    TensorSpec,
    Wait,
    Weight,
)
from oarlock_compiler.artifact.words import WordWriter
from oarlock_compiler.artifact.writer import write_artifact

Mesh = Sequence[int]
OWN = Coordinate(0)
VOCABULARY = 7
SCORES = np.random.default_rng(3).normal(size=(VOCABULARY, VOCABULARY)).astype(np.float32)


def plus(left: Expression, right: Expression) -> Expression:
    return Arithmetic("add", left, right)


def arena(offset: Expression, size: Expression) -> Buffer:
    return Buffer("arena", 0, offset, size)


def on_mesh(contents: Contents, mesh: Mesh) -> Contents:
    return hand_built.with_plan(contents, mesh=tuple(zip("xyz", mesh, strict=False)))


def on_device(contents: Contents, device: str) -> Contents:
    """Only for a plan with no launch, or with those of gpu_built."""
    if device == "cpu":
        return contents
    blank = gpu_built.contents([], [], [])
    kept = {"entry_points": contents.plan.entry_points, "mesh": contents.plan.mesh}
    moved = replace(hand_built.with_plan(blank, **kept), weights=contents.weights)
    return gpu_built.for_cuda(moved) if device == "cuda" else moved


def own_row(index: int, mesh: Mesh, size: Expression) -> Buffer:
    """The rank's row of an input that has one for each rank."""
    rank: Expression = 0
    for axis, extent in enumerate(mesh):
        rank = plus(times(rank, extent), Coordinate(axis))
    return Buffer("input", index, times(rank, size), size)


def collectives(
    mesh: Mesh, cases: Sequence[tuple[dict[str, Any], np.ndarray]], overlapped: bool = False
) -> Contents:
    """Each case is a collective's options, and an input with a row for each rank. A rank returns
    what it has received, so unlike a compiled model's, the ranks' outputs differ."""
    inputs, outputs, starts, ends = [], [], [], []
    for index, (options, data) in enumerate(cases):
        members = math.prod(mesh[axis] for axis in options["axes"])
        ratio = {"all_gather": members, "reduce_scatter": 1 / members}.get(options["kind"], 1)
        count = round(data.shape[1] * ratio)
        inputs.append(TensorSpec(f"x{index}", data.dtype.name, data.shape))
        outputs.append(TensorSpec(f"y{index}", data.dtype.name, (count,)))
        source = own_row(index, mesh, data[0].nbytes)
        result = Buffer("output", index, 0, count * data.itemsize)
        if options["kind"] == "all_reduce" and index % 2:
            starts.append(Copy(source, result))
            source = result
        ends += [Wait(len(starts))] if overlapped else []
        common = {"dtype": data.dtype.name, "label": f"case {index}", "overlapped": overlapped}
        starts.append(Collective(source=source, destination=result, **common, **options))
    return on_mesh(hand_built.contents(inputs, outputs, [*starts, *reversed(ends)]), mesh)


def dispatch(members: int, overlapped: bool = False) -> Contents:
    """A ragged all-to-all of `x[rank, member]`, into -1s. Two counts add up to a block's rows."""
    mesh, size, counts = [members], members * 4 * 8, members * 16
    result = Buffer("output", 0, 0, size)
    rows = RowCounts(own_row(1, mesh, counts), Buffer("output", 1, 0, counts), 8)
    exchange = Collective(
        "all_to_all", (0,), "int32", own_row(0, mesh, size), result, "dispatch", counts=rows
    )
    built = hand_built.contents(
        [
            TensorSpec("x", "int32", (members, members, 4, 2)),
            TensorSpec("counts", "int64", (members, members, 2)),
        ],
        [TensorSpec("y", "int32", (members, 4, 2)), TensorSpec("received", "int64", (members, 2))],
        [
            Copy(Buffer("weight", 0, 0, size), result),
            replace(exchange, overlapped=overlapped),
            *([Wait(1)] if overlapped else []),
        ],
        weights=[Weight("filling", np.full(size // 4, -1, np.int32), {})],
    )
    return on_mesh(built, mesh)


def biases(members: int) -> np.ndarray:
    return np.arange(3 * members, dtype=np.float32).reshape(members, 3) ** 2


def summed_biases(members: int = 2, device: str = "cpu") -> Contents:
    """y = the sum over the ranks of (x + the rank's bias), over [n, 3]."""
    count, size = times(N, 3), times(N, 12)
    x, bias, y = (
        Buffer(s, 0, 0, n) for s, n in [("input", size), ("weight", 12), ("output", size)]
    )
    if device == "cpu":
        add = launch("add", [x, bias, y], [3], count)
    else:
        add = gpu_built.launch("add", [x, bias, y], [count, 3], count)
    built = hand_built.contents(
        [TensorSpec("x", "float32", (N, 3))],
        [TensorSpec("y", "float32", (N, 3))],
        [add, Collective("all_reduce", (0,), "float32", y, y, "the sum of biases")],
        longest=1 << 28,
        weights=[Weight("bias", biases(members), {}, axes=(0,))],
    )
    return on_device(on_mesh(built, [members]), device)


def lookups(members: int, device: str = "cpu") -> Contents:
    """y = the sum over the ranks of TABLE[ids[rank, :3]]. A second collective follows."""
    table, ids, y = (
        Buffer("weight", 0, 0, 20),
        own_row(0, [members], 32),
        Buffer("output", 0, 0, 12),
    )
    if device == "cpu":
        look_up = launch("gather", [table, ids, y], [5, 1], 3)
    else:
        look_up = gpu_built.launch("gather", [table, ids, y], [3, 5], 3)
    total = Collective("all_reduce", (0,), "float32", y, y, "the sum")
    built = hand_built.contents(
        [TensorSpec("ids", "int64", (members, 4))],
        [TensorSpec("y", "float32", (3,))],
        [look_up, total, replace(total, combiner="max")],
        weights=[Weight("table", TABLE, {})],
    )
    return on_device(on_mesh(built, [members]), device)


def endless_on_last(members: int) -> Contents:
    """The last rank never gets through its kernel."""
    y = Buffer("output", 0, 0, 8)
    spins = times(Arithmetic("floordiv", OWN, members - 1), 1 << 62)
    steps = [
        launch("identify", [y], [spins], 1),
        Collective("all_reduce", (0,), "int64", y, y, "the sum"),
    ]
    return on_mesh(hand_built.contents([], [TensorSpec("y", "int64", (1,))], steps), [members])


def bound_by_rank() -> Contents:
    """On a mesh of 1x3, the bias is the checkpoint's `unit` times the rank's position."""
    unit = binding.Parameter("unit", "float32", (3,), False, [binding.whole("unit", [3])])
    scale = binding.FixedLaunch(hand_built.KERNELS.index("scale"), [1, 0], [Coordinate(1)], 3, 1, 4)
    section = binding.encode_binding(binding.Binding([unit], [], [12], [1], [scale]))
    weights = [AbsentWeight("bias", 12)]
    built = replace(hand_built.affine(), weights=weights, sections={binding.SECTION: section})
    return on_mesh(built, [1, 3])


def language_model() -> Contents:
    """Two ranks split the batch. After token t, the logits are SCORES[token t // 2], which a rank
    reads from its cache of [length, ceil(batch / 2), 1, 1]. A prompt has one token."""
    batch, past = DimValue(0), DimValue(1)
    half = Arithmetic("floordiv", plus(batch, 1), 2)
    rows = Arithmetic("min", half, plus(batch, times(times(OWN, half), -1)))
    own_ids, block = times(rows, 8), times(half, 4 * VOCABULARY)
    older = Buffer("input", 4, times(Arithmetic("floordiv", past, 2), times(half, 8)), own_ids)
    scores, own_logits = Buffer("weight", 0, 0, SCORES.nbytes), arena(times(block, 2), block)
    logits = times(batch, 4 * VOCABULARY)
    new = (TensorSpec(name, "int64", (batch, 1)) for name in ("input_ids", "mask", "positions"))
    built = hand_built.contents(
        [
            *new,
            TensorSpec("past_mask", "int64", (batch, past)),
            TensorSpec("cache.0", "int64", (plus(past, 1), half, 1, 1), written=True),
        ],
        [TensorSpec("logits", "float32", (batch, VOCABULARY))],
        [
            Copy(
                Buffer("input", 0, times(OWN, times(half, 8)), own_ids),
                Buffer("input", 4, times(past, times(half, 8)), own_ids),
            ),
            launch("gather_rows", [scores, older, own_logits], [VOCABULARY], rows),
            Collective(
                "all_gather", (0,), "float32", own_logits, arena(0, times(block, 2)), "logits"
            ),
            Copy(arena(0, logits), Buffer("output", 0, 0, logits)),
        ],
        arena_bytes=times(block, 3),
        weights=[Weight("scores", SCORES, {})],
    )
    dimensions = (Dimension("batch", 1, 8, 2, 0, 0), Dimension("past", 0, 1 << 22, 1, 3, 1))
    settings = WordWriter()
    settings.integer(1)
    settings.string("")
    for number in (1 << 22, -1, 0):
        settings.integer(number)
    built = hand_built.with_entry_point(built, name="step", dimensions=dimensions)
    return replace(on_mesh(built, [2]), sections={"generation": bytes(settings.data)})


def every_kind() -> Contents:
    """All that a sharded artifact can hold, small enough to be damaged word by word."""
    base = dispatch(2, overlapped=True)
    entry_point = base.plan.entry_points[0]
    shard, results = Buffer("weight", 1, 0, 16), [arena(0, 16), arena(16, 96), arena(0, 8)]
    steps = (
        *entry_point.steps,
        Collective("permute", (1,), "int8", shard, results[0], "shift", pairs=((0, 1), (2, 0))),
        Collective("all_gather", (1, 0), "float16", results[0], results[1], "gather"),
        Collective("reduce_scatter", (0,), "int32", shard, results[2], "scatter", "max"),
    )
    shards = Weight("shards", np.arange(48, dtype=np.int16).reshape(6, 8), {}, axes=(1, 0))
    built = hand_built.with_entry_point(base, steps=steps, arena_bytes=112)
    built = hand_built.with_plan(on_mesh(built, [2, 3]), kernels=(), checks=())
    return replace(built, code=b"", weights=[*base.weights, shards])


if __name__ == "__main__":
    for name, built in {
        "every_kind": every_kind(),
        "bound_by_rank": bound_by_rank(),
        "summed_biases": summed_biases(3),
        "summed_biases_simt": summed_biases(3, "simt"),
        "dispatch_simt": on_device(dispatch(3, overlapped=True), "simt"),
    }.items():
        write_artifact(built, Path(sys.argv[1], f"{name}.oar"))
