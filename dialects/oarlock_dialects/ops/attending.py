"""Attention, and the tiled form of it that targets have kernels for."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, sizes, tensors
from oarlock_dialects.dtypes import F32, Array, DType
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, attributes_of, build, producer, rebuild
from oarlock_dialects.ops.contractions import matmul
from oarlock_dialects.ops.piecewise import concat
from oarlock_dialects.ops.pointwise import cast, compare, elementwise, select
from oarlock_dialects.ops.reductions import reduce
from oarlock_dialects.ops.slices import slice
from oarlock_dialects.ops.sources import full_like, iota
from oarlock_dialects.ops.views import broadcast, reshape, transpose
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
# The operands that are functions of a position.
TERMS = ("bias", "mask", "fill", "keep")
# The attributes that all four ops have.
_SETTINGS = ("scale", "softcap", "gain", "tf32")

# The ops as the graph has them, and as a target has kernels for them.
FUSED = ("oar.attention", "oar.attention_gradient")
TILED = ("oar.flash", "oar.flash_gradient")
_OPERANDS = {
    "oar.attention": (*FACTORS, *TERMS),
    "oar.attention_gradient": (*FACTORS, "cotangent", "baseline", *TERMS),
    "oar.flash": (*FACTORS, "bias", "mask", "keep", *SCALES, "tiles"),
    "oar.flash_gradient": (
        *(*FACTORS, "cotangent", "baseline", "statistics"),
        *("bias", "mask", "keep", "tiles"),
    ),
}
_SEGMENTS = "operandSegmentSizes"


def operand_names(op: ir.Operation) -> list[str]:
    """Of the operands that an op of `FUSED` or `TILED` has."""
    counts = op.attributes[_SEGMENTS]
    return [name for name, count in zip(_OPERANDS[op.name], counts, strict=True) if count]


def named_operands(op: ir.Operation) -> dict[str, ir.Value]:
    return dict(zip(operand_names(op), op.operands, strict=True))


def is_score_term(op: ir.Operation, position: int) -> bool:
    """Whether an operand of any op is one that a flash kernel computes for each score."""
    return op.name in TILED and operand_names(op)[position] in TERMS


def settings_of(op: ir.Operation, *more: str) -> dict[str, Any]:
    """What an op that is derived from this one must have too, and some more attributes."""
    return {name: attribute(op, name) for name in (*_SETTINGS, *more)}


def factor_count(op: ir.Operation) -> int:
    """How many of any op's first operands attention multiplies. A cotangent is one of them."""
    return 3 + ("cotangent" in _OPERANDS[op.name]) if op.name in _OPERANDS else 0


def multiply_adds(op: ir.Operation, by: Collection[str]) -> Size:
    """Of attention, or of some of its gradients together, if no tile is hidden."""
    depth, width = (shape(op.operands[position])[-1] for position in (0, 2))
    again = depth + width * (set(by) != {"value"})
    own = sizes.total({"query": depth, "key": depth, "value": width}.get(name, 0) for name in by)
    return sizes.product(scores_shape(op)) * (again + own)


def result_name(op: ir.Operation) -> str:
    """Which of its kernel's results a tiled op is."""
    return str(attribute(op, "by", "statistics" if attribute(op, "statistics") else "result"))


def shares_kernel(op: ir.Operation, others: Iterable[ir.Operation]) -> bool:
    """Whether any op is one more result of the kernel of some others."""

    def sweep(tiled: ir.Operation) -> list[object]:
        return [tiled.name, *tiled.operands, settings_of(tiled)]

    twins = [other for other in others if other.name in TILED] if op.name in TILED else []
    return bool(twins) and all(
        sweep(twin) == sweep(op) and result_name(twin) != result_name(op) for twin in twins
    )


def scores_shape(op: ir.Operation) -> Shape:
    return (*shape(op.operands[0])[:-1], shape(op.operands[1])[-2])


def build_named(
    name: str,
    given: Mapping[str, ir.Value | None],
    result: Sequence[Size],
    element: DType,
    **settings: object,
) -> ir.Value:
    """From those of the given operands that the op takes."""
    operands = [given.get(operand) for operand in _OPERANDS[f"oar.{name}"]]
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
    keep: ir.Value | None = None,
    gain: float | None = None,
    softcap: float | None = None,
    causal: bool = False,
    empty_is_nan: bool = False,
    partial: bool = False,
) -> ir.Value:
    """All operands have the same batch axes, and those after the values have the scores' shape."""
    result = [*shape(query)[:-1], *(width + 2 * partial for width in shape(value)[-1:])]
    operands = (query, key, value, bias, mask, fill, keep)
    return build_named(
        "attention",
        dict(zip(_OPERANDS["oar.attention"], operands, strict=True)),
        result,
        dtypes.widened(dtype(query)) if partial else dtype(query),
        scale=float(scale),
        gain=None if gain is None else float(gain),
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
    return build_named(
        "attention",
        given,
        [*shape(query)[:-1], shape(value)[-1] + 2 * partial],
        dtypes.widened(dtype(query)) if partial else dtype(op.result),
        **attributes_of(op) | {"causal": causal, "partial": partial},
    )


def flash(
    like: ir.Operation,
    given: Mapping[str, ir.Value],
    element: DType,
    order: Sequence[int],
    parts: Size | None = None,
    statistics: bool = False,
) -> ir.Value:
    """With the settings of an op of `FUSED`, on operands by their names."""
    outer = [shape(given["query"])[axis] for axis in order]
    width = 2 if statistics else shape(given["value"])[-1]
    return build_named(
        "flash",
        given,
        [*outer, width] if parts is None else [parts, *outer, width + 2],
        element,
        order=tuple(order),
        parts=None if parts is None else tensors.sizes_attribute([parts]),
        statistics=statistics,
        **settings_of(like, "empty_is_nan") | ({"tf32": None} if SCALES[0] in given else {}),
    )


def with_tiles(op: ir.Operation, tiles: ir.Value) -> ir.Value:
    """The same tiled op, which had none."""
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


def flipped(matrices: ir.Value) -> ir.Value:
    last = rank(matrices) - 1
    return transpose(matrices, [*range(last - 1), last, last - 1])


def capped_products(op: ir.Operation) -> ir.Value:
    scores = matmul(op.operands[0], flipped(op.operands[1]), True, attribute(op, "tf32", False))
    scores = elementwise("mul", scores, full_like(scores, attribute(op, "scale")))
    if softcap := attribute(op, "softcap"):
        limit = full_like(scores, softcap)
        scores = elementwise("mul", elementwise("tanh", elementwise("div", scores, limit)), limit)
    return scores


def _scores(op: ir.Operation) -> ir.Value:
    given, scores = named_operands(op), capped_products(op)
    if "bias" in given:
        scores = elementwise("add", scores, cast(given["bias"], dtype(scores)))
    hidden = full_like(scores, -math.inf)
    if "mask" in given:
        scores = select(given["mask"], scores, cast(given.get("fill", hidden), dtype(scores)))
    return select(causal_mask(shape(scores)), scores, hidden) if attribute(op, "causal") else scores


def softmax_parts(op: ir.Operation) -> tuple[ir.Value, ir.Value, ir.Value]:
    """`exp(scores - peak)`, and each query's peak and total."""
    scores = _scores(op)
    last = [rank(scores) - 1]
    # A finite peak turns a row that is all hidden into zeros, not NaN.
    peak = reduce("max", scores, last)
    peak = elementwise("max", peak, full_like(peak, -dtypes.largest_finite(dtype(peak))))
    powers = elementwise("exp", elementwise("sub", scores, _for_each_column(peak, scores)))
    return powers, peak, reduce("sum", powers, last)


def kept(op: ir.Operation, weights: ir.Value) -> ir.Value:
    keep = named_operands(op).get("keep")
    if keep is None:
        return weights
    return (Term(weights) * attribute(op, "gain", 1)).where(Term(keep)).value


def times_factor(op: ir.Operation, wide: ir.Value, factor: ir.Value) -> ir.Value:
    """The product, once the left side is rounded like the factor."""
    tf32 = attribute(op, "tf32", False)
    rounded = elementwise("round_tf32", wide) if tf32 else cast(wide, dtype(factor))
    return matmul(rounded, factor, True, tf32)


def _decompose(op: ir.Operation) -> ir.Value:
    powers, peak, total = softmax_parts(op)
    weighted = times_factor(op, kept(op, powers), op.operands[2])
    if attribute(op, "partial"):
        return join_partial(weighted, peak, total)
    return cast(normalize(weighted, total, attribute(op, "empty_is_nan", False)), dtype(op.result))


def _gradient(op: ir.Operation, cotangent: ir.Value, position: int) -> ir.Value:
    given, name = named_operands(op), operand_names(op)[position]
    if attribute(op, "partial"):
        # The gradient takes weights that sum to 1, and these sum to the total.
        total = Term(split_partial(op.result)[2])
        of_weighted, _, of_total = map(Term, split_partial(cotangent))
        cotangent = (of_weighted * total.spread(of_weighted, [rank(total.value)])).value
        baseline = (-of_total * total).where(total > 0)
    else:
        baseline = (Term(cotangent).wide() * Term(op.result).wide()).sum([rank(cotangent) - 1])
    given["cotangent"] = cast(cotangent, dtype(given["query"]))
    given["baseline"] = reshape(baseline.value, [*shape(baseline.value), 1])
    operand = given[name]
    found = build_named(
        "attention_gradient",
        given,
        shape(operand),
        dtype(operand if name in FACTORS else baseline.value),
        by=name if name in FACTORS else "scores",
        **settings_of(op, "causal"),
    )
    if name in TERMS and "mask" in given:
        mask = Term(given["mask"])
        found = Term(found).where(mask if name == "bias" else ~mask).value
    return cast(found, dtype(operand))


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
    Rules(Kind.FUSED, decompose=_decompose, gradient=_gradient, signature=_signature),
)


def reference_scores(op: ir.Operation, given: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """Of a tiled op in f32: the capped products, where the mask holds, and the scores.

    It believes that a tile is plain, so that a wrong entry shows.
    """
    capped = given["query"] @ given["key"].mT * F32.type(attribute(op, "scale"))
    if softcap := attribute(op, "softcap"):
        capped = np.tanh(capped / softcap) * softcap
    is_plain = reference_states(given) == PLAIN
    mask = given.get("mask", True) | is_plain
    bias = np.where(is_plain, F32.type(0), given.get("bias", 0))
    return capped, mask, np.where(mask, capped, 0) + bias


def reference_states(given: Mapping[str, Array]) -> Array:
    """For each score, what is known of its tile."""
    if "tiles" not in given:
        return np.asarray(MIXED)
    queries, keys = given["query"].shape[-2], given["key"].shape[-2]
    return given["tiles"].repeat(TILE, -2).repeat(TILE, -1)[..., :queries, :keys]


def _flash_reference(
    op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
) -> Array:
    given = dict(zip(operand_names(op), operands, strict=True))
    for name, scales in zip(FACTORS, SCALES, strict=True):
        given[name] = given[name].astype(F32) * given.get(scales, 1)
    scores, value = reference_scores(op, given)[-1], given["value"]
    live = np.where(reference_states(given) == HIDDEN, -np.inf, scores)
    scores = np.where(live.max(-1, keepdims=True, initial=-np.inf) < VISIBLE_SCORE, scores, live)
    keep = np.broadcast_to(given.get("keep", True), scores.shape)

    def partial(first: int, stop: int) -> Array:
        keys = np.s_[first * TILE : stop * TILE]
        part = scores[..., keys]
        peak = part.max(-1, keepdims=True, initial=-dtypes.largest_finite(F32))
        powers = np.exp(part - peak)
        columns = [
            np.where(keep[..., keys], powers * attribute(op, "gain", 1), 0) @ value[..., keys, :],
            peak,
            powers.sum(-1, keepdims=True),
        ]
        return np.concatenate(columns, -1).transpose(*attribute(op, "order"), -1)

    count = -(-scores.shape[-1] // TILE)
    if parts := attribute(op, "parts"):
        number = sizes.evaluate(parts[0], dimensions)
        return np.stack(
            [partial(n * count // number, (n + 1) * count // number) for n in range(number)]
        )
    whole = partial(0, count)
    if attribute(op, "statistics"):
        return whole[..., -2:]
    total = whole[..., -1:] if attribute(op, "empty_is_nan") else np.maximum(whole[..., -1:], 0.5)
    return dtypes.convert(whole[..., :-2] / total, dtype(op.result))


define("flash", Rules(Kind.ATTENTION, _flash_reference))
