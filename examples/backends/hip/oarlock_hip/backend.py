"""The CUDA source, with other primitives and another compiler."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from oarlock_compiler.backend import Binary, Chip, CompileError, Program, code_module
from oarlock_compiler.targets.cuda.source import ported_source
from oarlock_compiler.targets.gpu.backend import GpuBackend
from oarlock_hip import clang
from oarlock_hip.mfma import LowerToHip

_ARCHITECTURE = "gfx942"
_HEADERS = ("primitives.h", "mfma.h")


@dataclass(frozen=True)
class HipBackend(GpuBackend):
    """AMD's gfx942, through clang. It only compiles: there is no device library."""

    api_version = 1
    listing_suffix = ".hip"
    lowering_pass = LowerToHip

    def __post_init__(self) -> None:
        if self.variant not in ("", _ARCHITECTURE):
            raise CompileError(f"hip has no variant {self.variant!r}; it has only {_ARCHITECTURE}")

    def chip(self) -> Chip:
        return Chip(warp_size=64, memories={"shared": 64 << 10})

    def multiprocessors(self) -> int:
        """The compute units of an MI300X."""
        return 304

    def require_tools(self) -> None:
        clang.require_clang()

    def listing(self, program: Program) -> str:
        headers = (Path(__file__).with_name(name).read_text() for name in _HEADERS)
        return ported_source(code_module(program), "\n".join(headers))

    def binary(self, program: Program) -> Binary:
        source = self.listing(program)
        module = clang.compile_code_object(source, _ARCHITECTURE)
        files = {"kernels.hsaco": module}
        return Binary(
            self.image(program, module), "hip", _ARCHITECTURE, files=files, listing=source
        )
