"""Discrete Fourier transforms of any static length, in n log n operations.

A short transform is one matmul by a table. A longer one is split into two factors, with a rotation
between them, and a large prime becomes a convolution. The work is done on a `stack`: a real tensor
with an axis for the real and the imaginary part, which has size 1 if the numbers are real.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mlir import ir

from oarlock.op_builders import creation, padding, scope, views
from oarlock.op_builders.arithmetic import add, div, eq, logical_or, lt, mul, sub, where
from oarlock.op_builders.promotion import convert, float_type
from oarlock_dialects import dtypes, ops, sizes
from oarlock_dialects.complexes import from_pairs, is_complex, parts
from oarlock_dialects.dtypes import F32, F64, Array, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.tables import TABLE_PREFIX
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape

# The lengths to transform at, where None or -1 keeps an axis's own, and the axes.
Lengths = Sequence[Size | None] | None
Axes = Sequence[int] | None

# Building the tables takes memory in proportion.
_LONGEST = 2**26
_LONGEST_MATMUL = 64
# A stage costs a pass over the data, and multiplications in proportion to its radix.
_USUAL_RADIX = 32
# For each normalization, the power of the length that divides a forward transform.
_FORWARD_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def transform(
    value: ir.Value, lengths: Lengths, axes: Axes, norm: str | None, inverse: bool = False
) -> ir.Value:
    planned = _planned(value, lengths, axes)
    stack = _stacked(value)
    for axis, length in planned.items():
        stack = _along(_resized(stack, axis, length), axis, inverse)
    return _joined(_normalized(stack, planned, norm, inverse))


def of_real(value: ir.Value, lengths: Lengths, axes: Axes, norm: str | None) -> ir.Value:
    """The last of the axes keeps only the frequencies that are not negative."""
    if is_complex(value):
        raise CompileError(f"the transform of real numbers got {dtype(value)}")
    planned = _planned(value, lengths, axes)
    *others, (last, count) = planned.items()
    stack = _along(_resized(_stacked(value), last, count), last, inverse=False)
    stack = _resized(stack, last, count // 2 + 1)
    for axis, length in others:
        stack = _along(_resized(stack, axis, length), axis, inverse=False)
    return _joined(_normalized(stack, planned, norm, inverse=False))


def to_real(value: ir.Value, lengths: Lengths, axes: Axes, norm: str | None) -> ir.Value:
    """The inverse of `of_real`. By default the last of the axes gets an even length."""
    planned = _planned(value, lengths, axes, is_half=True)
    *others, (last, count) = planned.items()
    stack = _resized(_stacked(value), last, count // 2 + 1)
    for axis, length in others:
        stack = _along(_resized(stack, axis, length), axis, inverse=True)
    # A frequency stands for its mirror image too, unless it is its own, and so has no phase.
    frequency, part = ops.iota(shape(stack), 1 + last), ops.iota(shape(stack), 0)
    is_own_image = logical_or(eq(frequency, 0), eq(mul(frequency, 2), count))
    stack = where(is_own_image, where(eq(part, 0), stack, 0), add(stack, stack))
    stack = _along(_resized(stack, last, count), last, inverse=True)
    return _normalized(views.select(stack, 0, 0), planned, norm, inverse=True)


def _planned(
    value: ir.Value, lengths: Lengths, axes: Axes, is_half: bool = False
) -> dict[int, int]:
    """The length of the transform along each axis, in their order."""
    if not isinstance(lengths, Sequence | None):
        raise CompileError(f"expected a length for each axis, but got {lengths!r}")
    if axes is None:
        axes = range(-(rank(value) if lengths is None else len(lengths)), 0)
    if not (resolved := views.resolve_axes(axes, rank(value))):
        raise CompileError("a Fourier transform needs at least one axis")
    if lengths is not None and len(lengths) != len(resolved):
        raise CompileError(f"got {len(lengths)} length(s) for {len(resolved)} axes")
    planned = {}
    for axis, length in zip(resolved, lengths or [None] * len(resolved), strict=True):
        if length in (None, -1):
            length = shape(value)[axis]
            length = 2 * (length - 1) if is_half and axis == resolved[-1] else length
        if isinstance(length, sizes.Symbolic):
            raise CompileError(
                f"the length of a Fourier transform must be static, but is {length}; give a "
                "fixed one, to which the input is padded or cut, or compile for each length"
            )
        if type(length) is not int or not 1 <= length <= _LONGEST:
            raise CompileError(
                f"the length of a Fourier transform must be from 1 to {_LONGEST}, not {length!r}"
            )
        planned[axis] = length
    return planned


def _normalized(
    value: ir.Value, planned: dict[int, int], norm: str | None, inverse: bool
) -> ir.Value:
    if not isinstance(norm, str | None) or norm not in _FORWARD_POWERS:
        raise CompileError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    power = 1 - _FORWARD_POWERS[norm] if inverse else _FORWARD_POWERS[norm]
    return mul(value, math.prod(planned.values()) ** -power) if power else value


def _stacked(value: ir.Value) -> ir.Value:
    """The parts lie along a new first axis."""
    if is_complex(value):
        return creation.stack(parts(value))
    return views.unsqueeze(ops.cast(value, dtypes.widened(float_type(value))), 0)


def _joined(stack: ir.Value) -> ir.Value:
    return from_pairs(views.move_axes(stack, 0, -1))


def _resized(stack: ir.Value, axis: int, length: int) -> ir.Value:
    widths: list[tuple[Size, Size]] = [(0, 0)] * (rank(stack) - 1)
    widths[axis] = (0, length - shape(stack)[1 + axis])
    return padding.pad(stack, widths)


def _along(stack: ir.Value, axis: int, inverse: bool) -> ir.Value:
    moved = views.move_axes(stack, [0, 1 + axis], [-2, -1])
    return views.move_axes(_last_axis(moved, 1 if inverse else -1), [-2, -1], [0, 1 + axis])


def _last_axis(stack: ir.Value, sign: int) -> ir.Value:
    """From `[..., parts, length]` to `[..., 2, length]`. `sign` is that of the exponent."""
    *outer, count, length = shape(stack)
    assert isinstance(count, int)
    assert isinstance(length, int)
    rows = ops.reshape(stack, [sizes.product(outer), count, length])
    if length <= _LONGEST_MATMUL:
        rows = _by_matmul(rows, count, length, sign)
    elif radix := _radix(length):
        rows = _by_factors(rows, radix, length // radix, sign)
    else:
        rows = _by_convolution(rows, length, sign)
    return ops.reshape(rows, [*outer, 2, length])


def _radix(length: int) -> int | None:
    """The factor that makes all stages most alike. A prime has none."""
    even_share = math.log(length) / math.ceil(math.log2(length) / math.log2(_USUAL_RADIX))
    factors = (n for n in range(2, math.isqrt(length) + 1) if length % n == 0)
    return min(factors, key=lambda n: abs(math.log(n) - even_share), default=None)


def _roots(exponents: Array, order: int, sign: int) -> Array:
    """Powers of a root of unity. Quarter turns are taken out exactly, so no angle is large."""
    quarters, rest = np.divmod(4 * sign * (exponents % order) + order // 2, order)
    turns = np.array([1, 1j, -1, -1j])[quarters % 4]
    return np.asarray(turns * np.exp(0.5j * np.pi * ((rest - order // 2) / order)))


def _table(name: str, data: Array, kind: DType) -> ir.Value:
    """Transforms of one length share their tables, by name."""
    return scope.builder().weight(f"{TABLE_PREFIX}{name}_{kind}", data.astype(kind))


def _label(what: str, sign: int, *extents: int) -> str:
    return f"{'inverse_' * (sign > 0)}{what}{'x'.join(map(str, extents))}"


def _by_matmul(rows: ir.Value, count: int, length: int, sign: int) -> ir.Value:
    roots = _roots(np.outer(range(length), range(length)), length, sign)
    matrix = np.block([[roots.real, roots.imag], [-roots.imag, roots.real]])[: count * length]
    table = _table(_label("dft", sign, count, length), matrix, dtype(rows))
    return ops.matmul(views.flatten(rows, 1), table)


def _rotated(stack: ir.Value, name: str, factors: Array) -> ir.Value:
    """Multiplies `[..., 2, k]` by the complex numbers `[..., k]`."""
    cosines = _table(f"{name}_cos", factors.real[..., None, :], dtype(stack))
    sines = _table(f"{name}_sin", np.stack([-factors.imag, factors.imag], -2), dtype(stack))
    return add(mul(stack, cosines), mul(views.flip(stack, -2), sines))


def _by_factors(rows: ir.Value, radix: int, rest: int, sign: int) -> ir.Value:
    """Cooley and Tukey's: position `p*rest + q` reaches frequency `j + radix*k`."""
    by_q_and_p = ops.transpose(views.unflatten(rows, 2, [radix, rest]), [0, 3, 1, 2])
    twiddles = _roots(np.outer(range(rest), range(radix)), radix * rest, sign)
    name = _label("twiddles", sign, rest, radix)
    by_q_and_j = _rotated(_last_axis(by_q_and_p, sign), name, twiddles)
    by_j_and_k = _last_axis(ops.transpose(by_q_and_j, [0, 3, 2, 1]), sign)
    return ops.transpose(by_j_and_k, [0, 2, 3, 1])


def _by_convolution(rows: ir.Value, length: int, sign: int) -> ir.Value:
    """Bluestein's: `2*j*k` is `j*j + k*k - (k - j)**2`, which makes the sum a convolution."""
    padded = _smooth_length(2 * length - 1)
    chirp, name = _roots(np.arange(length) ** 2, 2 * length, sign), _label("chirp", sign, length)
    taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    rows = _rotated(padding.pad(rows, [(0, 2 - shape(rows)[1]), (0, 0)]), name, chirp)
    spectrum = _last_axis(padding.pad(rows, [(0, padded - length)]), -1)
    spectrum = _rotated(spectrum, f"{name}_spectrum", np.fft.fft(taps) / padded)
    return _rotated(views.narrow(_last_axis(spectrum, 1), -1, 0, length), name, chirp)


def _smooth_length(least: int) -> int:
    """The first that is a power of two times a small odd factor."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))


def frequencies(count: Size, spacing: float, kind: DType | None, is_half: bool = False) -> ir.Value:
    """In cycles for each unit of the spacing, in the order of a transform's results."""
    if not isinstance(count, int | sizes.Symbolic):
        raise CompileError(f"the length must be an integer, not {count!r}")
    scope.require_at_most(0, count, f"the length {count} is negative")
    index = creation.positions(count // 2 + 1 if is_half else count)
    signed = index if is_half else where(lt(index, (count + 1) // 2), index, sub(index, count))
    span = mul(convert(count, F64), spacing)
    return ops.cast(div(ops.cast(signed, F64), span), F32 if kind is None else kind)


def shift(value: ir.Value, axes: views.Axes, inverse: bool = False) -> ir.Value:
    """Moves the frequency 0 to the middle, or back."""
    chosen = views.resolve_axes(axes, rank(value))
    amounts = [(shape(value)[axis] + inverse) // 2 for axis in chosen]
    return creation.roll(value, amounts, chosen) if chosen else value
