"""Inputs and outputs that stay on the GPU, through DLPack."""

from dataclasses import replace

import gpu_built
import ml_dtypes
import numpy as np
import pytest
from gpu_arrays import GpuArray, start_reading, tensor_in, to_host
from gpu_built import BIAS, affine, identity
from numpy.testing import assert_array_equal

from oarlock_runtime import Error

X = np.arange(15, dtype=np.float32).reshape(5, 3)
Y = 2 * (X + BIAS + 1)


def address_of(output):
    capsule = output.__dlpack__()
    return tensor_in(capsule).data


def test_an_input_is_used_in_place(driver, load):
    x = GpuArray(driver, np.zeros(8, np.float32), lambda base: base[4:])
    facts = load(gpu_built.describe("describe", 1))(x)
    assert to_host(driver, facts)[4] == x.address


def test_outputs_follow_the_inputs(driver, load):
    model = load(affine(), device="cuda:1")
    y = model(GpuArray(driver, X, gpu=1))
    assert (y.__dlpack_device__(), y.shape, y.dtype) == ((2, 1), (5, 3), np.float32)
    assert repr(y) == "<float32 tensor of shape (5, 3) on cuda:1>"
    assert_array_equal(to_host(driver, y), Y)
    assert_array_equal(to_host(driver, model(X, y)), 2 * (X + BIAS + Y))
    assert_array_equal(to_host(driver, model(y, X[::-1])), 2 * (Y + BIAS + X[::-1]))
    assert_array_equal(model(X), Y, strict=True)
    assert to_host(driver, model(GpuArray(driver, X[:0], gpu=1))).shape == (0, 3)


def test_a_call_waits_for_the_producer_of_an_input(driver, load):
    class BeforeVersion1(GpuArray):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream=-1 if stream is None else stream)

    model = load(affine())
    # Growing frees memory, which would wait for every stream.
    model(X)
    for kind in (GpuArray, BeforeVersion1):
        assert_array_equal(to_host(driver, model(kind(driver, X))), Y)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64"])
def test_any_strides_and_alignment(driver, load, dtype):
    base = np.random.default_rng(0).integers(0, 250, (4, 6, 32)).astype(dtype)
    for view in [
        lambda x: x.transpose(2, 0, 1),
        lambda x: x[:, 1:5, 16:],
        lambda x: x[::-1, ::2, ::-3],
        lambda x: x[1:2, :, 3:4],
        lambda x: x.ravel()[1:-1],
        lambda x: x[1, 1, 1:2].reshape(()),
        lambda x: np.broadcast_to(x[0, :, :1], (7, 6, 5)),
        lambda x: x.ravel()[:512].reshape((2,) * 9).T,
        lambda x: np.lib.stride_tricks.as_strided(x, (2,) * 16, np.arange(18, 2, -1) * x.itemsize),
    ]:
        expected = view(base)
        model = load(identity(dtype, expected.shape))
        assert_array_equal(to_host(driver, model(GpuArray(driver, base, view))), expected)


def test_elements_that_are_not_aligned(driver, load):
    base = np.arange(41, dtype=np.uint8)
    x = GpuArray(driver, base, lambda whole: whole[1:].view(np.int64))
    assert to_host(driver, load(identity("int64", (5,)))(x)).tobytes() == base[1:].tobytes()


def test_a_written_input_is_written_where_it_lies(driver, load):
    model = load(gpu_built.add_in_place())
    base, b = np.arange(40, dtype=np.float32).reshape(5, 8), X[:, :2]
    for view in [
        lambda x: x.ravel()[4:14].reshape(5, 2),
        lambda x: x.ravel()[1:11].reshape(5, 2),
        lambda x: x[::-1, 1::4],
        lambda x: x[:2, :5].T,
    ]:
        a, expected = GpuArray(driver, base, view), base.copy()
        view(expected)[...] += b
        model(a, b)
        assert_array_equal(a.whole(), expected)
    with pytest.raises(Error, match="input 'b' shares memory with input 'a'"):
        model(a, a)


def test_fresh_tensors_update_the_graph(driver, load):
    model = load(affine())
    inputs = [GpuArray(driver, X + i) for i in range(4)]
    outputs = [model(inputs[0])]
    driver.calls()
    outputs += map(model, inputs[1:])
    calls = driver.calls()
    assert (calls["cuGraphCreate"], calls["cuGraphLaunch"]) == (0, 3)
    # The kernel `stash` touches neither the input nor the output.
    assert calls["cuGraphExecKernelNodeSetParams"] == 3 * 3
    for i, y in enumerate(outputs):
        assert_array_equal(to_host(driver, y), Y + 2 * i)


def test_a_tensor_map_follows_a_fresh_tensor(driver, load):
    model = load(gpu_built.load_box())
    arrays = [np.full((4, 12), i, np.float32) for i in (1, 2)]
    for x, on_gpu in [(x, GpuArray(driver, x)) for x in arrays]:
        assert_array_equal(to_host(driver, model(on_gpu)[0])[:, :6], x[:, :6])


def test_the_memory_of_a_dropped_output_is_used_again(driver, load):
    model, x = load(affine()), GpuArray(driver, X)
    first = address_of(model(x))
    driver.calls()
    assert {address_of(model(x)) for _ in range(5)} == {first}
    calls = driver.calls()
    assert calls["cuMemAlloc"] == calls["cuMemFree"] == calls["cuGraphExecKernelNodeSetParams"] == 0


def test_a_consumer_keeps_an_output_alive(driver, load):
    model, x = load(affine()), GpuArray(driver, X)
    capsule = model(x).__dlpack__(max_version=(1, 0))
    assert address_of(model(x)) != tensor_in(capsule).data


def test_a_dropped_output_that_a_stream_still_reads_is_not_overwritten(driver, load):
    model, x, other = load(affine()), GpuArray(driver, X), GpuArray(driver, X + 1)
    with driver.context():
        side = driver.create("cuStreamCreate", 1)
        for stream in (1, side):
            reading = start_reading(driver, model(x), stream)
            model(other)
            assert_array_equal(reading.result(np.float32), Y.ravel())
        driver.call("cuStreamDestroy_v2", side)


def test_outputs_outlive_the_model(driver, load):
    y = load(affine())(GpuArray(driver, X))
    assert driver.live() == {"memory": 1, "context": 1}
    assert_array_equal(to_host(driver, y), Y)


def test_spare_outputs_give_way_when_memory_runs_out(driver, load):
    model = load(affine())
    large = GpuArray(driver, np.ones((100_000, 3), np.float32))
    small = GpuArray(driver, np.ones((50_000, 3), np.float32))
    for output in [model(large) for _ in range(5)]:
        assert output.shape == (100_000, 3)
    del output
    driver.set(memory_bytes=8_000_000)
    assert_array_equal(to_host(driver, model(small))[-1], 2 * (BIAS + 2))


def test_narrow_floats_pass_from_model_to_model(driver, load):
    def to_bfloat16(built):
        (entry,) = built.plan.entry_points
        outputs = (replace(entry.outputs[0], dtype="bfloat16"),)
        return replace(
            built, plan=replace(built.plan, entry_points=(replace(entry, outputs=outputs),))
        )

    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    y = load(to_bfloat16(identity("int16", (2,))))(GpuArray(driver, x.view(np.int16)))
    assert_array_equal(to_host(driver, load(identity("bfloat16", (2,)))(y)), x, strict=True)


def test_an_output_is_never_copied_silently(driver, load):
    y = load(affine())(GpuArray(driver, X))
    for request in ({"copy": True}, {"dl_device": (1, 0)}):
        with pytest.raises(BufferError):
            y.__dlpack__(**request)
    with pytest.raises(Error, match=r"is on a GPU; use torch\.from_dlpack"):
        np.asarray(y)


def test_tensors_in_the_wrong_place(driver, load):
    model = load(affine())
    with pytest.raises(Error, match="input 'shift' is on cuda:1, but the model is on cuda:0"):
        model(GpuArray(driver, X), GpuArray(driver, X, gpu=1))
    x = GpuArray(driver, X)
    with pytest.raises(
        Error, match="input 'x' is on a GPU, but the device 'simt' takes tensors in"
    ):
        load.on("simt")(affine())(x)
    copies = identity("float32", X.shape)
    for_cpu = replace(copies, plan=replace(copies.plan, device="cpu", kernels=()), code=b"")
    with pytest.raises(Error, match="input 'x' is on a GPU, but the device 'cpu'"):
        load.on("cpu")(for_cpu)(x)
    for address in (X.ctypes.data, x.address + 16):
        x.address = address
        with pytest.raises(Error, match="input 'x' does not lie in the memory of a GPU"):
            model(x)
    x.device_type = 10
    with pytest.raises(Error, match="input 'x' is neither in the CPU's memory nor on a CUDA GPU"):
        model(x)
    assert_array_equal(model(X), Y)
