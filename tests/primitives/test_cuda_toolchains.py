"""The host's compiler and NVRTC: what they build, and how they refuse."""

import _ctypes
import importlib.metadata
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from emulated import DEVICE, aligned_copy, kernel_names, library_of, primitive_kernels
from primitive_checks import Launch, checks, compare_and_swap, kernel_source, with_primitives

from oarlock_compiler.targets.cuda import nvrtc
from oarlock_compiler.targets.cuda.host_compiler import compile_for_host
from oarlock_dialects.errors import CompileError

WAITING = "OAR_KERNEL(1024, 1) waiting(u8 *scratch, u64 *error) { block_barrier(); }"
BROKEN = "OAR_KERNEL(32, 1) broken(u8 *scratch, u64 *error) { no_such_primitive(); }"

EVERYWHERE = ["SHFL.BFLY", "BAR.SYNC", "ATOM", "LDGSTS", "LDSM.16.M88.4", "LDSM.16.MT88.4"]
EVERYWHERE += ["HMMA.16816.F32.BF16", "HMMA.16816.F32 ", "HMMA.1688.F32.TF32", "IMMA.16832.S8.S8"]
SINCE_HOPPER = [*EVERYWHERE, "UTMALDG.4D", "SYNCS.ARRIVE", "SYNCS.PHASECHK", "USETMAXREG"]
SINCE_HOPPER += ["F2FP.SATFINITE.E4M3.F32", "F2FP.F16.E4M3"]
INSTRUCTIONS = {"sm_80": EVERYWHERE, "sm_100a": SINCE_HOPPER}
INSTRUCTIONS["sm_120a"] = [*SINCE_HOPPER, "QMMA.16832.F32.E4M3.E4M3", "QMMA.16832.F32.E5M2.E5M2"]
INSTRUCTIONS["sm_120a"] += ["QMMA.SF.16832.F32.E4M3.E4M3.E8", "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3"]
INSTRUCTIONS["sm_90a"] = SINCE_HOPPER + [
    f"{kind}GMMA.64x{columns}x{form}"
    for columns in (64, 128, 256)
    for kind, forms in [
        ("H", ["16.F32.BF16", "16.F32 ", "8.F32.TF32"]),
        ("Q", ["32.F32.E4M3.E4M3", "32.F32.E5M2.E5M2"]),
        ("I", ["32.S8.S8"]),
    ]
    for form in forms
]


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_nvrtc_builds_every_primitive_that_an_architecture_has(architecture, tmp_path):
    cubin = nvrtc.compile_cubin(kernel_source(DEVICE), architecture)
    symbols = {make().launch.symbol for make in checks(architecture).values()}
    assert set(re.findall(r"Compiling entry function '(\w+)'", cubin.log)) == symbols
    assert not re.search(r"warning|C75\d\d|\b[1-9]\d* bytes spill", cubin.log)
    if "check_register_counts" in symbols:
        # The emulator assumes that setmaxnreg starts from all that the launch bounds allow.
        used = re.search(r"(?s)function 'check_register_counts'.*?Used (\d+) reg", cubin.log)
        assert int(used[1]) == 168

    (tmp_path / "kernels.cubin").write_bytes(cubin.code)
    package = importlib.metadata.distribution("nvidia-cuda-nvdisasm")
    listing = output_of(package.locate_file("nvidia/cu13/bin/nvdisasm"), tmp_path / "kernels.cubin")
    assert [name for name in INSTRUCTIONS[architecture] if name not in listing] == []


def test_every_kernel_has_a_check():
    symbols = {make().launch.symbol for make in checks("host").values()}
    assert symbols == set(kernel_names(kernel_source(DEVICE)))


def test_nvrtc_refuses_bad_source_and_unknown_architectures():
    with pytest.raises(CompileError, match=r"(?s)sm_80.*no_such_primitive.*--dump-dir"):
        nvrtc.compile_cubin(with_primitives(DEVICE, BROKEN), "sm_80")
    with pytest.raises(CompileError, match="unknown GPU architecture 'sm_75'; choose from sm_80"):
        nvrtc.compile_cubin("", "sm_75")


@pytest.mark.parametrize(
    ("version", "cause"),
    [(None, "need NVRTC 13.0;"), ("13.2.1", "not 13.2.1"), ("13.0.1", "could not be loaded")],
)
def test_a_missing_nvrtc_names_the_extra(version, cause, tmp_path, monkeypatch):
    if version:
        record = tmp_path / f"nvidia_cuda_nvrtc-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: nvidia-cuda-nvrtc\nVersion: {version}\n")
    nvrtc._library.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(CompileError) as refusal:
        patch.setattr("sys.path", [str(tmp_path)])
        nvrtc.require_nvrtc()
    refusal.match(rf"{cause}.*pip install 'oarlock\[cuda\]'")


def test_the_library_needs_only_libc_and_exports_only_its_kernels(tmp_path):
    source, path = with_primitives(DEVICE, WAITING), tmp_path / "kernels.so"
    path.write_bytes(compile_for_host(source, ["waiting"], 32))
    needed = re.findall(r"NEEDED.*\[(lib\w+|ld-linux)", output_of("readelf", "--dynamic", path))
    assert set(needed) <= {"libc", "libm", "ld-linux"}
    assert output_of("nm", "--dynamic", "--defined-only", path).split()[2::3] == ["waiting_on_host"]
    # A debugger can stop at these.
    names = output_of("nm", "--demangle", path)
    assert " waiting\n" in names and " emulator::violation(" in names
    assert compile_for_host(source, ["waiting"], 32) == path.read_bytes()


def test_the_host_compiler_refuses_clearly(tmp_path, monkeypatch):
    source = with_primitives(DEVICE, BROKEN)
    line = source.count("\n") + 1
    with pytest.raises(CompileError, match=rf"kernels\.cu:{line}:.*no_such_primitive"):
        compile_for_host(source, ["broken"], 32)
    with pytest.raises(CompileError, match="no OAR_KERNEL named absent"):
        compile_for_host(source, ["absent"], 32)
    with pytest.raises(CompileError, match="32 or 64 lanes, not 16"):
        compile_for_host(source, ["broken"], 16)
    monkeypatch.setenv("CXX", "no-such-compiler -g")
    with pytest.raises(CompileError, match="CXX=no-such-compiler is not one"):
        compile_for_host(source, ["broken"], 32)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CompileError, match=r"install g\+\+ or clang, or set CXX"):
        compile_for_host(source, ["broken"], 32)


def test_calls_may_overlap():
    library, counting = primitive_kernels(), compare_and_swap()
    total = [aligned_copy(counting.launch.buffers[0])]
    others = [make() for name, make in checks().items() if name.startswith(("wgmma-bf16", "tma"))]
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(library.check, check) for check in 4 * others]
        for block in range(counting.launch.blocks):
            calls.append(pool.submit(library.run_blocks, counting.launch, total, block, block + 1))
        for call in calls:
            call.result()
    np.testing.assert_array_equal(total[0], counting.expected[0])


def test_stacks_are_reused_and_go_with_the_library():
    def mapped_megabytes():
        return int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    library = library_of(WAITING)
    before = mapped_megabytes()
    for _ in range(5):
        library.run(Launch("waiting", 1024, [], blocks=2))
    assert 512 < mapped_megabytes() - before < 1024
    _ctypes.dlclose(library.handle._handle)
    assert mapped_megabytes() - before < 256
