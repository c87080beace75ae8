"""The `cuda` device's use of the driver, against the stand-in."""

import ctypes
import os
import re
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu_built
import numpy as np
import pytest
from gpu_arrays import GpuArray, to_host
from gpu_built import BIAS, affine, contents, for_cuda, launch
from numpy.testing import assert_array_equal
from stand_in import OUT_OF_MEMORY, TOOLKIT

import oarlock_runtime
from oarlock_compiler.artifact.plan import Buffer, TensorSpec
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_runtime import Error

HERE = Path(__file__).parent
BOOKKEEPING = {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"}


def check_affine(model, count):
    x = np.arange(3 * count, dtype=np.float32).reshape(count, 3)
    assert_array_equal(model(x), 2 * (x + BIAS + 1))


def oar_run(folder, driver_folder):
    write_artifact(for_cuda(affine()), folder / "model.oar")
    np.savez(folder / "in.npz", x=np.ones((2, 3), np.float32))
    command = [Path(sysconfig.get_path("scripts"), "oar-run"), "model.oar", "--inputs", "in.npz"]
    return subprocess.run(
        [*command, "--outputs", "out.npz"],
        cwd=folder,
        env={**os.environ, "LD_LIBRARY_PATH": str(driver_folder)},
        capture_output=True,
        text=True,
    )


def test_the_declarations_are_nvidias():
    includes = ["-I", TOOLKIT / "include", "-I", HERE.parents[1] / "runtime" / "devices"]
    source = HERE / "check_declarations.cpp"
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", *includes, source], check=True)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_the_copy_kernel_assembles(tmp_path, architecture):
    library = Path(oarlock_runtime.get_prefix(), "lib", "liboarlock.so").read_bytes()
    (tmp_path / "copy.ptx").write_bytes(re.search(rb"\.version [^\0]*", library)[0])
    command = [TOOLKIT / "bin" / "ptxas", f"-arch={architecture}", "-Werror", "copy.ptx", "-v"]
    log = subprocess.run(
        command, cwd=tmp_path, check=True, stderr=subprocess.PIPE, text=True
    ).stderr
    assert "0 bytes stack frame, 0 bytes spill stores" in log


def test_a_c_program_finds_the_driver(driver, tmp_path):
    assert oar_run(tmp_path, driver.path.parent).returncode == 0
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [[24, 44, 64]] * 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no NVIDIA driver was found .*libcuda.so.1.* --target cpu or --target simt"),
        ("int cuDriverGetVersion(int *v) { return 34; }", "no NVIDIA driver .* only a stub"),
        (
            "int cuDriverGetVersion(int *v) { return *v = 12080, 0; }",
            "supports CUDA 12.8, but the code needs CUDA 13.0; install driver 580 or later",
        ),
        ("int cuDriverGetVersion(int *v) { return *v = 13010, 0; }", "libcuda.so.1 lacks cu"),
    ],
    ids=["none", "stub", "old", "incomplete"],
)
def test_an_unusable_driver(tmp_path, source, message):
    # An empty file fails to load, and hides any driver that this machine has.
    library = tmp_path / "libcuda.so.1"
    library.touch()
    if source:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
    result = oar_run(tmp_path, tmp_path)
    assert result.returncode == 1
    assert re.search(message, result.stderr)


def test_no_gpu(driver, load):
    driver.set(gpus=0)
    with pytest.raises(Error, match=r"finds no GPU; check CUDA_VISIBLE_DEVICES, .* --target cpu"):
        load(affine())
    driver.set(gpus=1, init_result=34)
    with pytest.raises(Error, match="no NVIDIA driver was found"):
        load(affine())


def test_code_runs_only_on_its_architecture(driver, load):
    targets = {"sm_80": "sm_80", "sm_90a": "sm_90", "sm_100a": "sm_100", "sm_120a": "sm_120"}
    gpus = {80: "sm_80", 86: "sm_80", 89: "sm_80", 90: "sm_90a", 100: "sm_100a", 120: "sm_120a"}
    for gpu, suitable in {**gpus, 75: None, 103: None, 110: None, 121: None}.items():
        driver.set(major=gpu // 10, minor=gpu % 10)
        remedy = f"cuda:{targets[suitable]}" if suitable else "cpu"
        for code in targets:
            if code == suitable:
                check_affine(load(for_cuda(affine(), code)), 2)
                continue
            with pytest.raises(Error, match=f"for {code}, .* is sm_{gpu}.* --target {remedy}$"):
                load(for_cuda(affine(), code))
    with pytest.raises(Error, match="'sm_200a', which this runtime does not know; upgrade"):
        load(for_cuda(affine(), "sm_200a"))


def test_too_little_shared_memory(driver, load):
    driver.set(shared_bytes=65536)
    with pytest.raises(Error, match=r"needs 90000 bytes of shared memory, .* only 65536"):
        load(affine())


def test_choosing_the_gpu(driver, load):
    for name in ("cuda", "cuda:0", "cuda:1"):
        model = load(gpu_built.describe("describe", 1), device=name)
        address = int(model(np.zeros(4, np.float32))[4])
        gpu, ordinal = ctypes.c_int(), ctypes.c_int(9)
        where = ctypes.c_void_p(ctypes.addressof(gpu))
        driver.call(
            "cuPointerGetAttributes", 1, ctypes.byref(ordinal), ctypes.byref(where), address
        )
        assert gpu.value == (name == "cuda:1")
    with pytest.raises(Error, match="there is no GPU 'cuda:2'; the last is 'cuda:1'"):
        load(affine(), device="cuda:2")
    for name in ("cuda:", "cuda:-1", "cuda:sm_90", "cuda:1x", "cuda:99999999999"):
        with pytest.raises(Error, match=f"must be 'cuda', or 'cuda:' and a number, not '{name}'"):
            load(affine(), device=name)


def test_the_callers_context_and_capture_mode_are_restored(driver, load):
    check_affine(load(affine()), 2)
    assert driver.create("cuCtxGetCurrent") == 0
    with driver.context(1) as context:
        check_affine(load(affine()), 2)
        assert driver.create("cuCtxGetCurrent") == context
        assert driver.create("cuThreadExchangeStreamCaptureMode") == 0


def test_a_capture_of_the_applications_survives(driver, load):
    with driver.context():
        stream = driver.create("cuStreamCreate", 1)
        driver.call("cuStreamBeginCapture_v2", stream, 0)
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: check_affine(load(affine()), 5)).result()
        driver.call("cuStreamEndCapture", stream, ctypes.byref(ctypes.c_void_p()))
        driver.call("cuStreamDestroy_v2", stream)


def test_a_warm_call_is_one_graph_launch(driver, load):
    model = load(affine())
    for count in (50, 3, 20):
        check_affine(model, count)
    for count in (3, 50, 20, 20):
        driver.calls()
        check_affine(model, count)
        assert {name: n for name, n in driver.calls().items() if name not in BOOKKEEPING} == {
            "cuMemcpyHtoDAsync": 2,
            "cuGraphLaunch": 1,
            "cuMemcpyDtoHAsync": 2,
            "cuStreamSynchronize": 1,
        }


def test_a_graph_follows_memory_that_has_grown(driver, load):
    model = load(affine())
    check_affine(model, 3)
    check_affine(model, 3000)
    driver.calls()
    check_affine(model, 3)
    calls = driver.calls()
    assert (calls["cuGraphExecKernelNodeSetParams"], calls["cuGraphCreate"]) == (4, 0)


def test_graphs_are_bounded_and_the_oldest_is_reused(driver, load):
    model = load(affine())
    for count in range(200, 0, -1):
        check_affine(model, count)
        check_affine(model, count)
    assert driver.live()["executable"] == driver.calls()["cuGraphInstantiateWithFlags"] == 64
    check_affine(model, 64)
    assert driver.calls()["cuGraphExecKernelNodeSetParams"] == 0
    check_affine(model, 65)
    assert driver.calls()["cuGraphExecKernelNodeSetParams"] == 4


def test_sizes_that_pass_share_a_graph_until_they_come_back(driver, load):
    model = load(affine())
    for instantiated in (4, 16, 0):
        for count in range(20, 0, -1):
            check_affine(model, count)
        calls = driver.calls()
        assert calls["cuGraphInstantiateWithFlags"] == instantiated
    assert calls["cuGraphExecKernelNodeSetParams"] == 0


def test_a_graph_of_other_kernels_is_replaced(driver, load):
    model = load(affine())
    for count in range(70, 0, -1):
        check_affine(model, count)
        check_affine(model, count)
    x = np.ones((3, 4), np.float32)
    y = model(GpuArray(driver, x, np.transpose))
    assert_array_equal(to_host(driver, y), 2 * (x.T + BIAS + 1))
    assert driver.live()["executable"] == 64


def test_large_and_many_transfers_share_a_small_pinned_buffer(driver, load):
    random = np.random.default_rng(0)
    sizes = [9_000_016, *random.integers(1, 3000, 150), 1 << 22]
    arrays = [random.integers(0, 256, size, np.uint8) for size in sizes]
    model = load(gpu_built.return_weights(*arrays))
    # The upload waits only for the half that it is about to fill again.
    assert driver.calls()["cuEventSynchronize"] == sum(sizes) // (4 << 20) - 1
    for actual, expected in zip(model(), arrays, strict=True):
        assert_array_equal(actual, expected)
    assert driver.live()["pinned"] == 1


def test_running_out_of_memory(driver, load):
    model = load(affine())
    driver.set(memory_bytes=100_000)
    with pytest.raises(Error, match=r"out of memory: cannot allocate \d+ bytes on cuda:0"):
        check_affine(model, 5000)
    check_affine(model, 5)


def test_a_fault_lasts_but_everything_is_released(driver, load):
    y = Buffer("output", 0, 0, 16)
    healthy = load(affine())
    faulty = load(contents([], [TensorSpec("y", "float32", (4,))], [launch("stash", [y], [9], 1)]))
    for call in (faulty, faulty, lambda: check_affine(healthy, 2)):
        with pytest.raises(Error, match="failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
            call()
    assert "stash faulted" in driver.report("violations")


def test_a_child_of_fork_is_told_why_it_has_no_gpu(driver, load):
    model = load(affine())
    check_affine(model, 2)
    if (child := os.fork()) == 0:
        driver.set(is_lost=1)
        message = ""
        try:
            check_affine(model, 2)
        except Error as error:
            message = str(error)
        finally:
            del model
            os._exit("a child of fork cannot use CUDA" not in message)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("failure", [OUT_OF_MEMORY, 999])
def test_each_call_of_the_driver_may_fail(driver, load, failure):
    """The failure is reported, no rule is broken on the way out, and the next call is right."""
    x = np.arange(48, dtype=np.float32).reshape(4, 12)
    transposed = GpuArray(driver, x.T.copy(), np.transpose)
    transposed.wait()
    built, failed = gpu_built.load_box(), set()
    expected = np.pad(x[:, 4:10], [(0, 0), (0, 2)])
    for position in range(1, 1000):
        model = message = None
        driver.set(failing_call=position, failure=failure)
        try:
            model = load(built)
            model(x[:2])
            model(x)
            model(x[:2])
            model._profile(x)
            model(transposed)
        except Error as error:
            message = str(error)
        driver.set(failing_call=0)
        if not (name := driver.report("failed_call").removesuffix("_v2")):
            break
        failed.add(name)
        # An output's allocation is tried again, and a queue's last wait has nobody to tell.
        assert message or name in ("cuMemAlloc", "cuStreamSynchronize")
        assert not message or re.search(f"{name} failed|out of memory|only a stub", message)
        if model:
            assert_array_equal(model(x)[0], expected)
    assert message is None
    assert {"cuInit", "cuGraphExecKernelNodeSetParams", "cuEventElapsedTime"} <= failed
