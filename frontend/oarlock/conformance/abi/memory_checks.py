"""Opening, memory, transfers and their order."""

from __future__ import annotations

import itertools
from ctypes import byref, c_int64, sizeof

import numpy as np

from oarlock.conformance.abi import structures
from oarlock.conformance.abi.bench import (
    Bench,
    check,
    in_threads,
    must_fail,
    pattern,
    require_bytes,
)
from oarlock.conformance.abi.device import Queue, call, expire, part
from oarlock.conformance.abi.structures import Buffer
from oarlock.conformance.outcomes import FailureError, UnsupportedError

# The last is larger than a staging buffer is likely to be.
_SIZES = (1, 2, 3, 7, 16, 63, 64, 65, 255, 4095, 4097, (1 << 20) + 3, (9 << 20) + 1)
_OFFSETS = (0, 1, 3, 16, 61)
_MARGIN = 128
_PLACES = [*itertools.product(_SIZES[:-2], _OFFSETS), *((size, 5) for size in _SIZES[-2:])]


def _round_trip(queue: Queue, size: int, seed: int = 0) -> None:
    data = pattern(size, seed)
    require_bytes(queue.read(queue.holding(data)), data, "an `upload` and then a `download`")


@check("open.several")
def _open_several(bench: Bench) -> None:
    """Each model opens the device, and may outlive another."""
    with bench.library.open(threads=1) as device, device.queue() as queue:
        kept = queue.holding(pattern(100))
        with bench.queue() as other:
            _round_trip(other, 100, seed=1)
        require_bytes(queue.read(kept), pattern(100), "opening and closing the device once more")


@check("open.absent_number")
def _open_absent(bench: Bench) -> None:
    if not bench.library.api.flags & structures.IS_NUMBERED:
        raise UnsupportedError("the device is not numbered")
    with must_fail("opening device 1000000", structures.UNSUPPORTED), bench.library.open(10**6):
        pass


@check("memory.sizes")
def _sizes(bench: Bench) -> None:
    with bench.queue() as queue:
        for size in _SIZES:
            _round_trip(queue, size)


@check("memory.distinct")
def _distinct(bench: Bench) -> None:
    with bench.queue() as queue:
        buffers = [queue.holding(pattern(1 + 37 * number)) for number in range(100)]
        for buffer in buffers:
            require_bytes(queue.read(buffer), pattern(buffer.size), "one of 100 allocations")


@check("memory.of_the_host")
def _host_memory(bench: Bench) -> None:
    if not bench.library.api.flags & structures.USES_HOST_MEMORY:
        raise UnsupportedError("the device has memory of its own")
    with bench.queue() as queue:
        if any(queue.allocate(size).memory % 64 for size in _SIZES):
            raise FailureError("`allocate` gave an address that is no multiple of 64")
        source, destination = pattern(99), pattern(99, 1)
        queue.copy(*(Buffer(array.ctypes.data, 0, 99) for array in (source, destination)))
        queue.finish()
        require_bytes(destination, source, "a `copy` between addresses of the host")


@check("memory.exhausted")
def _exhausted(bench: Bench) -> None:
    with bench.queue() as queue:
        for size in (1 << 60, (1 << 64) - 1):
            with must_fail(f"`allocate` of {size} bytes", structures.OUT_OF_MEMORY):
                queue.allocate(size)
        _round_trip(queue, 100)


@check("upload.offsets")
def _upload(bench: Bench) -> None:
    with bench.queue() as queue:
        for size, offset in _PLACES:
            old, new = (pattern(size + _MARGIN, seed) for seed in (0, 1))
            buffer, within = queue.holding(old), slice(offset, offset + size)
            queue.upload(new[within], part(buffer, offset, size))
            actual = queue.read(buffer)
            old[within] = new[within]
            require_bytes(actual, old, f"an `upload` of {size} bytes to offset {offset}", within)


@check("download.offsets")
def _download(bench: Bench) -> None:
    with bench.queue() as queue:
        for size, offset in _PLACES:
            stored, host = (pattern(size + _MARGIN, seed) for seed in (0, 1))
            expected, within = host.copy(), slice(offset, offset + size)
            expected[within] = stored[within]
            queue.download(part(queue.holding(stored), offset, size), host[within])
            queue.finish()
            what = f"a `download` of {size} bytes from offset {offset}"
            require_bytes(host, expected, what, within)


@check("copy.offsets")
def _copy(bench: Bench) -> None:
    with bench.queue() as queue:
        for (size, offset), origin in itertools.product(_PLACES, (0, 7)):
            old, within = pattern(size + _MARGIN), slice(offset, offset + size)
            new = np.roll(pattern(size + _MARGIN, 1), origin - offset)
            buffer = queue.holding(old)
            queue.copy(part(queue.holding(new), origin, size), part(buffer, offset, size))
            actual = queue.read(buffer)
            old[within] = new[origin : origin + size]
            what = f"a `copy` of {size} bytes from offset {origin} to offset {offset}"
            require_bytes(actual, old, what, within)


@check("copy.overlap")
def _overlap(bench: Bench) -> None:
    with bench.queue() as queue:
        shifts = ((0, 1), (1, 0), (0, 64), (64, 0), (3, 40), (16, 16))
        for size, (origin, offset) in itertools.product((2, 65, 4097, (1 << 20) + 3), shifts):
            data, within = pattern(size + _MARGIN), slice(offset, offset + size)
            buffer = queue.holding(data)
            queue.copy(part(buffer, origin, size), part(buffer, offset, size))
            actual = queue.read(buffer)
            data[within] = data[origin : origin + size].copy()
            what = f"a `copy` of {size} bytes from offset {origin} to {offset} of one allocation"
            require_bytes(actual, data, what, within)


@check("ordering.transfers")
def _ordering(bench: Bench) -> None:
    """Each command overwrites what an earlier one reads, with no `synchronize` between them."""
    with bench.queue() as queue:
        queue.finish()
        first, second = queue.allocate(50_001), queue.allocate(50_001)
        downloads = []
        for turn in range(40):
            queue.upload(pattern(first.size, turn), first)
            queue.copy(first, second)
            downloads.append(queue.download(second))
        queue.finish()
        for turn, data in enumerate(downloads):
            what = f"turn {turn} of `upload`, `copy` and `download`, queued all at once,"
            require_bytes(data, pattern(first.size, turn), what)


@check("ordering.queues")
def _queues(bench: Bench) -> None:
    """Weights are uploaded by one queue, and outlive it."""
    with bench.library.open() as device, device.memory(1000) as weights:
        with device.queue() as queue:
            queue.upload(pattern(1000), weights)
            queue.finish()
        with device.queue() as queue:
            require_bytes(queue.read(weights), pattern(1000), "an `upload` by another queue")


@check("threads.transfers")
def _threads(bench: Bench) -> None:
    with bench.library.open() as device:

        def work(thread: int) -> None:
            for turn in range(30):
                with device.queue() as queue:
                    _round_trip(queue, 70_001, 30 * thread + turn)

        in_threads(4, work)


@check("borrowing.strided_copy")
def _strided_copy(bench: Bench) -> None:
    borrowing = bench.library.extension("borrowing")
    with bench.queue() as queue:
        data = pattern(5 * 7 * 4)
        source, destination = queue.holding(data), queue.allocate(data.size)
        queue.finish()
        call(borrowing, "borrow", queue.handle, source.memory, source.size)
        # The transpose of five rows of seven elements, from the last row to the first.
        shape, strides = (c_int64 * 2)(7, 5), (c_int64 * 2)(4, -28)
        size, start = sizeof(structures.StridedCopy), source.memory + 4 * 28
        copy = structures.StridedCopy(size, start, destination.memory, 4, 2, shape, strides, None)
        call(borrowing, "copy_strided", queue.handle, byref(copy))
        expire(copy, shape, strides)
        expected = data.reshape(5, 7, 4)[::-1].transpose(1, 0, 2).reshape(-1)
        require_bytes(queue.read(destination), expected, "a transposing `copy_strided`")
