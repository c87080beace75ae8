"""Attention, and the tiled form of it that targets have kernels for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, sizes, tensors
from oarlock_dialects.dtypes import F32, Array, DType
from oarlock_dialects.operations import attribute, attributes_of, build, producer, rebuild
from oarlock_dialects.ops.arithmetic import cast, compare, elementwise, select
from oarlock_dialects.ops.contractions import matmul
from oarlock_dialects.ops.piecewise import concat
from oarlock_dialects.ops.reductions import reduce
from oarlock_dialects.ops.sources import full_like, iota
from oarlock_dialects.ops.views import broadcast, reshape, slice, transpose
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.signatures import Factor, Role, Signature, factors_for, signature, unsplit
from oarlock_dialects.sizes import Shape, Size
from oarlock_dialects.tensors import dtype, rank, shape

# The queries and the keys in a tile of `oar.flash`, and what it may know of one.
TILE = 64
HIDDEN, MIXED, PLAIN = 0, 1, 2
# The lowest f16 must count as hiding. Between these two, scores have room up to 45,000.
HIDING_BIAS, VISIBLE_SCORE = -60000.0, -15000.0

# The operands that are multiplied, and their scales if they are codes.
FACTORS = ("query", "key", "value")
SCALES = ("query_scales", "key_scales", "value_scales")

_OPERANDS = {
    "oar.attention": (*FACTORS, "bias", "mask", "fill"),
    "oar.flash": (*FACTORS, "bias", "mask", *SCALES, "tiles"),
}
_SEGMENTS = "operandSegmentSizes"


def operand_names(op: ir.Operation) -> list[str]:
    """Of the operands that an `oar.attention` or `oar.flash` has."""
    counts = op.attributes[_SEGMENTS]
    return [name for name, count in zip(_OPERANDS[op.name], counts, strict=True) if count]


def named_operands(op: ir.Operation) -> dict[str, ir.Value]:
    return dict(zip(operand_names(op), op.operands, strict=True))


def is_score_term(op: ir.Operation, position: int) -> bool:
    """Whether an operand of any op is one that a flash kernel computes for each score."""
    return op.name == "oar.flash" and operand_names(op)[position] in ("bias", "mask")


def scores_shape(op: ir.Operation) -> Shape:
    return (*shape(op.operands[0])[:-1], shape(op.operands[1])[-2])


def _build(
    name: str,
    operands: Sequence[ir.Value | None],
    result: Sequence[Size],
    element: DType,
    **settings: object,
) -> ir.Value:
    settings[_SEGMENTS] = ir.DenseI32ArrayAttr.get([int(x is not None) for x in operands])
    return build(name, [x for x in operands if x is not None], result, element, **settings)


def attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    scale: float,
    *,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    fill: ir.Value | None = None,
    softcap: float | None = None,
    causal: bool = False,
    empty_is_nan: bool = False,
    partial: bool = False,
) -> ir.Value:
    """All operands have the same batch axes, and those after the values have the scores' shape."""
    result = [*shape(query)[:-1], *(width + 2 * partial for width in shape(value)[-1:])]
    return _build(
        "attention",
        [query, key, value, bias, mask, fill],
        result,
        dtypes.widened(dtype(query)) if partial else dtype(query),
        scale=float(scale),
        softcap=None if softcap is None else float(softcap),
        causal=causal,
        empty_is_nan=empty_is_nan,
        partial=partial,
    )


def attention_like(
    op: ir.Operation, given: Mapping[str, ir.Value], causal: bool, partial: bool
) -> ir.Value:
    """With another's settings, on operands by their names."""
    query, value = given["query"], given["value"]
    return _build(
        "attention",
        [given.get(name) for name in _OPERANDS[op.name]],
        [*shape(query)[:-1], shape(value)[-1] + 2 * partial],
        dtypes.widened(dtype(query)) if partial else dtype(op.result),
        **attributes_of(op) | {"causal": causal, "partial": partial},
    )


def flash(
    like: ir.Operation,
    bias: ir.Value | None,
    mask: ir.Value | None,
    element: DType,
    order: Sequence[int],
    parts: Size | None,
    scaled: Sequence[tuple[ir.Value, ir.Value]] = (),
) -> ir.Value:
    """With the settings of an `oar.attention`, and its factors or else their codes and scales."""
    factors = scaled or [(factor, None) for factor in list(like.operands)[:3]]
    (query, key, value), scales = zip(*factors, strict=True)
    outer, width = [shape(query)[axis] for axis in order], shape(value)[-1]
    return _build(
        "flash",
        [query, key, value, bias, mask, *scales, None],
        [*outer, width] if parts is None else [parts, *outer, width + 2],
        element,
        order=tuple(order),
        parts=None if parts is None else tensors.sizes_attribute([parts]),
        tf32=not scaled and attribute(like, "tf32"),
        **{name: attribute(like, name) for name in ("scale", "softcap", "empty_is_nan")},
    )


def with_tiles(op: ir.Operation, tiles: ir.Value) -> ir.Value:
    """The same `oar.flash`, which had none."""
    counts = ir.DenseI32ArrayAttr.get([*list(op.attributes[_SEGMENTS])[:-1], 1])
    return rebuild(op, [*op.operands, tiles], shape(op.result), **{_SEGMENTS: counts})


def causal_mask(scores: Sequence[Size]) -> ir.Value:
    square = scores[-2:]
    visible = compare("le", iota(square, 1), iota(square, 0))
    return broadcast(visible, scores, range(len(scores))[-2:])


def split_partial(partial: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The weighted values, and each query's peak and total."""
    *outer, columns = shape(partial)

    def part(first: Size, count: Size) -> ir.Value:
        return slice(partial, [*[0] * len(outer), first], [*outer, count])

    peak, total = (reshape(part(columns - back, 1), outer) for back in (2, 1))
    return part(0, columns - 2), peak, total


def join_partial(weighted: ir.Value, peak: ir.Value, total: ir.Value) -> ir.Value:
    columns = [reshape(each, [*shape(each), 1]) for each in (peak, total)]
    return concat([weighted, *columns], rank(peak))


def _for_each_column(rows: ir.Value, like: ir.Value) -> ir.Value:
    return broadcast(rows, shape(like), range(rank(rows)))


def normalize(weighted: ir.Value, total: ir.Value, empty_is_nan: bool) -> ir.Value:
    # Any total but an empty row's is at least 1.
    total = total if empty_is_nan else elementwise("max", total, full_like(total, 0.5))
    return elementwise("div", weighted, _for_each_column(total, weighted))


def merge_parts(partials: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """As `split_partial` gives them, for all the partial results along the first axis."""
    weighted, peaks, totals = split_partial(partials)
    peak = reduce("max", peaks, [0])
    shares = elementwise(
        "exp", elementwise("sub", peaks, broadcast(peak, shape(peaks), range(1, rank(peaks))))
    )
    total = reduce("sum", elementwise("mul", totals, shares), [0])
    return (
        reduce("sum", elementwise("mul", weighted, _for_each_column(shares, weighted)), [0]),
        peak,
        total,
    )


def _scores(op: ir.Operation) -> ir.Value:
    given, last = named_operands(op), rank(op.result) - 1
    keys = transpose(given["key"], [*range(last - 1), last, last - 1])
    scores = matmul(given["query"], keys, True, attribute(op, "tf32", False))
    scores = elementwise("mul", scores, full_like(scores, attribute(op, "scale")))
    if softcap := attribute(op, "softcap"):
        limit = full_like(scores, softcap)
        scores = elementwise("mul", elementwise("tanh", elementwise("div", scores, limit)), limit)
    if "bias" in given:
        scores = elementwise("add", scores, cast(given["bias"], dtype(scores)))
    hidden = full_like(scores, -math.inf)
    if "mask" in given:
        scores = select(given["mask"], scores, cast(given.get("fill", hidden), dtype(scores)))
    return select(causal_mask(shape(scores)), scores, hidden) if attribute(op, "causal") else scores


def _decompose(op: ir.Operation) -> ir.Value:
    scores, value, tf32 = _scores(op), op.operands[2], attribute(op, "tf32", False)
    last = [rank(scores) - 1]
    # A finite peak turns a row that is all hidden into zeros, not NaN.
    peak = reduce("max", scores, last)
    peak = elementwise("max", peak, full_like(peak, -dtypes.largest_finite(dtype(peak))))
    powers = elementwise("exp", elementwise("sub", scores, _for_each_column(peak, scores)))
    total = reduce("sum", powers, last)
    powers = elementwise("round_tf32", powers) if tf32 else cast(powers, dtype(value))
    weighted = matmul(powers, value, True, tf32)
    if attribute(op, "partial"):
        return join_partial(weighted, peak, total)
    return cast(normalize(weighted, total, attribute(op, "empty_is_nan", False)), dtype(op.result))


def _signature(op: ir.Operation) -> Signature:
    *batch, queries, depth = factors_for(op.operands[0], [rank(op.operands[0]) - 1])
    keys, width = Factor(scores_shape(op)[-1], Role.KEYS), Factor(shape(op.operands[2])[-1])
    columns = width
    if attribute(op, "partial"):
        width, columns = unsplit(width.size), unsplit(width.size + 2)
    factors = [[*batch, queries, depth], [*batch, keys, depth], [*batch, keys, width]]
    terms = [[*batch, queries, keys]] * (len(op.operands) - 3)
    found = signature(*factors, *terms, [*batch, queries, columns])
    is_masked = attribute(op, "causal") or any(map(_varies_with_queries, list(op.operands)[3:]))
    return Signature(found.tensors, (queries, keys), bool(is_masked))


def _varies_with_queries(term: ir.Value) -> bool:
    repeated = producer(term, "oar.broadcast", "oar.full")
    return repeated is None or rank(term) - 2 in attribute(repeated, "axes", ())


define(
    "attention",
    Rules(Kind.FUSED, decompose=_decompose, has_smooth_decomposition=True, signature=_signature),
)


def _flash_reference(
    op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
) -> Array:
    """It believes `tiles`, so that a wrong entry shows."""
    given = dict(zip(operand_names(op), operands, strict=True))
    query, key, value = (
        given[name].astype(F32) * given.get(scales, 1)
        for name, scales in zip(FACTORS, SCALES, strict=True)
    )
    plain = query @ key.mT * F32.type(attribute(op, "scale"))
    if softcap := attribute(op, "softcap"):
        plain = np.tanh(plain / softcap) * softcap
    scores = np.where(given.get("mask", True), plain, 0) + given.get("bias", 0)
    *_, queries, keys = scores.shape
    if "tiles" in given:
        states = given["tiles"].repeat(TILE, -2).repeat(TILE, -1)[..., :queries, :keys]
        scores = np.where(states == PLAIN, plain, scores)
        live = np.where(states == HIDDEN, -np.inf, scores)
        scores = np.where(
            live.max(-1, keepdims=True, initial=-np.inf) < VISIBLE_SCORE, scores, live
        )

    def partial(first: int, stop: int) -> Array:
        part = scores[..., first * TILE : stop * TILE]
        peak = part.max(-1, keepdims=True, initial=-dtypes.largest_finite(F32))
        powers = np.exp(part - peak)
        columns = [
            powers @ value[..., first * TILE : stop * TILE, :],
            peak,
            powers.sum(-1, keepdims=True),
        ]
        return np.concatenate(columns, -1).transpose(*attribute(op, "order"), -1)

    count = -(-keys // TILE)
    if parts := attribute(op, "parts"):
        number = sizes.evaluate(parts[0], dimensions)
        return np.stack(
            [partial(n * count // number, (n + 1) * count // number) for n in range(number)]
        )
    whole = partial(0, count)
    total = whole[..., -1:] if attribute(op, "empty_is_nan") else np.maximum(whole[..., -1:], 0.5)
    return dtypes.convert(whole[..., :-2] / total, dtype(op.result))


define("flash", Rules(Kind.ATTENTION, _flash_reference))
