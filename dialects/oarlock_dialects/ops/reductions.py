"""Ops that combine or order the elements along axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, scalars, sizes, tensors
from oarlock_dialects.dtypes import Array, DType, Number
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, build
from oarlock_dialects.ops.piecewise import pad
from oarlock_dialects.ops.slices import reverse, slice
from oarlock_dialects.ops.sources import full_like, iota
from oarlock_dialects.ops.views import inverse, reshape, transpose
from oarlock_dialects.rules import Index, Kind, Loops, Read, Rules, define
from oarlock_dialects.signatures import Factor, Role, Signature, alike, signature
from oarlock_dialects.tensors import dtype, shape

UFUNCS: Mapping[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
_UPSTREAM_OPS = {
    "sum": ("arith.addf", "arith.addi"),
    "prod": ("arith.mulf", "arith.muli"),
    "max": ("arith.maximumf", "arith.maxsi", "arith.maxui"),
    "min": ("arith.minimumf", "arith.minsi", "arith.minui"),
}


def identity(kind: str, element: DType) -> Number:
    lowest, highest = dtypes.value_range(element)
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[kind]


def combiner(kind: str, element: DType) -> str:
    """The name of the upstream op that takes one step of a reduction."""
    return scalars.by_type(element, *_UPSTREAM_OPS[kind])


def combine(kind: str, element: DType, running: ir.Value, value: ir.Value) -> ir.Value:
    return scalars.apply(combiner(kind, element), running, value)


def _accumulated(values: Array) -> Array:
    """References accumulate floats in f64, so that the order does not show."""
    return values.astype(np.float64) if dtypes.is_float(values.dtype) else values


def reduce(kind: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
    """`kind` is sum, prod, max or min. The axes are dropped."""
    result = [size for axis, size in enumerate(shape(value)) if axis not in axes]
    return build("reduce", [value], result, dtype(value), kind=kind, axes=tuple(sorted(axes)))


def _reduce_reference(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
    kind, values = attribute(op, "kind"), _accumulated(operands[0])
    initial = identity(kind, values.dtype)
    result = UFUNCS[kind].reduce(values, attribute(op, "axes"), values.dtype, initial=initial)
    return dtypes.convert(np.asarray(result), dtype(op.result))


def _reduce_reads(op: ir.Operation, index: Index, loops: Loops) -> list[Read]:
    axes, kept = attribute(op, "axes"), iter(index)
    source = enumerate(shape(op.operands[0]))
    return [Read(tuple(loops.reduce_over(n) if axis in axes else next(kept) for axis, n in source))]


def _simplify_reduce(op: ir.Operation) -> ir.Value | None:
    source = op.operands[0]
    if tensors.element_count(source) == 0:
        return full_like(op.result, identity(attribute(op, "kind"), dtype(source)))
    if all(shape(source)[axis] == 1 for axis in attribute(op, "axes")):
        return reshape(source, shape(op.result))
    return None


def _permuted_reduce(
    op: ir.Operation, values: Sequence[ir.Value], order: Sequence[int]
) -> ir.Value:
    axes = [order[axis] for axis in attribute(op, "axes")]
    kept = [axis for axis in order if axis not in axes]
    return transpose(reduce(attribute(op, "kind"), values[0], axes), inverse(inverse(kept)))


def _reduce_gradient(op: ir.Operation, cotangent: ir.Value, _: int) -> ir.Value:
    kind, axes, x = attribute(op, "kind"), attribute(op, "axes"), Term(op.operands[0]).wide()
    dy = Term(cotangent).wide()
    if kind == "sum":
        found = dy.spread(x, axes)
    elif kind == "prod":
        found = dy.spread(x, axes) * _product_of_the_others(x.value, axes)
    else:
        # Equal extremes share it.
        is_chosen = x.equals(Term(op.result).wide().spread(x, axes))
        found = (dy / is_chosen.cast(dtype(x.value)).sum(axes)).spread(x, axes).where(is_chosen)
    return found.cast(dtype(cotangent)).value


def _product_of_the_others(value: ir.Value, axes: Sequence[int]) -> Term:
    """From those before and those after, since dividing the whole product fails on a zero."""
    kept = [axis for axis in range(tensors.rank(value)) if axis not in axes]
    moved, last = transpose(value, [*kept, *axes]), len(kept)
    lines = reshape(moved, [*shape(moved)[:last], sizes.product(shape(moved)[last:])])

    def earlier(factors: ir.Value) -> ir.Value:
        origin = [0] * (last + 1)
        padded = pad(scan("prod", factors, last), [*origin[1:], 1], origin, 1)
        return slice(padded, origin, shape(lines))

    others = Term(earlier(lines)) * Term(reverse(earlier(reverse(lines, [last])), [last]))
    return Term(transpose(reshape(others.value, shape(moved)), inverse([*kept, *axes])))


def _reduce_signature(op: ir.Operation) -> Signature:
    axes, kind = attribute(op, "axes"), attribute(op, "kind")
    source = [
        Factor(size, Role.REDUCED, kind) if axis in axes else Factor(size)
        for axis, size in enumerate(shape(op.operands[0]))
    ]
    return signature(source, [factor for factor in source if factor.role == Role.PARALLEL])


define(
    "reduce",
    Rules(
        Kind.REDUCTION,
        _reduce_reference,
        _reduce_reads,
        simplify=_simplify_reduce,
        permuted=_permuted_reduce,
        is_linear=lambda op: attribute(op, "kind") == "sum",
        gradient=_reduce_gradient,
        signature=_reduce_signature,
    ),
)


def scan(kind: str, value: ir.Value, axis: int) -> ir.Value:
    return build("scan", [value], shape(value), dtype(value), kind=kind, axis=axis)


def _scan_reference(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
    values = _accumulated(operands[0])
    result = UFUNCS[attribute(op, "kind")].accumulate(values, attribute(op, "axis"), values.dtype)
    return dtypes.convert(result, dtype(op.result))


def _whole_along_axis(op: ir.Operation) -> Signature:
    return alike(op, [attribute(op, "axis")])


def _scan_gradient(op: ir.Operation, cotangent: ir.Value, _: int) -> ir.Value:
    kind, axis = attribute(op, "kind"), attribute(op, "axis")
    x, y, dy = (Term(value).wide() for value in (op.operands[0], op.result, cotangent))

    def from_here_on(terms: Term) -> Term:
        return Term(reverse(scan("sum", reverse(terms.value, [axis]), axis), [axis]))

    if kind == "sum":
        found = from_here_on(dy)
    elif kind == "prod":
        # The first zero is left out of the products, and what follows it has no effect.
        zeros = Term(scan("sum", x.equals(0).cast(dtypes.I64).value, axis))
        is_first = x.equals(0) & zeros.equals(1)
        without = Term(scan("prod", x.where(~is_first, 1).value, axis))
        plain = from_here_on(dy * y) / x.where(x.differs(0), 1)
        found = from_here_on(dy * without).where(is_first, plain)
    else:
        # The last of equal extremes takes it.
        chosen = scan("max", Term(iota(shape(x.value), axis)).where(x.equals(y)).value, axis)
        axes = tuple(-1 if other == axis else other for other in range(tensors.rank(x.value)))
        operands, settings = [dy.like(0).value, dy.value, chosen], {"kind": "sum", "axes": axes}
        found = Term(build("scatter", operands, shape(x.value), dtype(x.value), **settings))
    return found.cast(dtype(cotangent)).value


define(
    "scan",
    Rules(Kind.SEQUENTIAL, _scan_reference, gradient=_scan_gradient, signature=_whole_along_axis),
)


def argsort(value: ir.Value, axis: int, descending: bool = False) -> ir.Value:
    return build("argsort", [value], shape(value), dtypes.I64, axis=axis, descending=descending)


def _argsort_reference(op: ir.Operation, operands: Sequence[Array], _: Mapping[str, int]) -> Array:
    values, axis = _accumulated(operands[0]), attribute(op, "axis")
    if not attribute(op, "descending"):
        return np.argsort(values, axis, kind="stable")
    backward = np.argsort(np.flip(values, axis), axis, kind="stable")
    return np.asarray(values.shape[axis] - 1 - np.flip(backward, axis))


define("argsort", Rules(Kind.SEQUENTIAL, _argsort_reference, signature=_whole_along_axis))
