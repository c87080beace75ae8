"""Discrete Fourier transforms, with the names and arguments of `numpy.fft`.

`n` and `s` are lengths, to which the input is cut or padded with zeros. `norm` is "backward", the
default, "ortho" or "forward": the direction that divides by the length. Results are in double
precision if the input is, and else in single.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir
from numpy import dtype as numpy_dtype
from numpy.typing import DTypeLike

from oarlock.functions import Data, Length, asarray
from oarlock.op_builders import fourier
from oarlock.tensors.tensor import Axes, Tensor, apply

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "ifft", "ifft2", "ifftn", "ifftshift", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip


def _family(
    prefix: str, summary: str, build: Callable[..., ir.Value], *settings: Any
) -> tuple[Callable[..., Tensor], ...]:
    """The transform along one axis, along two, and along any number."""

    def run(suffix: str, x: Data, lengths: Any, axes: Any, dim: Any, norm: str | None) -> Tensor:
        axes = axes if dim is None else dim
        if not suffix:
            lengths, axes = [lengths], [axes]
        return apply(prefix + suffix, build, asarray(x), lengths, axes, norm, *settings)

    def one(
        x: Data,
        /,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        *,
        dim: int | None = None,
    ) -> Tensor:
        return run("", x, n, axis, dim, norm)

    def several(suffix: str, usual: Sequence[int] | None) -> Callable[..., Tensor]:
        def function(
            x: Data,
            /,
            s: Sequence[int] | None = None,
            axes: Sequence[int] | None = usual,
            norm: str | None = None,
            *,
            dim: Sequence[int] | None = None,
        ) -> Tensor:
            return run(suffix, x, s, axes, dim, norm)

        return function

    family = {"": one, "2": several("2", (-2, -1)), "n": several("n", None)}
    for suffix, function in family.items():
        function.__name__ = function.__qualname__ = prefix + suffix
        function.__doc__ = summary
    return tuple(family.values())


fft, fft2, fftn = _family("fft", "The transform of complex or real numbers.", fourier.transform)
ifft, ifft2, ifftn = _family("ifft", "The inverse transform.", fourier.transform, True)
rfft, rfft2, rfftn = _family(
    "rfft", "Of real numbers. The last axis keeps `n // 2 + 1` frequencies.", fourier.of_real
)
irfft, irfft2, irfftn = _family(
    "irfft", "To real numbers. By default the last axis gets an even length.", fourier.to_real
)


def _frequencies(name: str, n: Length, d: float, dtype: DTypeLike | None) -> Tensor:
    kind = None if dtype is None else numpy_dtype(dtype)
    return apply(name, fourier.frequencies, n, d, kind, name == "rfftfreq", tensor_count=0)


def fftfreq(n: Length, d: float = 1.0, *, dtype: DTypeLike | None = None) -> Tensor:
    """The frequency of each result of `fft`, for samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, dtype)


def rfftfreq(n: Length, d: float = 1.0, *, dtype: DTypeLike | None = None) -> Tensor:
    """The frequency of each result of `rfft`, for samples that are `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype)


def fftshift(x: Data, /, axes: Axes = None, *, dim: Axes = None) -> Tensor:
    """Moves the frequency 0 to the middle."""
    return apply("fftshift", fourier.shift, asarray(x), axes if dim is None else dim)


def ifftshift(x: Data, /, axes: Axes = None, *, dim: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return apply("ifftshift", fourier.shift, asarray(x), axes if dim is None else dim, True)


def __dir__() -> list[str]:
    return __all__
