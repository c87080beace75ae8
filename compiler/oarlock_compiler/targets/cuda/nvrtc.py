"""From CUDA source to a cubin, through NVRTC. It needs no GPU, driver or toolkit."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass

from oarlock_dialects.errors import CompileError

ARCHITECTURES = ("sm_80", "sm_90a", "sm_100a", "sm_120a")

# Only an explicit fma is fused, so that a GPU and the host round alike.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v")
# NVRTC opens the first by its bare name, which finds it only if it is already loaded.
_LIBRARIES = ("libnvrtc-builtins.so.13.0", "libnvrtc.so.13")
_REMEDY = "install it with: pip install 'oarlock[cuda]'"


@dataclass(frozen=True)
class Cubin:
    code: bytes
    # What ptxas says of each kernel: its registers, its spills and any warnings.
    log: str


def require_nvrtc() -> None:
    """Refuses, before any work is done, if the `cuda` extra is not installed."""
    _library()


def compile_cubin(source: str, architecture: str) -> Cubin:
    """Other Python threads run meanwhile, and may compile too."""
    if architecture not in ARCHITECTURES:
        choices = ", ".join(ARCHITECTURES)
        raise CompileError(f"unknown GPU architecture {architecture!r}; choose from {choices}")
    nvrtc = _library()
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_OPTIONS)]
    program = ctypes.c_void_p()
    _check(
        nvrtc.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None
        )
    )
    try:
        status = nvrtc.nvrtcCompileProgram(
            program, len(options), (ctypes.c_char_p * len(options))(*options)
        )
        said = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = said.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(
                f"NVRTC failed for {architecture} with {_name(status)}:\n{log.strip()[:4000]}\n"
                "Compile with --dump-dir to keep the code that it was given."
            )
        return Cubin(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        package = importlib.metadata.distribution("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        raise CompileError(f"the cuda targets need NVRTC 13.0; {_REMEDY}") from None
    # A later NVRTC's cubins may need a later driver.
    if not package.version.startswith("13.0."):
        raise CompileError(f"the cuda targets need NVRTC 13.0, not {package.version}; {_REMEDY}")
    try:
        _, nvrtc = (
            ctypes.CDLL(str(package.locate_file(f"nvidia/cu13/lib/{name}"))) for name in _LIBRARIES
        )
    except OSError as error:
        raise CompileError(f"NVRTC could not be loaded ({error}); {_REMEDY}") from error
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    return nvrtc


def _fetch(
    program: ctypes.c_void_p, get_size: Callable[..., int], get: Callable[..., int]
) -> bytes:
    size = ctypes.c_size_t()
    _check(get_size(program, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    _check(get(program, buffer))
    return buffer.raw


def _check(status: int) -> None:
    if status:
        raise CompileError(f"NVRTC failed with {_name(status)}")


def _name(status: int) -> str:
    return str(_library().nvrtcGetErrorString(status).decode())
