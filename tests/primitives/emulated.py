"""Builds CUDA source for the host, and launches its kernels as the simt device would."""

import ctypes
import functools
import re
import tempfile
from pathlib import Path

import numpy as np
from primitive_checks import PLAIN, kernel_source, with_primitives

from oarlock_compiler.targets.cuda.host_compiler import EMULATOR, compile_for_host

DEVICE = EMULATOR.with_name("device")


class Violation(Exception):
    pass


def kernel_names(source):
    return re.findall(r"^OAR_KERNEL\(\d+, \d+\)\s+(\w+)\(", source, re.MULTILINE)


def aligned_copy(array):
    raw = np.empty(array.nbytes + 16, np.uint8)
    copy = raw[-raw.ctypes.data % 16 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Library:
    def __init__(self, source, warp_size=32, plain=(), emulator=EMULATOR):
        code = compile_for_host(source, kernel_names(source), warp_size, plain, emulator=emulator)
        # The file stays, since the loader would take another of its name for the same library.
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name, "kernels.so")
        path.write_bytes(code)
        self.handle = ctypes.CDLL(str(path))

    def run(self, launch, seed=0):
        """Returns the buffers as the kernel leaves them."""
        buffers = [aligned_copy(buffer) for buffer in launch.buffers]
        self.run_blocks(launch, buffers, 0, launch.blocks, seed)
        return buffers

    def run_blocks(self, launch, buffers, first, stop, seed=0):
        regions = [*buffers, np.zeros(0, np.uint8), np.zeros(1, np.uint64)]
        values = [[region.ctypes.data] for region in regions]
        for each in launch.maps:
            address = buffers[each.buffer].ctypes.data + each.offset
            sizes = [*each.extents, *each.strides, *each.box]
            values.append([address, each.element_bytes, each.swizzle_bytes, *sizes, 0, 0])
        values += [[scalar] for scalar in launch.scalars]
        parameters = [_words(value) for value in values]
        sizes = [
            launch.blocks,
            launch.threads,
            launch.shared_bytes,
            first,
            stop,
            seed,
            len(regions),
        ]
        memory = [word for region in regions for word in (region.ctypes.data, region.nbytes)]
        message = ctypes.create_string_buffer(512)
        kernel = self.handle[f"{launch.symbol}_on_host"]
        addresses = _words([ctypes.addressof(parameter) for parameter in parameters])
        if kernel(addresses, _words(sizes), _words(memory), message):
            raise Violation(message.value.decode())

    def check(self, check, seed=0):
        check.verify(self.run(check.launch, seed))


def _words(values):
    return (ctypes.c_uint64 * len(values))(*values)


def library_of(kernels, **options):
    return Library(with_primitives(DEVICE, kernels), **options)


@functools.cache
def primitive_kernels(warp_size=32, emulator=EMULATOR):
    plain = [f"check_{name}" for name in PLAIN]
    return Library(kernel_source(DEVICE), warp_size, plain, emulator)
