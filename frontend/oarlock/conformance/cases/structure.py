"""Ops that make, move, combine, order and index elements."""

from __future__ import annotations

from functools import partial

import numpy as np
from mlir import ir

from oarlock.conformance.cases.drafting import Draft, add
from oarlock.conformance.cases.values import between, label, ordinary, sprinkled
from oarlock.conformance.comparison import Match
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, U8, DType
from oarlock_dialects.sizes import Size

_SPECIALS = sprinkled([np.nan, np.inf, -np.inf])
_ROWS = 11


def _add_sources() -> None:
    add("full.f32", lambda t: ops.full([t.n, 3], -2.5, F32))
    add("full.i64", lambda t: ops.full([t.length], -(2**40) - 1, I64))
    add("size", lambda t: ops.size(t.n * t.m + 1, [2]))
    add("iota", lambda t: [ops.iota([t.n, t.m], axis) for axis in (0, 1)])
    add("weight", lambda t: ops.elementwise("add", t.input([5, 7]), t.weight([5, 7])))


def _add_views() -> None:
    add("materialize", lambda t: ops.materialize(t.input([t.length])))
    add("reshape", lambda t: ops.reshape(t.input([t.n, 6, t.m]), [2 * t.n, 3 * t.m]))
    add(
        "reshape.of_transpose",
        lambda t: ops.reshape(ops.transpose(t.input([t.n, 6]), [1, 0]), [2, 3 * t.n]),
    )
    for dtype in (F32, BF16, I8, I64):
        add(f"transpose.{label(dtype)}", partial(_transpose, dtype))
    add("transpose.rank4", lambda t: ops.transpose(t.input([2, t.n, 3, 5]), [2, 0, 3, 1]))
    add("broadcast.rows", lambda t: ops.broadcast(t.input([t.m]), [t.n, t.m], [1]))
    add("broadcast.columns", lambda t: ops.broadcast(t.input([t.n], BOOL), [t.n, t.m], [0]))
    add("broadcast.scalar", lambda t: ops.broadcast(t.input([]), [t.length], []))
    add("broadcast.into_add", _add_bias)
    add("slice.offset", lambda t: ops.slice(t.input([t.length + 3]), [3], [t.length]))
    add("slice.steps", lambda t: ops.slice(t.input([t.n, 20]), [0, 1], [t.n, 7], [1, 3]))
    add("slice.reversed", lambda t: ops.slice(t.input([t.m], I32), [t.m - 1], [t.m], [-1]))
    add("slice.last_row", lambda t: ops.slice(t.input([t.m, 9]), [t.m - 1, 0], [1, 9]))
    add("windows", lambda t: ops.windows(t.input([2, t.m + 4]), [1], [3], [2], [2]))
    add("pad.f32", lambda t: ops.pad(t.input([t.n, t.m]), [1, 2], [0, 3], -np.inf))
    add("pad.interior", lambda t: ops.pad(t.input([t.m, 5], I32), [0, 1], [2, 0], 9, [1, 2]))
    add("concat.rows", lambda t: ops.concat([t.input([t.n, 5]), t.input([t.m, 5])], 0))
    add("concat.columns", lambda t: ops.concat([t.input([t.n, k], F16) for k in (1, 8, 3)], 1))


def _transpose(dtype: DType, t: Draft) -> ir.Value:
    return ops.transpose(t.input([t.n, t.m], dtype), [1, 0])


def _add_bias(t: Draft) -> ir.Value:
    bias = ops.broadcast(t.input([t.m]), [t.n, t.m], [1])
    return ops.elementwise("add", t.input([t.n, t.m]), bias)


def _combined(kind: str, dtype: DType, t: Draft) -> ir.Value:
    fill = between(0.9, 1.1) if kind == "prod" else _SPECIALS
    return t.input([t.n, t.m], dtype, fill if dtypes.is_float(dtype) else ordinary)


def _reduce(kind: str, dtype: DType, axis: int, t: Draft) -> ir.Value:
    return ops.reduce(kind, _combined(kind, dtype, t), [axis])


def _scan(kind: str, dtype: DType, axis: int, t: Draft) -> ir.Value:
    return ops.scan(kind, _combined(kind, dtype, t), axis)


def _pool(t: Draft) -> ir.Value:
    padded = ops.pad(t.input([2, t.m + 2, 9, 5]), [0, 1, 1, 0], [0, 1, 1, 0], -np.inf)
    return ops.reduce("max", ops.windows(padded, [1, 2], [3, 3], [2, 2], [1, 1]), [4, 5])


def _add_reductions() -> None:
    for op, build, entries in (
        (
            "reduce",
            _reduce,
            [(kind, F32, axis) for kind in ("sum", "max") for axis in (0, 1)]
            + [("sum", dtype, 1) for dtype in (F64, BF16, I32, I64)]
            + [("prod", F32, 1), ("min", F32, 0), ("min", U8, 1), ("max", BOOL, 0)],
        ),
        ("scan", _scan, [("sum", F32, 1), ("sum", I64, 0), ("prod", F32, 0), ("max", F32, 1)]),
    ):
        for kind, dtype, axis in entries:
            match = Match.SUMMED if kind in ("sum", "prod") else Match.EXACT
            add(f"{op}.{kind}.{label(dtype)}.axis{axis}", partial(build, kind, dtype, axis), match)
    positive = between(0, 1)
    add(
        "reduce.sum.all",
        lambda t: ops.reduce("sum", t.input([t.n, t.m], fill=positive), [0, 1]),
        Match.SUMMED,
    )
    add(
        "reduce.sum.long",
        lambda t: ops.reduce("sum", t.input([2, 40_001], fill=positive), [1]),
        Match.SUMMED,
    )
    add("reduce.max.outer_axes", lambda t: ops.reduce("max", t.input([3, t.n, t.m]), [0, 2]))
    add("reduce.max.pooling", _pool)
    add("argsort.f32", lambda t: ops.argsort(t.input([t.n, t.m], fill=_SPECIALS), 1))
    add("argsort.ties", lambda t: ops.argsort(t.input([t.n, 3], I32, between(0, 4)), 0, True))


def _norm(name: str, dtype: DType, t: Draft) -> ir.Value:
    values = t.input([t.n, 77], dtype)
    return (ops.layer_norm if name == "layer_norm" else ops.rms_norm)(values, [1], 1e-5)


def _add_fused() -> None:
    large = between(-200, 200)
    add("softmax.f32", lambda t: ops.softmax(t.input([t.n, t.m]), 1), Match.SUMMED)
    add("softmax.large", lambda t: ops.softmax(t.input([t.m, 5], fill=large), 0), Match.SUMMED)
    add("softmax.nan", lambda t: ops.softmax(t.input([t.n, 9], fill=_SPECIALS), 1), Match.SUMMED)
    add("softmax.f16", lambda t: ops.softmax(t.input([t.n, 40], F16), 1), Match.SUMMED)
    for name in ("layer_norm", "rms_norm"):
        for dtype in (F32, BF16):
            add(f"{name}.{label(dtype)}", partial(_norm, name, dtype), Match.SUMMED)
    add("rotary", lambda t: ops.rotary(*(t.input([t.n, 2, 12]) for _ in range(3))), Match.SUMMED)


def _indices(t: Draft, shape: list[Size], wrap: bool) -> ir.Value:
    indices = t.input(shape, I64, between(-_ROWS * wrap, _ROWS))
    for bad in (_ROWS, -_ROWS - 1 if wrap else -1, 1 << 40):
        t.trap(indices, bad, f"index {bad} is out of range for size {_ROWS}")
    return indices


def _gather_rows(dtype: DType, t: Draft) -> ir.Value:
    rows = ops.broadcast(_indices(t, [t.n], False), [t.n, 21], [0])
    return ops.gather(t.input([_ROWS, 21], dtype), [rows, 1])


def _gather_elements(t: Draft) -> ir.Value:
    return ops.gather(t.input([t.m, _ROWS], I32), [0, _indices(t, [t.m, 7], True)], wrap=True)


def _scatter(kind: str, dtype: DType, wrap: bool, t: Draft) -> ir.Value:
    """Indices repeat, and the last update wins."""
    rows = ops.broadcast(_indices(t, [t.n], wrap), [t.n, 6], [0])
    return ops.scatter(kind, t.input([_ROWS, 6], dtype), t.input([t.n, 6], dtype), [rows, 1], wrap)


def _add_indexing() -> None:
    for dtype in (F32, BF16):
        add(f"gather.rows.{label(dtype)}", partial(_gather_rows, dtype))
    add("gather.wrapping", _gather_elements)
    add("scatter.replace.f32", partial(_scatter, "replace", F32, False))
    add("scatter.sum.f32", partial(_scatter, "sum", F32, False), Match.SUMMED)
    add("scatter.max.wrapping", partial(_scatter, "max", I32, True))


_add_sources()
_add_views()
_add_reductions()
_add_fused()
_add_indexing()
