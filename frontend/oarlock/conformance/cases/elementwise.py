"""Ops that work on each element alone, on every pair of edge values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from mlir import ir

from oarlock.conformance.cases.drafting import Draft, add
from oarlock.conformance.cases.values import any_bits, between, label, with_edges
from oarlock.conformance.comparison import Match
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import (
    BF16,
    BOOL,
    F4E2M1FN,
    F8E4M3FN,
    F8E5M2,
    F8E8M0FNU,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    DType,
)
from oarlock_dialects.ops.arithmetic import ARITHMETIC
from oarlock_dialects.sizes import Size

U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (16, 32, 64))

# The dtypes in which an arithmetic op is tried. One that is not here gets f32, or else i32.
_DTYPES = {
    "neg": (F32, BF16, I32),
    "abs": (F32, F16, I8),
    "not": (BOOL, I32),
    "floor": (F32, F64),
    "round": (F32, F64),
    "sqrt": (F32, F64),
    "exp": (F32, F64, BF16),
    "log": (F32, F64),
    "sin": (F32, F64),
    "tanh": (F32, F16),
    "add": (F32, F64, F16, BF16, I8, I32, I64, U16),
    "sub": (F32, I16, U32),
    "mul": (F32, BF16, I32, I64, U8),
    "div": (F32, F64, F16, I32, I64, U32),
    "rem": (F32, I32, U64),
    "pow": (F32, I32, U8),
    "max": (F32, BF16, I32, U8, BOOL),
    "min": (F32, I64, U32),
    "and": (BOOL, I32),
    "or": (BOOL, U8),
    "xor": (BOOL, I64),
    "shl": (I32, U8),
    "shr": (I8, I64, U32),
}
# IEEE 754 gives these one right result, but a chip may approximate them too.
_MAY_BE_APPROXIMATED = ("sqrt", "div")
_CASTS = (
    *((F32, to) for to in (F64, F16, BF16, F8E4M3FN, F8E5M2, F4E2M1FN, I32, I64, U8, BOOL)),
    *((source, F32) for source in (F64, F16, BF16, I32, I64, U32, BOOL)),
    *((I64, I8), (I8, I64), (U8, I32), (I32, BOOL), (BF16, F16)),
)


def _operands(t: Draft, count: int, dtype: DType, nonzero: bool = False) -> list[ir.Value]:
    return [t.input([t.length], dtype, with_edges(k, nonzero and k == 1)) for k in range(count)]


def _apply(name: str, count: int, dtype: DType, t: Draft) -> ir.Value:
    divides = name in ("div", "rem") and not dtypes.is_float(dtype)
    operands = _operands(t, count, dtype, divides)
    if divides:
        t.trap(operands[1], 0, "integer division by zero")
    return ops.elementwise(name, *operands)


def _compare(predicate: str, dtype: DType, t: Draft) -> ir.Value:
    return ops.compare(predicate, *_operands(t, 2, dtype))


def _select(dtype: DType, t: Draft) -> ir.Value:
    return ops.select(t.input([t.length], BOOL), *_operands(t, 2, dtype))


def _cast(source: DType, to: DType, t: Draft) -> ir.Value:
    return ops.cast(t.input([t.length], source, with_edges()), to)


def _widen_codes(source: DType, t: Draft) -> ir.Value:
    return ops.cast(t.input([t.length], source, any_bits), F32)


def _finite(t: Draft) -> ir.Value:
    values = t.input([t.length])
    t.trap(values, np.nan, "NaN or infinity")
    t.trap(values, -np.inf, "NaN or infinity")
    return ops.elementwise("finite", values)


def _chain(shape: Callable[[Draft], list[Size]], t: Draft) -> ir.Value:
    """Several ops and a constant, which fuse. Nothing cancels, so a fused multiply-add passes."""
    x, y = (t.input(shape(t), fill=between(1, 2)) for _ in range(2))
    scaled = ops.elementwise("mul", x, ops.full_like(x, 1.5))
    return ops.elementwise("div", ops.elementwise("add", scaled, y), ops.elementwise("neg", x))


def _shared(t: Draft) -> list[ir.Value]:
    """A value with several users, one that is returned twice, and an input that is returned."""
    x, y = t.input([t.n, 3]), t.input([t.n, 3])
    total = ops.elementwise("add", x, y)
    return [total, ops.elementwise("mul", total, total), total, x]


def _mixed(t: Draft) -> ir.Value:
    """Common ops around a rare one, so that data goes to and fro if that falls back."""
    x, y = (t.input([t.length], fill=between(1, 2)) for _ in range(2))
    angle = ops.elementwise("atan2", ops.materialize(ops.elementwise("mul", x, y)), y)
    return ops.elementwise("add", ops.materialize(angle), x)


def _add_cases() -> None:
    for name, op in ARITHMETIC.items():
        match = Match.ROUNDED if op.is_approximated or name in _MAY_BE_APPROXIMATED else Match.EXACT
        for dtype in _DTYPES.get(name, (F32 if op.takes_floats else I32,)):
            add(f"{name}.{label(dtype)}", partial(_apply, name, op.operand_count, dtype), match)
    add(f"threefry.{label(U64)}", partial(_apply, "threefry", 2, U64))
    floats = [(predicate, F32) for predicate in ("eq", "ne", "lt", "le", "gt", "ge")]
    for predicate, dtype in (*floats, ("lt", I64), ("ge", U32), ("le", BF16), ("eq", BOOL)):
        add(f"compare.{predicate}.{label(dtype)}", partial(_compare, predicate, dtype))
    for dtype in (F32, F16, I64):
        add(f"select.{label(dtype)}", partial(_select, dtype))
    for source, to in _CASTS:
        add(f"cast.{label(source)}.{label(to)}", partial(_cast, source, to))
    for source in (F8E4M3FN, F8E5M2, F4E2M1FN, F8E8M0FNU):
        add(f"cast.{label(source)}.f32", partial(_widen_codes, source))
    add("cast.f32.f8e8m0fnu", lambda t: ops.cast(t.input([t.length]), F8E8M0FNU))
    add("bitcast.f32.i32", lambda t: ops.bitcast(t.input([t.length]), I32))
    add(
        "bitcast.u16.bf16", lambda t: ops.bitcast(t.input([t.length], U16, between(256, 3e4)), BF16)
    )
    add("finite.f32", _finite)

    shapes: dict[str, Callable[[Draft], list[Size]]] = {
        "scalar": lambda t: [],
        "empty": lambda t: [3, 0],
        "static": lambda t: [3, 5, 7],
        "dynamic": lambda t: [t.n, 3, t.m],
        "large": lambda t: [300_007],
    }
    for name, shape in shapes.items():
        add(f"fusion.{name}", partial(_chain, shape), Match.ROUNDED)
    add("fusion.shared_values", _shared)
    add("fusion.mixed", _mixed, Match.ROUNDED)


_add_cases()
