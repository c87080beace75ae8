"""ATen's Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from oarlock.op_builders import complexes, fourier
from oarlock.op_builders.fourier import Axes, Lengths
from oarlock.torch_import.lowerings.table import lower, lowers
from oarlock_dialects.sizes import Size

Transform = Callable[[ir.Value, Lengths, Axes, str | None], ir.Value]

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "forward": "backward"}
# The private ops number what they divide by: nothing, the length's root, or the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")


def _inverse(value: ir.Value, lengths: Lengths, axes: Axes, norm: str | None) -> ir.Value:
    return fourier.transform(value, lengths, axes, norm, inverse=True)


def _hermitian(value: ir.Value, lengths: Lengths, axes: Axes, norm: str | None) -> ir.Value:
    return fourier.to_real(complexes.conj(value), lengths, axes, _OPPOSITE_NORMS.get(norm, norm))


def _to_hermitian(value: ir.Value, lengths: Lengths, axes: Axes, norm: str | None) -> ir.Value:
    return complexes.conj(fourier.of_real(value, lengths, axes, _OPPOSITE_NORMS.get(norm, norm)))


def _family(name: str, build: Transform) -> None:
    lower(f"fft_{name}", lambda value, length, axis, norm: build(value, [length], [axis], norm))
    lower(f"fft_{name}2 fft_{name}n", build)


_family("fft", fourier.transform)
_family("ifft", _inverse)
_family("rfft", fourier.of_real)
_family("irfft", fourier.to_real)
_family("hfft", _hermitian)
_family("ihfft", _to_hermitian)
lower("fft_fftshift", fourier.shift)
lower("fft_ifftshift", lambda value, axes: fourier.shift(value, axes, inverse=True))
lower("fft_fftfreq", lambda count, d, dtype: fourier.frequencies(count, d, dtype))
lower("fft_rfftfreq", lambda count, d, dtype: fourier.frequencies(count, d, dtype, is_half=True))


@lowers("_fft_c2c")
def _between_complex(value: ir.Value, axes: Sequence[int], divisor: int, forward: bool) -> ir.Value:
    norm = _FORWARD_NORMS[divisor if forward else 2 - divisor]
    return fourier.transform(value, None, axes, norm, inverse=not forward) if axes else value


@lowers("_fft_r2c")
def _from_real(value: ir.Value, axes: Sequence[int], divisor: int, is_half: bool) -> ir.Value:
    build = fourier.of_real if is_half else fourier.transform
    return build(value, None, axes, _FORWARD_NORMS[divisor])


@lowers("_fft_c2r")
def _to_real(value: ir.Value, axes: Sequence[int], divisor: int, length: Size) -> ir.Value:
    return fourier.to_real(
        value, [*[None] * (len(axes) - 1), length], axes, _FORWARD_NORMS[2 - divisor]
    )
