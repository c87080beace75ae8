"""From CUDA source to a shared object for this machine, through its C++ compiler."""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

from oarlock_compiler.targets.cpu.processor import find_processor
from oarlock_dialects.errors import CompileError

EMULATOR = Path(__file__).with_name("host")
_DEVICE = Path(__file__).with_name("device")

_COMMON_FLAGS = (
    "-std=c++17",
    "-pipe",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fno-stack-protector",
    # A shadow stack would not follow the fibers.
    "-fcf-protection=none",
    "-Wno-psabi",
)
# The least that vectorizes a loop over lanes. As on a GPU, only an explicit fma is fused.
_KERNEL_FLAGS = ("-O1", "-ftree-vectorize", "-ffp-contract=off", "-DOAR_ON_HOST", "-w")
# The emulator's products are exact, so fusing them changes only its speed.
_EMULATOR_FLAGS = ("-O2", "-ffp-contract=fast")
_LINKER_FLAGS = ("-shared", "-nodefaultlibs", "-Wl,-z,defs,-z,noexecstack,--as-needed")
_LIBRARIES = ("-lm", "-lc", "-lgcc")

_building_emulator = threading.Lock()


def require_host_compiler() -> tuple[str, ...]:
    """The compiler's path, and any flags that `$CXX` gives it."""
    if named := shlex.split(os.environ.get("CXX", "")):
        if found := shutil.which(named[0]):
            return (os.path.abspath(found), *named[1:])
        raise CompileError(f"the simt target needs a C++ compiler, and CXX={named[0]} is not one")
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return (os.path.abspath(found),)
    raise CompileError("the simt target needs a C++ compiler; install g++ or clang, or set CXX")


def compile_for_host(
    source: str,
    symbols: Sequence[str],
    warp_size: int,
    plain: Collection[str] = (),
    *,
    emulator: Path = EMULATOR,
) -> bytes:
    """A library that exports `SYMBOL_on_host` for each of the source's kernels in `symbols`.

    Those in `plain` use no barrier or collective, and run as a loop over their threads.
    `emulator` lets a test build with an altered copy of the emulator's sources.
    """
    if warp_size not in (32, 64):
        raise CompileError(f"a warp has 32 or 64 lanes, not {warp_size}")
    compiler = require_host_compiler()
    text = f'#line 1 "kernels.cu"\n{source}\n{_exports(source, symbols, warp_size, plain)}'
    with _building_emulator:
        emulator_object = _emulator_object(compiler, emulator)
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        linked = Path(folder, "emulator.o")
        linked.write_bytes(emulator_object)
        header = ("-include", str(emulator / "primitives.h"))
        flags = (*_KERNEL_FLAGS, *header, *_LINKER_FLAGS)
        return _compile(compiler, flags, text, (str(linked), *_LIBRARIES))


def _exports(source: str, symbols: Sequence[str], warp_size: int, plain: Collection[str]) -> str:
    # A macro cannot tie its arguments to the name that follows it, so they are read here.
    bounds = {
        name: arguments
        for arguments, name in re.findall(r"\bOAR_KERNEL\(([^{;\n]*?)\)\s*(\w+)\(", source)
    }
    if missing := [symbol for symbol in symbols if symbol not in bounds]:
        raise CompileError(f"the source has no OAR_KERNEL named {missing[0]}")
    return "".join(
        f"OAR_EXPORT({symbol}, {warp_size}, {str(symbol in plain).lower()}, {bounds[symbol]})\n"
        for symbol in symbols
    )


@functools.cache
def _emulator_object(compiler: tuple[str, ...], folder: Path) -> bytes:
    # As one unit it builds sooner, and its files' small functions are inlined in each other.
    text = "".join(f'#include "{path.name}"\n' for path in sorted(folder.glob("*.cpp")))
    return _compile(compiler, (*_EMULATOR_FLAGS, "-c", f"-I{folder}", f"-I{_DEVICE}"), text)


def _compile(
    compiler: tuple[str, ...], flags: Sequence[str], text: str, linked: Sequence[str] = ()
) -> bytes:
    processor = find_processor("")
    machine = [f"-march={processor.instruction_set}"] if processor.architecture == "x86_64" else []
    program, *own_flags = compiler
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        # The flags of $CXX come last, so that they can turn optimization off.
        command = [program, *_COMMON_FLAGS, *machine, *flags, *own_flags, "-o", "output"]
        command += ["-x", "c++", "-", *(["-x", "none", *linked] if linked else [])]
        try:
            # A quoted #include looks in the working directory first, so that one is empty.
            done = subprocess.run(
                command, input=text.encode(), capture_output=True, cwd=folder, check=False
            )
        except OSError as error:
            raise CompileError(f"{program} could not be run: {error.strerror}") from error
        output = Path(folder, "output")
        if done.returncode != 0 or not output.exists():
            cause = done.stderr.decode(errors="replace").strip()[:4000]
            raise CompileError(
                f"{shlex.join(command)} failed:\n{cause}\n"
                "Compile with --dump-dir to keep the code that it was given."
            )
        return output.read_bytes()
