"""What `simt` and `cuda` have in common: the launch contract of docs/artifact-format.md."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gpu_built
import numpy as np
import pytest
from gpu_built import BIAS, TABLE, affine, contents, launch
from numpy.testing import assert_array_equal

from oarlock_compiler.artifact.plan import Buffer, TensorSpec
from oarlock_runtime import Error

X = np.zeros(4, np.float32)


@pytest.fixture(params=["simt", "cuda"])
def load(load, request):
    return load.on(request.param)


def test_sizes_that_rise_and_fall(driver, load):
    model = load(affine())
    for count in (1, 0, 7, 5000, 7, 1, 5001):
        x = np.arange(3 * count, dtype=np.float32).reshape(count, 3)
        assert_array_equal(model(x), 2 * (x + BIAS + 1))
        assert_array_equal(model(x[::-1], x), 2 * (x[::-1] + BIAS + x))


def test_state_and_written_inputs(driver, load):
    model = load(gpu_built.accumulator())
    ids, copy = np.array([4, 0, 2]), np.zeros(6, np.float32)
    for calls in (1, 2, 3):
        assert_array_equal(model(ids, copy[::2]), BIAS + calls * TABLE[ids])
        assert_array_equal(copy[::2], BIAS + calls * TABLE[ids])
    assert not copy[1::2].any()


def test_a_failed_check_is_reported_once(driver, load):
    model = load(gpu_built.accumulator())
    for bad in (-7, 5):
        with pytest.raises(Error, match=f"index {bad} is out of range for size 5 in embedding"):
            model(np.array([1, bad, 2]))
        model(np.array([1, 3, 2]))


def test_a_launch_has_its_kernels_geometry(driver, load):
    def geometry(kernel, work):
        return load(gpu_built.describe(kernel, work), threads=2)(X)[:3].tolist()

    driver.set(multiprocessors=4, grid=28)
    assert geometry("describe", 9) == [9, 96, 1024]
    assert geometry("describe", 1 << 40) == [28, 96, 1024]
    assert geometry("describe_persistent", 3) == [3, 384, 90_000]
    assert geometry("describe_persistent", 9) == [4, 384, 90_000]


def test_tensor_maps_follow_the_sizes(driver, load):
    model = load(gpu_built.load_box())
    for rows in (3, 9, 3):
        x = np.arange(12 * rows, dtype=np.float32).reshape(rows, 12)
        box, words = model(x)
        assert_array_equal(box, np.pad(x[:4, 4:10], [(0, max(4 - rows, 0)), (0, 2)]))
        assert words.tolist() == [16, 4, 32, 6, rows, 1, 1, 48, 0, 0, 8, 4, 1, 1, 0, 0, 77]


def test_an_empty_tensor_still_gets_a_valid_map(driver, load):
    _, words = load(gpu_built.load_box())(np.zeros((0, 12), np.float32))
    assert words[3:10].tolist() == [1, 1, 1, 1, 16, 16, 16]


def test_tensor_maps_that_the_hardware_would_refuse(driver, load):
    for scalars, message in [
        ((8, 6, 2, 1, 1, 48, 0, 0), "does not start at a multiple of 16 bytes"),
        ((0, 6, 2, 1, 1, 40, 0, 0), "has a stride that is not a multiple of 16"),
        ((0, 6, 2, 1, 1, 48, 1 << 40, 0), "has a stride .* below 2.40"),
        ((0, 6, 2, (1 << 32) + 1, 1, 48, 0, 0), "has an extent that is negative or above"),
        ((0, 6, -2, 1, 1, 48, 0, 0), "has an extent that is negative"),
        ((32, 6, 2, 1, 1, 48, 0, 0), "reaches outside its buffer"),
        ((-16, 6, 2, 1, 1, 48, 0, 0), "reaches outside its buffer"),
    ]:
        with pytest.raises(Error, match=f"tensor map 0 of the kernel 'load_box' {message}"):
            load(gpu_built.load_box(scalars))(np.zeros((2, 12), np.float32))


def test_launches_that_do_not_fit_their_kernels(driver, load):
    whole, shifted = Buffer("output", 0, 0, 16), Buffer("output", 0, 4, 12)
    for step, message in [
        (launch("stash", [whole, whole], [1], 1), "takes 1 buffers and 1 scalars, .* 2 and 1"),
        (launch("stash", [whole], [], 1), "takes 1 buffers and 1 scalars, .* 1 and 0"),
        (launch("stash", [shifted], [1], 1), "buffer 0 of the kernel 'stash' is not aligned to 16"),
    ]:
        with pytest.raises(Error, match=message):
            load(contents([], [TensorSpec("y", "float32", (4,))], [step]))()


def test_scratch_grows_within_a_call(driver, load):
    steps = []
    for i, count in enumerate((4, 400)):
        x, y = Buffer("input", 0, 0, 4 * count), Buffer("output", i, 0, 4 * count)
        steps += [
            launch(k, [b], [count], count, 4 * count) for k, b in [("stash", x), ("unstash", y)]
        ]
    outputs = [TensorSpec("few", "float32", (4,)), TensorSpec("all", "float32", (400,))]
    model = load(contents([TensorSpec("x", "float32", (400,))], outputs, steps))
    for start in (1, 2):
        x = np.arange(start, start + 400, dtype=np.float32)
        assert_array_equal(np.concatenate(model(x)), 2 * np.concatenate([x[:4], x]))


def test_copies_may_overlap(driver, load):
    x = np.random.default_rng(0).integers(0, 256, 3000, np.uint8)
    for source, destination, size in [
        (0, 16, 2048),
        (16, 0, 2048),
        (1, 2, 2998),
        (6, 1506, 1494),
        (7, 7, 100),
        (4, 8, 4),
    ]:
        expected = x.copy()
        expected[destination : destination + size] = x[source : source + size]
        assert_array_equal(load(gpu_built.move(x.size, source, destination, size))(x), expected)


def test_each_launch_is_timed(driver, load):
    model = load(affine())
    for _ in range(2):
        rows = model._profile(np.ones((20_000, 3), np.float32))
        assert [kernel for kernel, _, _ in rows] == ["add", "add", "stash", "unstash"]
        assert all(1e-6 < seconds < 10 for _, _, seconds in rows)


def test_threads_share_a_model(driver, load):
    model = load(affine())

    def work(seed):
        for count in np.random.default_rng(seed).integers(1, 200, 25):
            x = np.full((count, 3), seed, np.float32)
            assert_array_equal(model(x), 2 * (x + BIAS + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_a_plan_of_copies_needs_no_code(driver, load):
    built = gpu_built.identity("int16", (3,))
    bare = replace(built, plan=replace(built.plan, kernels=()), code=b"")
    assert load(bare)(np.array([4, 5, 6], np.int16)).tolist() == [4, 5, 6]


def test_damaged_images(driver, load):
    built = affine()
    code, (box,) = built.code, gpu_built.KERNELS[-1].tensor_maps

    def with_map(**changes):
        return gpu_built.with_kernel(built, "load_box", tensor_maps=(replace(box, **changes),))

    renamed = gpu_built.with_kernel(built, "add", symbol="sub")
    cut_module = gpu_built.encode_image(gpu_built.KERNELS, gpu_built.module()[:999])
    for damaged, message in [
        (replace(built, code=gpu_built.module()), "the code is no GPU image"),
        (replace(built, code=code[:8] + b"\2" + code[9:]), "has version 2, .* upgrade Oarlock"),
        (replace(built, code=code[:200]), "cut short"),
        (replace(built, code=code[:-1]), "module has the wrong size"),
        (replace(built, code=cut_module), "the code is not a whole"),
        (renamed, "names a kernel that the GPU image lacks"),
        (
            replace(renamed, plan=replace(built.plan, kernels=("sub", *gpu_built.SYMBOLS[1:]))),
            "the code lacks the kernel 'sub",
        ),
        (gpu_built.with_kernel(built, "add", threads=1025), "1 to 1024 threads"),
        (gpu_built.with_kernel(built, "add", threads=0), "1 to 1024 threads"),
        (gpu_built.with_kernel(built, "add", shared_bytes=1 << 18), "more shared memory than any"),
        (gpu_built.with_kernel(built, "add", scalars=4079), "more parameters than a GPU takes"),
        (with_map(buffer=3), "names no buffer"),
        (with_map(element_bytes=3), "not of 1, 2, 4 or 8 bytes"),
        (with_map(swizzle_bytes=96), "not of 0, 32, 64 or 128 bytes"),
        (with_map(box=(8, 257, 1, 1)), "not 1 to 256"),
        (with_map(box=(6, 4, 1, 1)), "no multiple of 16 bytes"),
        (with_map(box=(16, 4, 1, 1)), "longer than its swizzle"),
    ]:
        with pytest.raises(Error, match=message):
            load(damaged)
