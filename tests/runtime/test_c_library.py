"""The installed headers and library, as a C program meets them."""

import re
import subprocess
from pathlib import Path

import hand_built
import pytest

import oarlock_runtime

PREFIX = Path(oarlock_runtime.get_prefix())
LIBRARY = PREFIX / "lib" / "liboarlock.so"
EXAMPLE = Path(__file__).parents[2] / "examples" / "c"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_example_builds_and_runs(save, tmp_path):
    build = tmp_path / "build"
    output_of("cmake", "-S", EXAMPLE, "-B", build, f"-DCMAKE_PREFIX_PATH={PREFIX}")
    output_of("cmake", "--build", build)
    printed = output_of(build / "run_on_zeros", save(hand_built.affine()))
    assert printed == "y: float32, 24 bytes, starting with 22\n"


def test_the_library_is_small_and_needs_only_the_c_library():
    assert LIBRARY.stat().st_size < 1 << 20
    needed = set(re.findall(r"\(NEEDED\).*\[(.*?)\.so", output_of("readelf", "-d", LIBRARY)))
    # Before glibc 2.34, threads and dlopen were files of their own.
    assert needed - {"libpthread", "libdl", "ld-linux-aarch64"} == {"libc"}


def test_the_library_exports_what_the_header_declares():
    header = (PREFIX / "include" / "oarlock.h").read_text()
    declared = set(re.findall(r"^OAR_API .*?(\w+)\(", header, re.MULTILINE))
    assert set(output_of("nm", "-D", "--defined-only", "-j", LIBRARY).split()) == declared


@pytest.mark.parametrize("header", ["oarlock.h", "oarlock_device.h", "oarlock_gpu.h"])
@pytest.mark.parametrize("language", [("-xc", "-std=c99"), ("-xc++", "-std=c++11")])
def test_each_header_stands_alone(tmp_path, header, language):
    alone = tmp_path / header
    for name in {header, *["oarlock_device.h"] * (header == "oarlock_gpu.h")}:
        (tmp_path / name).write_text((PREFIX / "include" / name).read_text())
    output_of("cc", *language, "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", alone)
