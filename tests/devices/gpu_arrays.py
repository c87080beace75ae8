"""An application's tensors on the stand-in's GPUs, through DLPack, as PyTorch would have them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from stand_in import LEGACY_STREAM, Driver

CUDA = 2


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def tensor_in(capsule: object) -> DLTensor:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )(capsule)
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, name)
    return DLTensor.from_address(address + (32 if name == b"dltensor_versioned" else 0))


class Download:
    """A read of device memory, which has only been queued until `result` is called."""

    def __init__(self, driver: Driver, gpu: int, address: int, size: int, stream: int) -> None:
        self._driver, self._gpu, self._size, self._stream = driver, gpu, size, stream
        with driver.context(gpu):
            self._pinned = driver.create("cuMemHostAlloc", size + 1, 0)
            if size:
                driver.call("cuMemcpyDtoHAsync_v2", self._pinned, address, size, stream)

    def result(self, dtype: Any) -> NDArray[Any]:
        with self._driver.context(self._gpu):
            self._driver.call("cuStreamSynchronize", self._stream)
            data = ctypes.string_at(self._pinned, self._size)
            self._driver.call("cuMemFreeHost", self._pinned)
        return np.frombuffer(data, dtype)


def start_reading(driver: Driver, output: Any, stream: int = LEGACY_STREAM) -> Download:
    capsule = output.__dlpack__(stream=stream, max_version=(1, 0))
    tensor = tensor_in(capsule)
    assert (tensor.device_type, tensor.device_id) == output.__dlpack_device__()
    assert (tensor.device_type, tuple(tensor.shape[: tensor.ndim])) == (CUDA, output.shape)
    size = int(np.prod(output.shape)) * tensor.bits // 8
    return Download(driver, tensor.device_id, tensor.data + tensor.byte_offset, size, stream)


def to_host(driver: Driver, output: Any) -> NDArray[Any]:
    return start_reading(driver, output).result(output.dtype).reshape(output.shape)


class GpuArray:
    """`view(base)`, on a GPU. It is written on a stream of its own, and that is left pending."""

    def __init__(
        self,
        driver: Driver,
        base: NDArray[Any],
        view: Callable[[NDArray[Any]], NDArray[Any]] = lambda whole: whole,
        gpu: int = 0,
    ) -> None:
        self._driver, self._gpu, self._base, self._view = driver, gpu, base, view(base)
        self.device_type, self._is_pending = CUDA, True
        driver.retain(gpu)
        with driver.context(gpu):
            self._memory = driver.create("cuMemAlloc_v2", base.nbytes + 1)
            self._pinned = driver.create("cuMemHostAlloc", base.nbytes + 1, 0)
            self._stream = driver.create("cuStreamCreate", 1)
            self._written = driver.create("cuEventCreate", 0)
            ctypes.memmove(self._pinned, base.tobytes(), base.nbytes)
            transfer = (self._memory, self._pinned, base.nbytes, self._stream)
            driver.call("cuMemcpyHtoDAsync_v2", *transfer)
            driver.call("cuEventRecord", self._written, self._stream)
        self.address = self._memory + self._view.ctypes.data - base.ctypes.data

    def __del__(self) -> None:
        with self._driver.context(self._gpu):
            self._driver.call("cuMemFree_v2", self._memory)
            self._driver.call("cuMemFreeHost", self._pinned)
            self._driver.call("cuStreamDestroy_v2", self._stream)
            self._driver.call("cuEventDestroy_v2", self._written)
        self._driver.release(self._gpu)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device_type, self._gpu

    def __dlpack__(self, *, stream: int | None = -1, max_version: Any = None) -> object:
        if stream != -1 and self._is_pending:
            with self._driver.context(self._gpu):
                self._driver.call("cuStreamWaitEvent", stream or LEGACY_STREAM, self._written, 0)
        capsule = self._view.__dlpack__(max_version=max_version)
        tensor = tensor_in(capsule)
        tensor.data, tensor.byte_offset = self.address, 0
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule

    def wait(self) -> None:
        """After this, exporting the array makes no call of the driver."""
        with self._driver.context(self._gpu):
            self._driver.call("cuStreamSynchronize", self._stream)
        self._is_pending = False

    def whole(self) -> NDArray[Any]:
        """What the memory of `base` holds now."""
        read = Download(self._driver, self._gpu, self._memory, self._base.nbytes, self._stream)
        return read.result(self._base.dtype).reshape(self._base.shape)
