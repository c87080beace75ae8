"""Descriptions of processors. Tile sizes follow from these and nothing else."""

from __future__ import annotations

import dataclasses
import functools
import platform
from dataclasses import dataclass
from pathlib import Path

from oarlock_dialects.errors import CompileError


@dataclass(frozen=True)
class Processor:
    architecture: str
    # LLVM's name for the instruction set, and the extensions in it that the runtime checks.
    instruction_set: str
    features: tuple[str, ...]
    vector_bytes: int
    vector_registers: int
    # For each core.
    l2_bytes: int
    # LLVM's instruction that sums the products of integers within each 32 bits, and the type of
    # its first factor. With none, that is written in plain operations.
    dot_intrinsic: str | None = None
    dot_factor: str = "i16"

    def extended(self, feature: str, dot_intrinsic: str, dot_factor: str) -> Processor:
        features = (*self.features, feature)
        return dataclasses.replace(
            self, features=features, dot_intrinsic=dot_intrinsic, dot_factor=dot_factor
        )


_AVX2 = ("sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Where Linux's name for an extension is not LLVM's.
_LINUX_FLAGS = {
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avxvnni": "avx_vnni",
    "avx512vnni": "avx512_vnni",
    "neon": "asimd",
    "dotprod": "asimddp",
}

_V4 = Processor("x86_64", "x86-64-v4", _AVX512, 64, 32, 1 << 20, "llvm.x86.avx512.pmaddw.d.512")
_V3 = Processor("x86_64", "x86-64-v3", _AVX2, 32, 16, 512 << 10, "llvm.x86.avx2.pmadd.wd")
_ARM = Processor("aarch64", "generic", ("neon",), 16, 32, 1 << 20)

# For each architecture, the most capable first.
PROCESSORS = {
    "x86-64-v4+vnni": _V4.extended("avx512vnni", "llvm.x86.avx512.vpdpbusd.512", "u8"),
    "x86-64-v4": _V4,
    "x86-64-v3+vnni": _V3.extended("avxvnni", "llvm.x86.avx512.vpdpbusd.256", "u8"),
    "x86-64-v3": _V3,
    "aarch64+dotprod": _ARM.extended("dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", "i8"),
    "aarch64": _ARM,
}


def find_processor(name: str) -> Processor:
    """An empty name means this machine."""
    if name and name not in PROCESSORS:
        raise CompileError(f"unknown processor {name!r}; choose from {', '.join(PROCESSORS)}")
    return PROCESSORS[name] if name else _this_machine()


@functools.cache
def _this_machine() -> Processor:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    for processor in PROCESSORS.values():
        present = all(_LINUX_FLAGS.get(feature, feature) in flags for feature in processor.features)
        if present and processor.architecture == platform.machine():
            return dataclasses.replace(processor, l2_bytes=_l2_bytes() or processor.l2_bytes)
    raise CompileError("this processor has neither AVX2 with FMA nor NEON; name another target")


def _l2_bytes() -> int | None:
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(text.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return None
