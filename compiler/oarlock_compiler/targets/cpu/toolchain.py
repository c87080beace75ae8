"""From LLVM IR to a shared object, through `opt`, `llc`, `llvm-mc` and the system's linker."""

from __future__ import annotations

import importlib.util
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from oarlock_compiler.targets.cpu.processor import Processor
from oarlock_dialects.errors import CompileError

# The loops are vectorized and unrolled as they should be, and no library is there to be called.
_OPTIMIZER_FLAGS = (
    # O2 alone would optimize each kernel's body, inline it into its entry, and optimize it again.
    "-passes=cgscc(inline),globaldce,default<O2>",
    "-vectorize-loops=false",
    "-vectorize-slp=false",
    "-unroll-runtime=false",
    "-unroll-allow-partial=false",
    "-disable-simplify-libcalls",
)


def llvm_tool(name: str) -> str:
    """One of LLVM's programs, from the package that holds the LLVM which MLIR uses."""
    package = importlib.util.find_spec("llvm")
    folders = package.submodule_search_locations or [] if package else []
    found = shutil.which(name, path=":".join(f"{folder}/bin" for folder in folders))
    found = found or shutil.which(f"{name}-22")
    if found is None:
        raise CompileError(f"LLVM's {name} was not found; reinstall oarlock")
    return found


def assembly(llvm_ir: str, processor: Processor) -> str:
    machine = [f"-mtriple={_triple(processor)}", *_instructions(processor)]
    optimized = _run([llvm_tool("opt"), *machine, *_OPTIMIZER_FLAGS], llvm_ir.encode())
    # `opt` has verified it.
    flags = ["-O2", "-relocation-model=pic", "-disable-verify"]
    return _run([llvm_tool("llc"), *machine, *flags], optimized).decode()


def shared_object(assembly: str, processor: Processor) -> bytes:
    """From text, since `oarlock inspect` shows that, and `llc` is too slow to run twice."""
    assemble = [llvm_tool("llvm-mc"), f"-triple={_triple(processor)}", *_instructions(processor)]
    linker = find_linker(processor)
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        source, library = Path(folder, "kernels.o"), Path(folder, "kernels.so")
        source.write_bytes(_run([*assemble, "-filetype=obj"], assembly.encode()))
        _run(
            [linker, "-shared", "-z", "defs", "-z", "noexecstack", "-o", str(library), str(source)]
        )
        return library.read_bytes()


def find_linker(processor: Processor) -> str:
    architecture = processor.architecture
    native = ["ld"] if architecture == platform.machine() else []
    for name in (*native, f"{architecture}-linux-gnu-ld", "ld.lld"):
        if found := shutil.which(name):
            return found
    package = "binutils" if native else f"binutils-{architecture.replace('_', '-')}-linux-gnu"
    raise CompileError(f"no linker for {architecture} was found; install {package} or lld")


def _triple(processor: Processor) -> str:
    return f"{processor.architecture}-linux-gnu"


def _instructions(processor: Processor) -> list[str]:
    features = ",".join(f"+{feature}" for feature in processor.features)
    return [f"-mcpu={processor.instruction_set}", f"-mattr={features}"]


def _run(command: list[str], source: bytes = b"") -> bytes:
    done = subprocess.run(command, input=source, capture_output=True, check=False)
    if done.returncode != 0:
        cause = done.stderr.decode(errors="replace").strip()[:2000]
        raise CompileError(
            f"{shlex.join(command)} failed:\n{cause}\n"
            "Compile with --dump-dir to keep the code that it was given."
        )
    return done.stdout
