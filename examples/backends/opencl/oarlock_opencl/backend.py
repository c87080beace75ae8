"""The shared GPU kernels, printed as OpenCL C. The driver compiles them when a model is loaded."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from oarlock_compiler.backend import Binary, Chip, CompileError, Program, code_module
from oarlock_compiler.targets.gpu.backend import GpuBackend
from oarlock_compiler.targets.gpu.printer import print_kernels
from oarlock_opencl.spellings import OPENCL


@dataclass(frozen=True)
class OpenClBackend(GpuBackend):
    """Any device of OpenCL 1.2 that has 48 KB of local memory and 64-bit atomics."""

    api_version = 1
    listing_suffix = ".cl"

    def __post_init__(self) -> None:
        if self.variant:
            raise CompileError(f"opencl has no variant {self.variant!r}, nor any other")

    def chip(self) -> Chip:
        # OpenCL 1.2 has no subgroups, so threads meet only in local memory.
        return Chip(warp_size=1, memories={"shared": 48 << 10})

    def multiprocessors(self) -> int:
        """As on a small GPU or a large CPU."""
        return 16

    def listing(self, program: Program) -> str:
        prelude = Path(__file__).with_name("prelude.cl").read_text()
        return f"{prelude}\n{print_kernels(code_module(program), OPENCL)}"

    def binary(self, program: Program) -> Binary:
        source = self.listing(program)
        return Binary(self.image(program, source.encode()), "opencl", "CL1.2", listing=source)
