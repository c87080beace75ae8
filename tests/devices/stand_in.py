"""Builds and controls the stand-in for NVIDIA's driver. As a script, it builds it in a folder."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TOOLKIT = Path(
    str(importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13"))
)
LEGACY_STREAM = 1
OUT_OF_MEMORY = 2


def build(folder: Path) -> Path:
    library = folder / "libcuda.so.1"
    # As one unit, so that the standard headers are read once.
    sources = sorted(Path(__file__).with_name("driver").glob("*.cpp"))
    unit = "".join(f'#include "{source}"\n' for source in sources)
    flags = ["-std=c++17", "-Wall", "-Wextra", "-shared", "-fPIC", "-isystem", TOOLKIT / "include"]
    # With its own C++ library it can throw inside a C program that runs under ASan.
    linking = ["-static-libstdc++", "-Wl,-soname,libcuda.so.1,-Bsymbolic,--exclude-libs,ALL"]
    command = ["c++", *flags, *linking, "-xc++", "-", "-o", library]
    subprocess.run(command, input=unit, text=True, check=True)
    return library


def build_with_nccl(folder: Path) -> tuple[Path, Path]:
    tests = Path(__file__).parents[1]
    driver, nccl = build(folder), folder / "libnccl.so.2"
    headers = [TOOLKIT / "include", Path(sys.prefix, "oracles/nvidia/nccl/include")]
    flags = ["-std=c++17", "-Wall", "-Wextra", "-fwrapv", "-shared", "-fPIC"]
    flags += [*(f"-isystem{path}" for path in headers), "-I", tests.parent / "runtime/devices"]
    linking = [driver, "-Wl,-soname,libnccl.so.2", "-o", nccl]
    subprocess.run(["c++", *flags, tests / "ranks/nccl_stand_in.cpp", *linking], check=True)
    return driver, nccl


class Driver:
    """Once this has been used, the runtime finds the stand-in under the driver's name."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        library = ctypes.CDLL(str(self.path))
        library.stand_in_report.restype = ctypes.c_char_p
        return library

    def status(self, function: str, *arguments: Any) -> int:
        widened = [ctypes.c_int64(x) if isinstance(x, int) else x for x in arguments]
        return int(getattr(self._library, function)(*widened))

    def call(self, function: str, *arguments: Any) -> None:
        status = self.status(function, *arguments)
        assert status == 0, f"{function} gave {status}: {self.report('violations')}"

    def create(self, function: str, *arguments: Any) -> int:
        """Calls a function whose first parameter receives a handle."""
        handle = ctypes.c_uint64()
        self.call(function, ctypes.byref(handle), *arguments)
        return handle.value

    def set(self, **settings: int) -> None:
        for name, value in settings.items():
            self.status("stand_in_set", name.encode(), value)

    def report(self, topic: str) -> str:
        return str(self._library.stand_in_report(topic.encode()).decode())

    def calls(self) -> Counter[str]:
        """Those made since this was last asked."""
        rows = map(str.split, self.report("calls").splitlines())
        return Counter({name.removesuffix("_v2"): int(count) for name, count in rows})

    def live(self) -> Counter[str]:
        return Counter(self.report("live").split())

    def retain(self, gpu: int) -> int:
        self.call("cuInit", 0)
        return self.create("cuDevicePrimaryCtxRetain", gpu)

    def release(self, gpu: int) -> None:
        self.call("cuDevicePrimaryCtxRelease_v2", gpu)

    @contextlib.contextmanager
    def context(self, gpu: int = 0) -> Iterator[int]:
        context = self.retain(gpu)
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield context
        finally:
            self.create("cuCtxPopCurrent_v2")
            self.release(gpu)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
