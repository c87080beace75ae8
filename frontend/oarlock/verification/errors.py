"""How far two results are apart, and how far rounding alone can put them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, tensors
from oarlock_dialects.dtypes import BF16, F16, F32, F64, Array
from oarlock_dialects.rules import Kind, kind_of

_BOUNDS = {F64: 1e-9, F32: 2e-4, F16: 2.0**-8, BF16: 2.0**-5}
# Masks fill with the lowest float, which says nothing of the other elements' size.
_LARGEST_TYPICAL = 6e4
# Where floats are rounded to codes, or compared, a near tie may fall either way.
_MOST_TIES = 0.005


@dataclass(frozen=True)
class Tolerance:
    # Of an element's error, over its own size plus its tensor's mean size.
    bound: float
    # The share of the elements that may exceed it.
    ties: float = 0
    # Whether that goes for floats too.
    has_float_ties: bool = True

    @staticmethod
    def of(ops: Iterable[ir.Operation]) -> Tolerance:
        """Follows the narrowest float that the ops touch."""
        bound, ties = 0.0, 0.0
        for op in ops:
            kind = kind_of(op)
            if kind in (None, Kind.VIEW, Kind.STORED):
                continue
            given, made = map(tensors.dtype, op.operands), tensors.dtype(op.results[0])
            floats = [dtype for dtype in given if dtypes.is_float(dtype)]
            bound = max([bound, *(_BOUNDS.get(dtype, 0) for dtype in (*floats, made))])
            has_codes = any(dtype.itemsize == 1 for dtype in floats)
            # Tensor cores round attention's weights, and keep about 14 bits of a sum in FP8.
            if "tf32" in op.attributes or (has_codes and kind == Kind.CONTRACTION):
                bound = max(bound, _BOUNDS[F16])
            if has_codes and kind == Kind.ATTENTION:
                bound = max(bound, 0.5)
            if floats and made not in _BOUNDS:
                ties = _MOST_TIES
        return Tolerance(bound, ties)


@dataclass(frozen=True)
class Difference:
    # The worst element's error, apart from any ties.
    error: float = 0
    is_too_large: bool = False
    description: str = ""
    # Which result it is.
    name: str = ""


def compare(actual: Array, expected: Array, tolerance: Tolerance, name: str = "") -> Difference:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        kinds = [f"{x.dtype} {list(x.shape)}" for x in (actual, expected)]
        return Difference(math.inf, True, f"it is {kinds[0]}, and should be {kinds[1]}", name)
    errors = _errors(actual, expected).ravel()
    if not errors.size:
        return Difference(name=name)
    ties = tolerance.ties if tolerance.has_float_ties or not dtypes.is_float(actual.dtype) else 0
    rank = errors.size - 1 - int(ties * errors.size)
    error = float(np.partition(errors, rank)[rank] if ties else errors.max())
    if error <= tolerance.bound:
        return Difference(error, name=name)
    wrong = errors.reshape(actual.shape) > tolerance.bound
    worst = tuple(map(int, np.unravel_index(errors.argmax(), actual.shape)))
    spans = ", ".join(f"{axis.min()}..{axis.max()}" for axis in np.atleast_1d(wrong).nonzero())
    description = (
        f"{wrong.sum()} of {wrong.size} elements are wrong, within [{spans}] of "
        f"{list(actual.shape)}; at {list(worst)} it is {actual[worst]!s}, "
        f"and should be {expected[worst]!s}"
    )
    return Difference(error, True, description, name)


def worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=lambda d: (d.is_too_large, d.error), default=Difference())


def compare_all(
    actual: Mapping[str, Sequence[Array]],
    expected: Mapping[str, Sequence[Array]],
    tolerance: Tolerance,
) -> Difference:
    if missing := sorted(expected.keys() - actual.keys()):
        return Difference(math.inf, True, "it is missing", missing[0])
    return worst(
        compare(part, parts[0], tolerance, name)
        for name, parts in expected.items()
        for part in actual[name]
    )


def relative_rms(actual: Array, expected: Array) -> float:
    """Over the elements of a typical size."""
    with np.errstate(all="ignore"):
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        typical = np.abs(theirs) < _LARGEST_TYPICAL
        error, size = np.linalg.norm((ours - theirs)[typical]), np.linalg.norm(theirs[typical])
    return float(error / size) if size else 0.0


def _errors(actual: Array, expected: Array) -> Array:
    if not dtypes.is_float(expected.dtype):
        return np.where(actual == expected, 0, np.inf)
    with np.errstate(all="ignore"):
        ours, theirs = (x.astype(dtypes.widened(x.dtype), copy=False) for x in (actual, expected))
        sizes = np.abs(theirs)
        typical = sizes[sizes < _LARGEST_TYPICAL]
        scale = typical.mean(dtype=np.float64) if typical.size else 0
        errors = np.abs(ours - theirs) / (sizes + theirs.dtype.type(scale or 1))
        is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))
