"""The data of a case's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import BOOL, Array, DType

Shape = tuple[int, ...]
Fill = Callable[[np.random.Generator, Shape, DType], Array]

_FLOAT_EDGES = (0.0, -0.0, 1, -1, 0.5, -1.5, 2.5, 3, 1e-4, 90, -90, 6e4, np.inf, -np.inf, np.nan)


def ordinary(random: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    if dtype == BOOL:
        return np.asarray(random.random(shape) < 0.5)
    if dtypes.is_float(dtype):
        return dtypes.convert(np.asarray(random.standard_normal(shape)), dtype)
    return np.asarray(random.integers(-100, 100, shape)).astype(dtype)


def between(low: float, high: float) -> Fill:
    """Integers stay below `high`."""

    def fill(random: np.random.Generator, shape: Shape, dtype: DType) -> Array:
        values = np.asarray(random.uniform(low, high, shape))
        return dtypes.convert(values if dtypes.is_float(dtype) else np.floor(values), dtype)

    return fill


def with_edges(operand: int = 0, nonzero: bool = False) -> Fill:
    """Starts with the dtype's edge values. Operands 0 and 1 together have every pair of them."""

    def fill(random: np.random.Generator, shape: Shape, dtype: DType) -> Array:
        values, edges = ordinary(random, shape, dtype).reshape(-1), _edges(dtype)
        pairs = np.repeat(edges, len(edges)) if operand else np.tile(edges, len(edges))
        # The end stays ordinary, so that a tail that is left as zeros or NaN shows.
        count = min(len(pairs), len(values) // 2)
        values[:count] = pairs[:count]
        if nonzero:
            values[values == 0] = 7
        return values.reshape(shape)

    return fill


def sprinkled(specials: Sequence[float]) -> Fill:
    """Each value once, in a tensor that is large enough for most of it to stay ordinary."""

    def fill(random: np.random.Generator, shape: Shape, dtype: DType) -> Array:
        values = ordinary(random, shape, dtype)
        if values.size > 8 * len(specials):
            values.reshape(-1)[random.choice(values.size, len(specials), False)] = specials
        return values

    return fill


def any_bits(random: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    limit = 16 if dtype == dtypes.F4E2M1FN else 256
    data = random.integers(0, limit, (*shape, dtype.itemsize), np.uint8)
    return data.view(dtype).reshape(shape)


def _edges(dtype: DType) -> Array:
    if dtype == BOOL:
        return np.array([False, True])
    if dtypes.is_float(dtype):
        return dtypes.convert(np.array(_FLOAT_EDGES), dtype)
    bits = 8 * dtype.itemsize
    small = np.array([0, 1, 2, 3, -1, -2, -7, bits - 1, bits, bits + 1]).astype(dtype)
    return np.concatenate([small, np.array(dtypes.value_range(dtype), dtype)])


def label(dtype: DType) -> str:
    """As in a case's name."""
    return "bool" if dtype == BOOL else str(dtypes.to_mlir(dtype)).lower().replace("ui", "u")
