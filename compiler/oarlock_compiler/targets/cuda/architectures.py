"""The GPUs that Oarlock builds for."""

from __future__ import annotations

from dataclasses import dataclass

from oarlock_dialects.errors import CompileError


@dataclass(frozen=True)
class Architecture:
    # NVRTC's name for it.
    code: str
    # Those of its best-known chip.
    multiprocessors: int
    # The most that a block may have, on every chip that runs the code.
    shared_bytes: int
    has_wgmma: bool = False
    converts_e4m3: bool = True
    # Whether mma.sync multiplies FP8, MXFP8 and NVFP4. sm_90 and sm_100 only emulate the first.
    has_narrow_mma: bool = False


ARCHITECTURES = {
    "sm_80": Architecture("sm_80", 108, 99 << 10, converts_e4m3=False),
    "sm_90": Architecture("sm_90a", 132, 227 << 10, has_wgmma=True),
    "sm_100": Architecture("sm_100a", 148, 227 << 10),
    "sm_120": Architecture("sm_120a", 170, 99 << 10, has_narrow_mma=True),
}


def find_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        problem = f"unknown GPU architecture {name!r}" if name else "name a GPU, as in cuda:sm_90"
        raise CompileError(f"{problem}; choose from {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]
