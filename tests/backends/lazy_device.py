"""A device plug-in that defers its work, and counts its transfers and its memory."""

import ctypes
import gc
import itertools
import subprocess
from pathlib import Path

import pytest

import oarlock
from oarlock_compiler.artifact.writer import write_artifact

RUNTIME = Path(__file__).parents[2] / "runtime"


class LazyDevice:
    def __init__(self, folder):
        self.path, self._folder, self._numbers = str(folder / "lazy.so"), folder, itertools.count()
        parts = [*(RUNTIME / "devices/cpu").glob("*.c")]
        flags = [
            "-shared",
            "-fPIC",
            "-D_GNU_SOURCE",
            f"-I{RUNTIME}/include",
            f"-I{RUNTIME}/devices",
        ]
        source = Path(__file__).with_name("lazy_device.c")
        subprocess.run(["cc", *flags, source, *parts, "-o", self.path], check=True)
        self.counts = (ctypes.c_int64 * 3).in_dll(ctypes.CDLL(self.path), "lazy_counts")

    def save(self, compiled):
        path = self._folder / f"{next(self._numbers)}.oar"
        write_artifact(getattr(compiled, "_contents", compiled), path)
        return path

    def load(self, compiled, **options):
        return oarlock.load(self.save(compiled), device=self.path, **options)

    def transfers(self, model, *inputs):
        """The uploads and the downloads of one call."""
        self.counts[:2] = 0, 0
        model(*inputs)
        return tuple(self.counts[:2])


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    device = LazyDevice(tmp_path_factory.mktemp("lazy"))
    yield device
    gc.collect()
    assert device.counts[2] == 0, "memory on the device has leaked"
