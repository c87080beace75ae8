"""From HIP source to a code object, with no ROCm."""

from __future__ import annotations

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from oarlock_compiler.backend import CompileError

_FLAGS = (
    *("-x", "hip", "-std=c++17", "-O3", "--offload-device-only", "--no-gpu-bundle-output"),
    *("-nogpuinc", "-nogpulib", "-fno-strict-aliasing"),
    # Only an explicit fma is fused.
    "-ffp-contract=off",
    # The default is a hash of the command, which ends up in a symbol.
    "-fuse-cuid=none",
)


def require_clang() -> str:
    clang = shutil.which("clang-22")
    if clang is None or shutil.which("ld.lld-22") is None:
        raise CompileError("the hip target needs clang-22 and ld.lld-22; install clang-22, lld-22")
    return clang


def compile_code_object(source: str, architecture: str) -> bytes:
    command = [require_clang(), *_FLAGS, f"--offload-arch={architecture}", "-o", "output", "-"]
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        done = subprocess.run(
            command, input=source, capture_output=True, encoding="utf-8", cwd=folder, check=False
        )
        if done.returncode != 0:
            raise CompileError(
                f"{shlex.join(command)} failed:\n{done.stderr.strip()[:4000]}\n"
                "Compile with --dump-dir to keep the code that it was given."
            )
        return Path(folder, "output").read_bytes()
