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


_AVX2 = ("sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Where Linux's name for an extension is not LLVM's.
_LINUX_FLAGS = {"sse4.2": "sse4_2", "bmi": "bmi1", "lzcnt": "abm", "neon": "asimd"}

# For each architecture, the most capable first.
PROCESSORS = {
    "x86-64-v4": Processor("x86_64", "x86-64-v4", _AVX512, 64, 32, 1 << 20),
    "x86-64-v3": Processor("x86_64", "x86-64-v3", _AVX2, 32, 16, 512 << 10),
    "aarch64": Processor("aarch64", "generic", ("neon",), 16, 32, 1 << 20),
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
