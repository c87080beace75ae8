"""A device's table as Python objects. They release in the order that the runtime does."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_void_p, sizeof
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.conformance.abi import structures
from oarlock.conformance.abi.structures import OK, STATUS_NAMES, Buffer
from oarlock.conformance.outcomes import FailureError, UnsupportedError
from oarlock.conformance.workers import doing
from oarlock_dialects.dtypes import Array
from oarlock_runtime import _native


class DeviceCallError(FailureError):
    def __init__(self, function: str, status: int, cause: str) -> None:
        name = f"OAR_DEVICE_{STATUS_NAMES[status]}" if status in STATUS_NAMES else status
        super().__init__(f"`{function}` returned {name}: {cause or '(no message)'}")
        self.status, self.cause = status, cause


def call(table: Any, function: str, *arguments: object) -> None:
    error = structures.DeviceError()
    doing(f"in the device's `{function}`")
    if (status := getattr(table, function)(*arguments, error)) != OK:
        raise DeviceCallError(function, status, error.value.decode(errors="replace"))


def release(table: Any, function: str, *arguments: object) -> None:
    doing(f"in the device's `{function}`")
    getattr(table, function)(*arguments)


def expire(*given: Any) -> None:
    """What a function was given is only borrowed, so a device that keeps it must show."""
    for item in given:
        ctypes.memset(byref(item), 0, sizeof(item))


@dataclass(frozen=True)
class Library:
    api: Any
    index: int

    @staticmethod
    def find(choice: str) -> Library:
        doing("loading the device library")
        address, index = _native.find_device(os.fsencode(choice))
        return Library(structures.Api.from_address(address), index)

    def extension(self, name: str) -> Any:
        kind, table = structures.EXTENSIONS[name]
        address = self.api.extensions
        while address and (link := structures.Extension.from_address(address)).type != kind:
            address = link.next
        if not address:
            raise UnsupportedError(f"the device has no {name} extension")
        return table.from_address(address)

    @contextlib.contextmanager
    def open(self, index: int | None = None, threads: int = 0) -> Iterator[Device]:
        options = structures.Options(sizeof(structures.Options), threads, self.index)
        options.index = self.index if index is None else index
        handle = c_void_p()
        call(self.api, "open", byref(options), byref(handle))
        expire(options)
        try:
            yield Device(self.api, handle)
        finally:
            release(self.api, "close", handle)


@dataclass(frozen=True)
class Device:
    api: Any
    handle: c_void_p

    @contextlib.contextmanager
    def _created(self, create: str, destroy: str, *arguments: object) -> Iterator[c_void_p]:
        created = c_void_p()
        call(self.api, create, self.handle, *arguments, byref(created))
        try:
            yield created
        finally:
            owner = [] if destroy == "destroy_queue" else [self.handle]
            release(self.api, destroy, *owner, created)

    @contextlib.contextmanager
    def memory(self, size: int) -> Iterator[Any]:
        with self._created("allocate", "deallocate", size) as memory:
            yield Buffer(memory, 0, size)

    @contextlib.contextmanager
    def queue(self) -> Iterator[Queue]:
        with self._created("create_queue", "destroy_queue") as handle:
            queue = Queue(self, handle)
            try:
                yield queue
            finally:
                queue.drain()

    @contextlib.contextmanager
    def program(
        self, data: bytes, architecture: str, features: Sequence[str], symbols: Sequence[str]
    ) -> Iterator[c_void_p]:
        # The runtime maps the code, so it starts on a page.
        room = np.zeros(len(data) + 4096, np.uint8)
        aligned = room[-room.ctypes.data % 4096 :][: len(data)]
        aligned[:] = np.frombuffer(data, np.uint8)
        code = structures.Code(
            sizeof(structures.Code),
            architecture.encode(),
            *_strings(features),
            aligned.ctypes.data,
            len(data),
            *_strings(symbols),
        )
        with self._created("load_program", "unload_program", byref(code)) as program:
            yield program


def _strings(texts: Sequence[str]) -> tuple[Any, int]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts)), len(texts)


def part(buffer: Any, offset: int, size: int) -> Any:
    assert offset + size <= buffer.size
    return Buffer(buffer.memory, buffer.offset + offset, size)


class Queue:
    """It owns the memory that it allocates, which lasts until the queue is drained."""

    def __init__(self, device: Device, handle: c_void_p) -> None:
        self.device, self.handle = device, handle
        self._host_memory: list[Array] = []
        self._allocations = contextlib.ExitStack()

    def allocate(self, size: int) -> Any:
        return self._allocations.enter_context(self.device.memory(size))

    def holding(self, data: Array) -> Any:
        buffer = self.allocate(data.nbytes)
        self.upload(data, buffer)
        return buffer

    def upload(self, data: Array, destination: Any) -> None:
        assert data.nbytes == destination.size and data.flags.c_contiguous
        self._host_memory.append(data)
        given = part(destination, 0, destination.size)
        call(self.device.api, "upload", self.handle, data.ctypes.data, byref(given))
        expire(given)

    def download(self, source: Any, into: Array | None = None) -> Array:
        """The bytes are there after `synchronize`."""
        into = np.full(source.size, 0xA5, np.uint8) if into is None else into
        self._host_memory.append(into)
        given = part(source, 0, source.size)
        call(self.device.api, "download", self.handle, byref(given), into.ctypes.data)
        expire(given)
        return into

    def copy(self, source: Any, destination: Any) -> None:
        given = [part(buffer, 0, buffer.size) for buffer in (source, destination)]
        call(self.device.api, "copy", self.handle, *map(byref, given))
        expire(*given)

    def read(self, source: Any) -> Array:
        data = self.download(source)
        self.finish()
        return data

    def synchronize(self) -> tuple[int, int, int]:
        """The fault's code, value and bound."""
        fault = structures.Fault(-1, -1, -1)
        call(self.device.api, "synchronize", self.handle, byref(fault))
        self._host_memory.clear()
        return fault.code, fault.value, fault.bound

    def finish(self) -> None:
        if code := self.synchronize()[0]:
            raise FailureError(f"`synchronize` must set the fault's code to 0, and it is {code}")

    def drain(self) -> None:
        with self._allocations, contextlib.suppress(DeviceCallError):
            self.synchronize()
