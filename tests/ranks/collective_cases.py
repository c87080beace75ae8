"""Inputs for each collective, and in NumPy what each rank must receive."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from sharded_plans import Mesh

Case = tuple[dict[str, Any], np.ndarray]

WIDE = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
WIDE += ["bool", "float32", "float64"]
NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"]
COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def random_bits(random: np.random.Generator, name: str, shape: tuple[int, int]) -> np.ndarray:
    """So the floats include subnormals, and the narrow ones NaNs and infinities."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    limit = {"bool": 2, "float4_e2m1fn": 16}.get(name, 256)
    return random.integers(0, limit, (shape[0], shape[1] * dtype.itemsize), np.uint8).view(dtype)


def of_every_kind(mesh: Mesh, blocks: Sequence[int]) -> list[Case]:
    random, cases = np.random.default_rng(0), []
    orders = (itertools.permutations(range(len(mesh)), n) for n in range(len(mesh) + 1))
    for axes, block in itertools.product(itertools.chain(*orders), blocks):
        members = math.prod(mesh[axis] for axis in axes)
        ring = tuple((member, (member + 1) % members) for member in range(members))
        for options, count in [
            ({"kind": "all_reduce"}, block),
            ({"kind": "all_reduce", "combiner": "max"}, block),
            ({"kind": "all_gather"}, block),
            ({"kind": "reduce_scatter"}, block * members),
            ({"kind": "all_to_all"}, block * members),
            ({"kind": "permute", "pairs": ring}, block),
            ({"kind": "permute", "pairs": ring[:-1]}, block),
            ({"kind": "permute", "pairs": ((0, 0),)}, block),
        ]:
            data = random.standard_normal((math.prod(mesh), count), np.float32)
            cases.append(({"axes": axes, **options}, data))
    return cases


def of_every_reduction(members: int, block: int) -> list[Case]:
    random, cases = np.random.default_rng(1), []
    for name, combiner in itertools.product(WIDE + NARROW, COMBINERS):
        for kind in ("all_reduce", "reduce_scatter"):
            data = random_bits(random, name, (members, members * block))
            if name in ("float32", "float64"):
                np.fill_diagonal(data, np.nan)
            cases.append(({"kind": kind, "axes": (0,), "combiner": combiner}, data))
    return cases


def check(mesh: Mesh, cases: Sequence[Case], outputs_by_rank: Sequence[Sequence[Any]]) -> None:
    for index, (options, data) in enumerate(cases):
        for group in _groups(mesh, options["axes"]):
            for rank, expected in zip(group, _expected(options, data[group]), strict=True):
                actual = outputs_by_rank[rank][index]
                assert actual.dtype == data.dtype
                wide = np.float32 if data.dtype.name in NARROW else data.dtype
                with np.errstate(invalid="ignore"):
                    actual, expected = actual.astype(wide), expected.astype(wide)
                where = f"{options} of {data.dtype} on rank {rank}"
                np.testing.assert_array_equal(actual, expected, where, strict=True)


def _groups(mesh: Mesh, axes: Sequence[int]) -> Iterator[np.ndarray]:
    others = [axis for axis in range(len(mesh)) if axis not in axes]
    ranks = np.arange(math.prod(mesh)).reshape(mesh).transpose([*others, *axes])
    yield from ranks.reshape(math.prod(mesh[axis] for axis in others), -1)


def _expected(options: dict[str, Any], rows: np.ndarray) -> Sequence[np.ndarray]:
    members, kind = len(rows), options["kind"]
    if kind == "all_gather":
        return [rows.ravel()] * members
    if kind == "all_to_all":
        return [part.ravel() for part in np.split(rows, members, axis=1)]
    if kind == "permute":
        senders = {to: sender for sender, to in options["pairs"]}
        return [
            rows[senders[m]] if m in senders else np.zeros_like(rows[0]) for m in range(members)
        ]
    with np.errstate(all="ignore"):
        terms = rows.astype(np.float32) if rows.dtype.name in NARROW else rows
        total = functools.reduce(COMBINERS[options.get("combiner", "sum")], terms)
        total = total.astype(rows.dtype)
    return [total] * members if kind == "all_reduce" else np.split(total, members)


def dispatch_inputs(members: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(members * members * 8, dtype=np.int32).reshape(members, members, 4, 2)
    totals = (np.arange(members * members, dtype=np.int64).reshape(members, members) * 4) % 5
    return rows, np.stack([totals // 3, totals - totals // 3], axis=-1)


def check_dispatch(rows: np.ndarray, counts: np.ndarray, outputs_by_rank: Sequence[Any]) -> None:
    assert len(outputs_by_rank) == len(counts)
    for rank, (arrived, received) in enumerate(outputs_by_rank):
        np.testing.assert_array_equal(received, counts[:, rank])
        travels = np.arange(4)[:, None] < counts[:, rank].sum(-1)[:, None, None]
        np.testing.assert_array_equal(arrived, np.where(travels, rows[:, rank], -1))
