"""Compares a result with the interpreter's, element by element."""

from __future__ import annotations

import enum

import numpy as np

from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import BF16, F16, F32, F64, Array

_ELEMENTS_SHOWN = 4


class Match(enum.Enum):
    """How near floats must be. Integers are always equal, and so are NaN and the infinities."""

    EXACT = enum.auto()
    # Within a few roundings of each element.
    ROUNDED = enum.auto()
    # The order of a sum is free, so the bound is a share of the largest element.
    SUMMED = enum.auto()


_BOUNDS = {
    Match.EXACT: {},
    Match.ROUNDED: {F64: 1e-13, F32: 2e-6, F16: 2.0**-10, BF16: 2.0**-7},
    Match.SUMMED: {F64: 1e-13, F32: 2e-5, F16: 2.0**-9, BF16: 2.0**-6},
}
# A chip may flush what is below the smallest normal number, and the last of f16's is one rounding.
_NEGLIGIBLE = {F64: 2.0**-1022, F32: 2.0**-126, F16: 2.0**-24, BF16: 2.0**-126}


def difference(actual: Array, expected: Array, match: Match) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        got, wanted = (f"{array.dtype} {list(array.shape)}" for array in (actual, expected))
        return f"got {got}, expected {wanted}"
    if dtypes.is_float(expected.dtype):
        with np.errstate(all="ignore"):
            wide, wanted_wide = actual.astype(F64), expected.astype(F64)
            same = _are_close(wide, wanted_wide, expected.dtype, match)
    else:
        if expected.dtype == dtypes.BOOL:
            actual = actual.view(dtypes.U8)  # NumPy would take any byte but 0 for true.
        same = np.asarray(actual == expected)
    if same.all():
        return None
    wrong = np.argwhere(~same)
    lines = [
        f"at {position.tolist()} got {actual[tuple(position)]!s}, "
        f"expected {expected[tuple(position)]!s}"
        for position in wrong[:_ELEMENTS_SHOWN]
    ]
    heading = f"{len(wrong)} of {same.size} elements of {expected.dtype} {list(same.shape)} differ"
    return "\n".join([heading + _describe_region(wrong, same.shape), *lines])


def _are_close(actual: Array, expected: Array, dtype: dtypes.DType, match: Match) -> Array:
    bound = _BOUNDS[match].get(dtype, 0.0)
    floor = _NEGLIGIBLE[dtype] if bound else 0.0
    if match == Match.SUMMED:
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
        bound, floor = 0.0, floor + bound * largest
    return np.asarray(np.isclose(actual, expected, bound, floor, equal_nan=True))


def _describe_region(wrong: Array, shape: tuple[int, ...]) -> str:
    """The box around the wrong elements, which is what shows a tail or an edge."""
    if not shape:
        return ""
    starts, stops = wrong.min(0), wrong.max(0) + 1
    box = ", ".join(f"{start}:{stop}" for start, stop in zip(starts, stops, strict=True))
    tails = [a for a, size in enumerate(shape) if stops[a] == size and 2 * starts[a] >= size]
    return f", all in [{box}]" + (f", the tail of axis {tails[-1]}" if tails else "")
