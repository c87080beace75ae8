"""Measures a device's limits through kernels that Oarlock compiles for it on the spot."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from oarlock.files.npz import Arrays
from oarlock.in_process.scratch import fix_weights, load_contents
from oarlock.inspection.limits import Limits
from oarlock_compiler.contents import summary
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.sharding.annotating import check_mesh, declare_mesh
from oarlock_dialects import ops
from oarlock_dialects.dtypes import BF16, F16, F32
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program, ProgramBuilder
from oarlock_runtime import Model

_ROW = 1024
# Working sets, from what a core's own cache holds to more than any cache does.
_WORKING_SETS = [1 << power for power in range(18, 29, 2)]
# Each kind of pass over memory, and how many buffers it touches.
_STREAMS = {"sum": 1, "add": 2}
_PRODUCT = "product"
# The side of the matrix. The larger is for a device that is too fast for the smaller to fill it.
_SMALL_SIDE, _LARGE_SIDE, _FAST_FLOPS = 512, 4096, 2e12
_ROWS = (192, 768, 3072, 12288)
# Sizes grow until one call takes this long, so that an emulated device ends soon.
_LONGEST_PRODUCT, _LONGEST_STREAM = 0.01, 0.05
_FEWEST_CALLS, _SECONDS_A_SIZE = 3, 0.04


@dataclass(frozen=True)
class Probes:
    """On a mesh every rank measures at once, with its own share of the machine."""

    target: str
    device: str | None
    threads: int | None
    mesh: Mapping[str, int] | None
    # Makes a choice that depends on a clock the same on all ranks.
    agree: Callable[[bool], bool]

    def measure(self, precisions: Collection[str], footprint: int) -> Limits:
        """`footprint` is the most memory that matters. What falls back is not measured."""
        flops = {precision: self._peak(precision) for precision in sorted(precisions)}
        return Limits({p: rate for p, rate in flops.items() if rate}, self._bandwidths(footprint))

    def _peak(self, precision: str, side: int = _SMALL_SIDE) -> float:
        model, refused = self._load(_product_program(side, precision), precision)
        if _PRODUCT in refused:
            return 0
        random, best = np.random.default_rng(0), 0.0
        for rows in _ROWS:
            inputs = {"x": random.random((rows, side), np.float32)}
            seconds = self._fastest(model, inputs, _product_seconds)[_PRODUCT]
            best = max(best, 2 * rows * side * side / seconds)
            if self.agree(seconds > _LONGEST_PRODUCT):
                break
        if side < _LARGE_SIDE and self.agree(best > _FAST_FLOPS):
            return max(best, self._peak(precision, _LARGE_SIDE))
        return best

    def _bandwidths(self, footprint: int) -> dict[int, float]:
        model, refused = self._load(_stream_program(), None)
        found: dict[int, float] = {}
        smallest = np.ones((1, _ROW), np.float32)
        largest = min(max(footprint, _WORKING_SETS[0]), _WORKING_SETS[-1])
        largest -= largest % (8 * _ROW)
        for size in (*(size for size in _WORKING_SETS if size < largest), largest):
            data, longest = np.ones((size // (4 * _ROW), _ROW), np.float32), 0.0
            for name in (name for name in _STREAMS if name not in refused):
                inputs = dict.fromkeys(_STREAMS, smallest)
                inputs[name] = data[: len(data) // _STREAMS[name]]
                seconds = self._fastest(model, inputs, _stream_seconds)[name]
                found[size] = max(found.get(size, 0), size / seconds)
                longest = max(longest, seconds)
            if self.agree(longest > _LONGEST_STREAM):
                break
        return found

    def _load(self, program: Program, precision: str | None) -> tuple[Model, set[str]]:
        """The model, and those of its layers that do not run on the device."""
        fix_weights(program)
        if self.mesh:
            declare_mesh(program, check_mesh(self.mesh))
        contents = pipeline.compile_program(program, self.target, precision=precision)
        refused = {entry["where"].rpartition(" ")[2] for entry in summary.fallbacks_of(program)}
        return load_contents(contents, self.threads, self.device), refused

    def _fastest(
        self,
        model: Model,
        inputs: Arrays,
        by_layer: Callable[[list[tuple[str, str, float]]], Mapping[str, float]],
    ) -> dict[str, float]:
        """Other work on the machine can only add time."""
        best: dict[str, float] = defaultdict(lambda: float("inf"))
        calls, deadline = 0, time.perf_counter() + _SECONDS_A_SIZE
        while calls < _FEWEST_CALLS or self.agree(time.perf_counter() < deadline):
            for name, seconds in by_layer(model._profile_run(inputs)).items():
                # A clock may be too coarse for a small kernel.
                best[name] = min(best[name], seconds or best[name])
            calls += 1
        return best


def _product_program(side: int, precision: str) -> Program:
    wide = {"bf16": BF16, "f16": F16}.get(precision, F32)
    data = np.random.default_rng(0).standard_normal((side, side), np.float32)
    with ProgramBuilder() as builder:
        rows = builder.dimension("rows", _ROWS[0], _ROWS[-1], _ROWS[1])
        # A layer finds its input in the cache, as the layer before it left it.
        fresh = ops.materialize(ops.cast(builder.input("x", [rows, side], F32), wide))
        with Source(_PRODUCT, "matmul").location():
            weight = ops.transpose(builder.weight("weight", data), [1, 0])
            product = ops.cast(ops.matmul(ops.cast(fresh, F32), weight), wide)
        return builder.finish({"y": ops.materialize(product)})


def _product_seconds(profile: list[tuple[str, str, float]]) -> dict[str, float]:
    """Without the launches that quantize its input."""
    return {_PRODUCT: sum(seconds for kernel, _, seconds in profile if "matmul" in kernel)}


def _stream_program() -> Program:
    with ProgramBuilder() as builder:
        most = _WORKING_SETS[-1] // (4 * _ROW)
        given = {
            name: builder.input(name, [builder.dimension(f"{name}_rows", 1, most, most), _ROW], F32)
            for name in _STREAMS
        }
        with Source("sum", "sum").location():
            sums = ops.reduce("sum", given["sum"], [1])
        # Into the arena, whose pages are in memory by the second call, unlike a new output's.
        with Source("add", "add").location():
            doubled = ops.materialize(ops.elementwise("add", given["add"], given["add"]))
        return builder.finish({"sums": sums, "first": ops.slice(doubled, [0, 0], [1, 1])})


def _stream_seconds(profile: list[tuple[str, str, float]]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for _, label, spent in profile:
        seconds[label.rpartition(" ")[2]] += spent
    return seconds
