"""The recipes in plain NumPy, from their definitions. It shares no code with Oarlock or ml_dtypes.

Narrow values are bytes here. A cast searches the table of its type's values, and does no
arithmetic on bits.
"""

from typing import NamedTuple

import numpy as np

f32 = np.float32
LARGEST = np.finfo(f32).max
E4M3_NAN = 0x7F

# The magnitudes, by code.
E4M3 = np.array([(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)])[
    :E4M3_NAN
]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E8M0 = 2.0 ** np.arange(-127, 128)


class Format(NamedTuple):
    rule: str
    # Rows and columns. None is the whole axis.
    block: tuple[int | None, int | None]


FORMATS = {
    "fp8": Format("power of two", (1, 128)),
    "fp8-weights": Format("power of two", (128, 128)),
    "fp8-tensor": Format("ratio", (None, None)),
    "fp8-delayed": Format("ratio", (None, None)),
    "mxfp8": Format("mx", (1, 32)),
    "nvfp4": Format("nvfp4", (1, 16)),
    "nvfp4-weights": Format("nvfp4", (1, 16)),
    "nvfp4 square": Format("nvfp4", (16, 16)),
    "int8": Format("int8", (1, None)),
    "int8-weights": Format("int8", (1, None)),
}


def nearest(magnitudes, table):
    """The index of the nearest entry, the even one on a tie. It saturates."""
    middles = (table[1:] + table[:-1]) / 2
    below, above = (np.searchsorted(middles, magnitudes, side) for side in ("left", "right"))
    return np.where(below % 2 == 0, below, above).astype(np.uint8)


def to_e4m3(x):
    return np.where(np.isnan(x), E4M3_NAN, nearest(abs(x), E4M3) + 0x80 * np.signbit(x)).astype("B")


def to_e2m1(x):
    """The type has no NaN, and NVIDIA's conversion gives the largest code for one."""
    return np.where(np.isnan(x), 7, nearest(abs(x), E2M1) + 8 * np.signbit(x)).astype("B")


def to_int8(x):
    return np.rint(np.clip(np.nan_to_num(x, nan=0), -127, 127)).astype(np.int8).view("B")


def from_e4m3(codes):
    return (np.append(E4M3, np.nan)[codes & 0x7F] * np.where(codes & 0x80, -1, 1)).astype(f32)


def from_e2m1(codes):
    return (E2M1[codes & 7] * np.where(codes & 8, -1, 1)).astype(f32)


def from_e8m0(codes):
    return np.append(E8M0, np.nan)[codes].astype(f32)


def _extents(block, shape):
    return [extent or size for extent, size in zip(block, shape, strict=True)]


def _block_amax(x, block):
    rows, columns = _extents(block, x.shape)
    padded = np.pad(abs(x), [(0, -len(x) % rows), (0, -x.shape[1] % columns)])
    return padded.reshape(len(padded) // rows, rows, -1, columns).max(axis=(1, 3))


def _spread(scales, block, shape):
    rows, columns = _extents(block, shape)
    return scales.repeat(rows, 0).repeat(columns, 1)[: shape[0], : shape[1]]


def _factor(largest, amax):
    is_usable = np.isfinite(amax) & (amax > 0)
    return np.where(is_usable, np.minimum(f32(largest) / amax, LARGEST), f32(1))


@np.errstate(all="ignore")
def quantize(x, recipe):
    """Of an f32 matrix: codes, the scales that multiply them, and for NVFP4 the tensor's scale."""
    rule, block = FORMATS[recipe]
    amax = _block_amax(x, block)

    def spread(scales):
        return _spread(scales, block, x.shape)

    if rule == "int8":
        scales = amax / f32(127)
        return to_int8(x / spread(scales)), scales
    if rule == "mx":
        exponents = np.minimum(np.searchsorted(E8M0, amax * f32(1 / 448)), 254)
        scales = np.where(np.isnan(amax), 255, exponents).astype("B")
        return to_e4m3(x / spread(from_e8m0(scales))), scales
    if rule == "nvfp4":
        whole = _factor(2688, abs(x).max())
        scales = to_e4m3(amax * (whole * f32(1 / 6)))
        factors = np.minimum(f32(1) / (from_e4m3(scales) * (f32(1) / whole)), LARGEST)
        return to_e2m1(x * spread(factors)), scales, f32(1) / whole
    factors = _factor(448, amax)
    if rule == "power of two":
        factors = np.ldexp(f32(0.5), np.frexp(factors)[1])
    return to_e4m3(x * spread(factors)), f32(1) / factors


@np.errstate(all="ignore")
def dequantize(codes, scales, tensor_scale=None, *, recipe):
    rule, block = FORMATS[recipe]
    if rule == "nvfp4":
        return from_e2m1(codes) * _spread(from_e4m3(scales), block, codes.shape) * tensor_scale
    values = codes.view(np.int8).astype(f32) if rule == "int8" else from_e4m3(codes)
    return values * _spread(from_e8m0(scales) if rule == "mx" else scales, block, codes.shape)
