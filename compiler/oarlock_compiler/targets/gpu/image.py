"""A module, and what a device must know to launch its kernels. See docs/artifact-format.md."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock_compiler.backend import WordWriter

_MAGIC = b"OARGPU"
_VERSION = 1
_MODULE_ALIGNMENT = 64


@dataclass(frozen=True)
class TensorMap:
    """What is fixed of a tensor map. Its offset, extents and strides are scalars of the launch."""

    buffer: int
    element_bytes: int
    swizzle_bytes: int
    box: tuple[int, int, int, int]


@dataclass(frozen=True)
class KernelInfo:
    symbol: str
    threads: int
    shared_bytes: int
    persistent: bool
    buffers: int
    scalars: int
    tensor_maps: tuple[TensorMap, ...] = ()


def encode_image(kernels: Sequence[KernelInfo], module: bytes) -> bytes:
    words = WordWriter()

    def write_map(entry: TensorMap) -> None:
        for number in (entry.buffer, entry.element_bytes, entry.swizzle_bytes, *entry.box):
            words.integer(number)

    def write_kernel(kernel: KernelInfo) -> None:
        words.string(kernel.symbol)
        for number in (kernel.threads, kernel.shared_bytes, kernel.persistent):
            words.integer(number)
        words.integer(kernel.buffers)
        words.integer(kernel.scalars)
        words.each(kernel.tensor_maps, write_map)

    words.bits(_MAGIC)
    words.integer(_VERSION)
    words.each(kernels, write_kernel)
    words.integer(len(module))
    return bytes(words.data) + bytes(-len(words.data) % _MODULE_ALIGNMENT) + module
