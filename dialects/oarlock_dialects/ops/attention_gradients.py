"""The gradients of attention, and the tiled form of them that targets have kernels for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, sizes, tensors
from oarlock_dialects.dtypes import F32, Array, DType
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.attending import FACTORS, HIDDEN, TILE, flipped, times_factor
from oarlock_dialects.ops.contractions import matmul
from oarlock_dialects.ops.views import broadcast
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.signatures import Factor, Role, Signature, factors_for, signature, unsplit
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape


def _decompose(op: ir.Operation) -> ir.Value:
    given, by = attending.named_operands(op), attribute(op, "by")
    powers, _, total = attending.softmax_parts(op)
    weights, cotangent = attending.normalize(powers, total, False), given["cotangent"]
    if by == "value":
        found = times_factor(op, flipped(attending.kept(op, weights)), cotangent)
        return Term(found).cast(dtype(op.result)).value

    of_weights = matmul(cotangent, flipped(given["value"]), True, attribute(op, "tf32", False))
    baseline = broadcast(given["baseline"], shape(weights), range(rank(weights)))
    slopes = Term(weights) * (
        Term(attending.kept(op, of_weights)) - Term(baseline).cast(dtype(weights))
    )
    if by == "scores":
        return slopes.value
    if "mask" in given:
        slopes = slopes.where(Term(given["mask"]))
    if softcap := attribute(op, "softcap"):
        bounded = Term(attending.capped_products(op)) / softcap
        slopes *= 1 - bounded * bounded
    if by == "query":
        found = times_factor(op, slopes.value, given["key"])
    else:
        found = times_factor(op, flipped(slopes.value), given["query"])
    return (Term(found) * attribute(op, "scale")).cast(dtype(op.result)).value


def _signature(op: ir.Operation) -> Signature:
    """A query's weights depend on all of its keys, so those stay together."""
    *batch, queries, depth = factors_for(op.operands[0], [rank(op.operands[0]) - 1])
    keys, width = map(unsplit, shape(op.operands[2])[-2:])
    if attribute(op, "by") in ("key", "value"):
        queries = Factor(queries.size, Role.REDUCED)
    matrices = dict.fromkeys(("scores", *attending.TERMS), (queries, keys)) | {
        "query": (queries, depth),
        "key": (keys, depth),
        "value": (keys, width),
        "cotangent": (queries, width),
        "baseline": (queries, unsplit(1)),
    }
    names = [*attending.operand_names(op), attribute(op, "by")]
    return signature(*([*batch, *matrices[name]] for name in names))


define(
    "attention_gradient",
    Rules(Kind.FUSED, decompose=_decompose, has_smooth_decomposition=True, signature=_signature),
)


def flash_gradient(
    like: ir.Operation,
    given: Mapping[str, ir.Value],
    element: DType,
    order: Sequence[int],
    parts: Size | None = None,
) -> ir.Value:
    """With the settings of an `oar.attention_gradient`, on operands by their names."""
    *outer, columns = shape(like.result)
    return attending.build_named(
        "flash_gradient",
        given,
        [*([] if parts is None else [parts]), *(outer[axis] for axis in order), columns],
        element,
        order=tuple(order),
        parts=None if parts is None else tensors.sizes_attribute([parts]),
        **attending.settings_of(like, "by"),
    )


def _flash_reference(
    op: ir.Operation, operands: Sequence[Array], dimensions: Mapping[str, int]
) -> Array:
    """It believes `tiles`, so that a wrong entry shows."""
    given = dict(zip(attending.operand_names(op), operands, strict=True))
    given |= {name: given[name].astype(F32) for name in (*FACTORS, "cotangent")}
    capped, mask, scores = attending.reference_scores(op, given)
    peak, total = np.split(given["statistics"], 2, -1)
    is_live, keep = attending.reference_states(given) != HIDDEN, given.get("keep", True)
    weights = np.exp(np.minimum(scores - peak, 0)) / np.maximum(total, 0.5)
    gain = attribute(op, "gain", 1)
    of_weights = np.where(keep, gain * given["cotangent"] @ given["value"].mT, 0)
    slopes = np.where(mask & is_live, weights * (of_weights - given["baseline"]), 0)
    if softcap := attribute(op, "softcap"):
        slopes *= 1 - (capped / softcap) ** 2
    slopes *= F32.type(attribute(op, "scale"))
    left, right = {
        "query": (slopes, given["key"]),
        "key": (slopes.mT, given["query"]),
        "value": (np.where(keep & is_live, gain * weights, 0).mT, given["cotangent"]),
    }[attribute(op, "by")]

    def product(terms: Array) -> Array:
        return (terms @ right).transpose(*attribute(op, "order"), -1)

    if parts := attribute(op, "parts"):
        count = sizes.evaluate(parts[0], dimensions)
        owners = np.arange(left.shape[-1]) // TILE % count
        return np.stack([product(np.where(owners == part, left, 0)) for part in range(count)])
    return dtypes.convert(product(left), dtype(op.result))


define("flash_gradient", Rules(Kind.ATTENTION, _flash_reference))
