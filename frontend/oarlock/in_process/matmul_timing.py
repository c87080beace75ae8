"""Times a model's matmuls apart from the model, in any precision."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.in_process.scratch import fix_weights, load_contents
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.recipes import SCHEMES
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import BF16, F16, F32, Array
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program, ProgramBuilder

# The terms of the sum, and the columns.
MatrixShape = tuple[int, int]

# More than the caches of a processor or a GPU hold.
_MOST_EVICTING_BYTES = 1 << 28
_EVICTING_ROW = 1024
_ROUNDS = 3
_CALLS_IN_A_TURN = 3
_LABEL = "matmul"


class Timing(NamedTuple):
    """In seconds."""

    matmul: float
    # None if the activation stays wide.
    quantizing: float | None


def time_matmuls(
    counts: Mapping[MatrixShape, int],
    row_counts: Sequence[int],
    precisions: Iterable[str],
    target: str,
    threads: int | None,
    announce: Callable[[str], None],
) -> dict[tuple[MatrixShape, int, str], Timing]:
    """`counts` says how many matrices of each shape the model has.

    The precisions take short turns, so that a drift in the machine's speed touches all alike.
    The fastest call counts, since other work on the machine can only add time.
    """
    random = np.random.default_rng(0)
    weights = {shape: random.standard_normal(shape[::-1], np.float32) for shape in counts}
    models = {}
    for precision in precisions:
        announce(f"compiling in {precision}")
        program = _program(weights, max(row_counts), precision)
        contents = pipeline.compile_program(program, target, precision=precision)
        models[precision] = load_contents(contents, threads)

    elements = sum(terms * columns * count for (terms, columns), count in counts.items())
    other_weights = np.ones((_evicting_rows(elements, "f32"), _EVICTING_ROW), np.float32)
    timings = {}
    for rows in row_counts:
        inputs = {
            f"x{number}": random.standard_normal((rows, terms), np.float32)
            for number, (terms, _) in enumerate(counts)
        }
        samples: dict[tuple[MatrixShape, int, str], list[list[float]]] = defaultdict(list)
        for precision in _ROUNDS * list(models):
            announce(f"timing {rows} rows")
            call = inputs | {"other_weights": other_weights[: _evicting_rows(elements, precision)]}
            _, *profiles = (
                models[precision]._profile_run(call) for _ in range(1 + _CALLS_IN_A_TURN)
            )
            for number, shape in enumerate(counts):
                samples[shape, rows, precision] += [_split(p, number) for p in profiles]
        for key, pairs in samples.items():
            matmul, quantizing = map(min, zip(*pairs, strict=True))
            scheme = SCHEMES.get(key[2])
            has_step = scheme is not None and scheme.activations is not None
            timings[key] = (
                Timing(matmul, quantizing) if has_step else Timing(matmul + quantizing, None)
            )
    return timings


def _program(weights: Mapping[MatrixShape, Array], most_rows: int, precision: str) -> Program:
    """It first reads as many bytes as the model's weights take, and so evicts what they would."""
    wide = {"bf16": BF16, "f16": F16}.get(precision, F32)
    with ProgramBuilder() as builder:
        rows = builder.dimension("rows", 1, max(most_rows, 2), most_rows)
        evicting = builder.dimension("evicting", 1, _MOST_EVICTING_BYTES // _EVICTING_ROW, 1)
        others = builder.input("other_weights", [evicting, _EVICTING_ROW], F32)
        outputs = {"sums": ops.reduce("sum", others, [1])}
        for number, ((terms, _), data) in enumerate(weights.items()):
            # A layer finds its input in the cache, as the layer before it left it.
            given = builder.input(f"x{number}", [rows, terms], F32)
            fresh = ops.cast(ops.materialize(ops.cast(given, wide)), F32)
            with Source(f"{_LABEL}{number}", _LABEL).location():
                weight = ops.transpose(builder.weight(f"weight{number}", data), [1, 0])
                outputs[f"y{number}"] = ops.cast(ops.matmul(fresh, weight), wide)
        program = builder.finish(outputs)
    fix_weights(program)
    return program


def _evicting_rows(elements: int, precision: str) -> int:
    if scheme := SCHEMES.get(precision):
        size = 0.5 if scheme.weights.element == dtypes.F4E2M1FN else 1
    else:
        size = 2 if precision in ("bf16", "f16") else 4
    return max(int(min(elements * size, _MOST_EVICTING_BYTES)) // (4 * _EVICTING_ROW), 1)


def _split(profile: Sequence[tuple[str, str, float]], number: int) -> list[float]:
    """The time of a layer's product, and that of the launches before it, which quantize."""
    own = [
        (kernel, time) for kernel, label, time in profile if label.endswith(f" {_LABEL}{number}")
    ]
    # A product with one column is a reduction, and the last launch.
    first = next((n for n, (kernel, _) in enumerate(own) if "matmul" in kernel), len(own) - 1)
    return [sum(time for _, time in part) for part in (own[first:], own[:first])]
