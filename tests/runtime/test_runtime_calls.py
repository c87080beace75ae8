"""What a call accepts, returns and refuses."""

import gc
import resource
import subprocess
import sys
from dataclasses import replace

import hand_built
import ml_dtypes
import numpy as np
import pytest
from hand_built import BIAS, TABLE, N, contents, launch, times

from oarlock_compiler.artifact.plan import Arithmetic, Buffer, Check, Dimension, TensorSpec
from oarlock_runtime import Error

DTYPES = [
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
]


def rows(count):
    return np.arange(3 * count, dtype=np.float32).reshape(count, 3)


def test_one_model_serves_every_size(load):
    model = load(hand_built.affine())
    for count in (2, 1, 0, 50_000, 7, 7):
        x = rows(count)
        np.testing.assert_array_equal(model(x, x), 2 * (2 * x + BIAS), strict=True)


def test_an_input_left_out_takes_its_default(load):
    model = load(hand_built.affine())
    x = rows(5)
    for result in (model(x), model(x, None), model(x=x)):
        np.testing.assert_array_equal(result, 2 * (x + BIAS + 1))


def test_model_describes_its_tensors(load):
    model = load(hand_built.affine())
    assert model.inputs == (("x", "float32", ("n", 3), False), ("shift", "float32", ("n", 3), True))
    assert model.outputs == (("y", "float32", ("n", 3), False),)
    assert model._example_shapes() == {"x": (2, 3), "shift": (2, 3)}


def test_flat_call_goes_by_name(load):
    model = load(hand_built.affine())
    np.testing.assert_array_equal(model._run({"x": rows(2)})["y"], model(rows(2)))
    with pytest.raises(Error, match="no input 'z'; its inputs are: x, shift"):
        model._run({"z": rows(2)})


def test_profile_lists_the_launches_that_had_work(load):
    model = load(hand_built.affine())
    timings = model._profile(rows(1000))
    assert [row[:2] for row in timings] == [("add", "add layer")] * 2 + [("scale", "scale layer")]
    assert all(0 < seconds < 10 for _, _, seconds in timings)
    assert model._profile(rows(0)) == []
    assert len(model._profile_run({"x": rows(1)})) == 3


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_passes_through(load, name):
    torch = pytest.importorskip("torch")
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    model = load(hand_built.identity(dtype, (3, 2), default=1))
    x = np.arange(6).reshape(2, 3).astype(dtype).T
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, name)).T
    np.testing.assert_array_equal(model(x), x, strict=True)
    np.testing.assert_array_equal(model(tensor), x, strict=True)
    np.testing.assert_array_equal(model(), np.ones((3, 2), dtype), strict=True)


@pytest.mark.parametrize(
    ("name", "count", "through_dlpack"),
    [("float8_e8m0fnu", 256, "float8_e8m0fnu"), ("float4_e2m1fn", 16, "uint8")],
)
def test_scales_and_4_bit_codes_pass_through(load, name, count, through_dlpack):
    torch = pytest.importorskip("torch")
    bits = np.arange(count, dtype=np.uint8)
    model = load(hand_built.identity(np.dtype(name), (count,)))
    for x in (bits.view(name), torch.from_numpy(bits).view(getattr(torch, through_dlpack))):
        assert (model(x).dtype.name, model(x).tobytes()) == (name, bits.tobytes())
    with pytest.raises(Error, match=f"has dtype int8, but must have dtype {name}"):
        model(torch.zeros(count, dtype=torch.int8))


def test_a_check_for_finite_weights_names_the_weight(load):
    checks = (Check("index", "a gather"), Check("finite", "the weight fc.weight"))
    model = load(hand_built.with_plan(hand_built.accumulator(), checks=checks))
    with pytest.raises(Error, match=r"not finite: NaN or infinity in the weight fc\.weight$"):
        model(np.array([1, 0, 2]))


def test_zero_dimensional_and_empty_tensors(load):
    scalar = load(hand_built.identity(np.dtype(np.float32), ()))(np.float32(2.5))
    assert isinstance(scalar, np.ndarray) and scalar.shape == () and scalar == 2.5
    empty = load(hand_built.identity(np.dtype(np.int8), (3, 0)))(np.zeros((3, 0), np.int8))
    assert empty.shape == (3, 0)


def misaligned(x):
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


def record_field(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda x: x[::-1, ::-1],
        lambda x: x[::2],
        lambda x: np.broadcast_to(x[1], x.shape),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        misaligned,
        record_field,
    ],
    ids=["fortran", "reversed", "sliced", "broadcast", "read-only", "misaligned", "record"],
)
def test_any_layout_gives_the_same_result(load, layout):
    x = layout(rows(6))
    np.testing.assert_array_equal(load(hand_built.affine())(x), 2 * (x + BIAS + 1))


def test_torch_tensors(load):
    torch = pytest.importorskip("torch")
    model = load(hand_built.affine())
    x = torch.from_numpy(rows(4))
    np.testing.assert_array_equal(model(x.clone().requires_grad_()), model(rows(4)))
    np.testing.assert_array_equal(model(x[1:]), model(rows(4)[1:]))
    np.testing.assert_array_equal(model(torch.complex(x, x).conj().imag), model(-rows(4)))
    assert model(x[:0]).shape == (0, 3)
    for wrong, message in [
        (x.double(), "input 'x' has dtype float64, but must have dtype float32"),
        (x.to(torch.complex64), "input 'x' has dtype complex64, but must have"),
        (x.to(torch.float8_e4m3fnuz), "input 'x' has an unsupported dtype"),
        (x.to("meta"), "input 'x' cannot be read through DLPack"),
        (x.to_sparse(), "input 'x' cannot be read through DLPack"),
    ]:
        with pytest.raises(Error, match=message):
            model(wrong)
    written = torch.ones(2, 3).T
    load(hand_built.add_in_place())(written, torch.ones(3, 2))
    assert written.eq(2).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "input 'x' is missing"),
        (([1.0],), "input 'x' must be a NumPy array or a DLPack tensor, not list"),
        ((np.zeros((2, 3)),), "input 'x' has dtype float64, but must have dtype float32"),
        ((np.zeros((2, 3), ">f4"),), "input 'x' has dtype >f4, but must have dtype float32"),
        ((rows(2)[0],), "input 'x' has rank 1, but must have rank 2"),
        ((np.zeros((1,) * 40, np.float32),), "input 'x' has rank 40, but must have rank 2"),
        ((rows(2)[:, :2],), "input 'x' has size 2 on axis 1, but must have size 3"),
        ((rows(2), rows(3)), "input 'shift' has size 3 on axis 0, but must have size n = 2"),
        (
            (np.broadcast_to(BIAS, (5_000_000, 3)),),
            "input 'x' has size 5000000 on axis 0, .* outside the compiled range 0 to 4194304",
        ),
    ],
)
def test_a_wrong_input_is_named(load, arguments, message):
    model = load(hand_built.affine())
    model(rows(4))
    with pytest.raises(Error, match=message):
        model(*arguments)
    np.testing.assert_array_equal(model(rows(2)), 2 * (rows(2) + BIAS + 1))


def scalar_probe(expressions, mark=0):
    """Returns the values of the expressions, for an input of length 2 * n + 1."""
    size = Arithmetic("add", times(2, N), 1)
    count = len(expressions)
    built = contents(
        [TensorSpec("x", "uint8", (size,))],
        [TensorSpec("values", "int64", (count,))],
        [launch("store_scalars", [Buffer("output", 0, 0, 8 * count)], expressions, count)],
    )
    dimension = Dimension("n", 1, 100, 1, input=0, axis=0, scale=2, offset=1)
    built = hand_built.with_entry_point(built, dimensions=(dimension,))
    return replace(built, code=hand_built.kernel_code(mark))


def test_expressions_follow_python(load):
    negative = times(N, -1)
    pairs = [(N, 4), (negative, 4), (N, -4), (negative, -4), (N, 0)]
    quotients = [Arithmetic("floordiv", *pair) for pair in pairs]
    chain = N
    for _ in range(5000):
        chain = Arithmetic("max", Arithmetic("add", chain, 1), chain)
    model = load(scalar_probe([*quotients, Arithmetic("min", N, 5), chain]))
    assert model(np.zeros(23, np.uint8)).tolist() == [2, -3, -3, 2, 0, 5, 5011]
    assert model(np.zeros(9, np.uint8)).tolist() == [1, -1, -1, 1, 0, 4, 5004]
    with pytest.raises(Error, match=r"size 8 on axis 0, which is not 2 \* n \+ 1 for any n"):
        model(np.zeros(8, np.uint8))


def test_a_size_that_overflows_is_refused(load):
    model = load(scalar_probe([times(N, 2**62)]))
    for _ in range(2):
        with pytest.raises(Error, match="overflows"):
            model(np.zeros(5, np.uint8))
    assert model(np.zeros(3, np.uint8)) == 2**62


def test_dynamic_sizes_are_spelled_as_in_python(load):
    size = Arithmetic("floordiv", Arithmetic("add", Arithmetic("max", N, 1), -1), times(2, 2))
    built = contents(
        [TensorSpec("x", "bool", (N,))], [TensorSpec("y", "bool", (size,))], [], longest=9
    )
    assert load(built).outputs[0].shape == ("(max(n, 1) - 1) // (2 * 2)",)


def test_models_keep_their_own_code(load):
    for mark in (1, 2, 1):
        model = load(scalar_probe([0], mark))
        assert model(np.zeros(3, np.uint8)) == mark
        del model
        gc.collect()
    models = [load(scalar_probe([0], mark)) for mark in (1, 2)]
    assert [model(np.zeros(3, np.uint8)) for model in models] == [1, 2]


def test_code_is_not_confused_with_a_library_that_had_its_descriptor(save, tmp_path):
    (tmp_path / "other.so").write_bytes(hand_built.kernel_code(mark=1))
    script = """if True:
        import ctypes, os, sys, numpy, oarlock_runtime
        descriptor = os.open(sys.argv[1], os.O_RDONLY)
        ctypes.CDLL(f"/proc/{os.getpid()}/fd/{descriptor}")
        os.close(descriptor)
        assert oarlock_runtime.load(sys.argv[2])(numpy.zeros(3, "uint8")) == 2
    """
    paths = [tmp_path / "other.so", save(scalar_probe([0], mark=2))]
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


def test_state_lasts_and_a_failed_call_changes_nothing(load):
    model = load(hand_built.accumulator())
    ids, copy = np.array([1, 2, 4]), np.zeros(6, np.float32)[::2]
    np.testing.assert_array_equal(model(ids, copy), BIAS + TABLE[ids])
    for written in (copy, copy.copy()):
        for wrong, message in [
            ([1, 40000, 2], r"^index 40000 is out of range for size 5 in embedding at model.py:7$"),
            ([1, 0, 2], r"^integer division by zero in div at model.py:9$"),
        ]:
            with pytest.raises(Error, match=message):
                model(np.array(wrong), written)
            np.testing.assert_array_equal(written, BIAS + TABLE[ids])
    np.testing.assert_array_equal(model(ids), BIAS + 2 * TABLE[ids])


@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray, misaligned, lambda x: x[::-1]])
def test_a_written_input_is_updated_in_any_layout(load, layout):
    a = layout(np.arange(8, dtype=np.float32).reshape(4, 2))
    expected = a + 1
    assert load(hand_built.add_in_place())(a, np.ones((4, 2), np.float32)) == ()
    np.testing.assert_array_equal(a, expected)


def test_a_written_input_must_be_writable_and_apart(load):
    model = load(hand_built.add_in_place())
    base = np.ones((5, 4), np.float32)
    dense = base.reshape(10, 2)
    read_only = np.broadcast_to(dense[:5].copy(), (5, 2))

    class Exporter:
        __dlpack__ = staticmethod(read_only.__dlpack__)

    for a, b, message in [
        (read_only, dense[:5], "input 'a' is read-only"),
        (Exporter(), dense[:5], "input 'a' is read-only"),
        (dense[:5], dense[4:9], "input 'b' shares memory with input 'a'"),
        (base[:, :2], base[:, 1:3], "input 'b' shares memory with input 'a'"),
        (np.lib.stride_tricks.as_strided(base, (5, 2), (4, 4)), read_only, "elements share memory"),
    ]:
        with pytest.raises(Error, match=message):
            model(a, b)
    assert (base == 1).all()
    model(base[:, :2], base[:, 2:])
    model(base[:, :2], Exporter())
    assert (base == [3, 3, 1, 1]).all()


@pytest.mark.parametrize("count", [4, 400_000])
def test_a_later_call_never_overwrites_an_output(load, count):
    model = load(hand_built.affine())
    views = [model(rows(count) + i)[1:] for i in range(3)]
    for _ in range(3):
        model(-rows(count))
    del model
    gc.collect()
    for i, view in enumerate(views):
        np.testing.assert_array_equal(view, 2 * (rows(count)[1:] + i + BIAS + 1))
        assert view.flags.writeable


def test_large_outputs_reuse_their_memory(load):
    model = load(hand_built.affine(), threads=1)
    x = rows(4_000_000)
    model(x, x)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(5):
        model(x, x)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 20


def test_a_tensor_past_two_to_the_31_elements(load):
    buffers = [Buffer("input", 0, 0, N), Buffer("output", 0, 0, 16)]
    specs = [TensorSpec("x", "uint8", (N,))], [TensorSpec("ends", "int64", (2,))]
    model = load(contents(*specs, [launch("read_ends", buffers, [N], N)], longest=2**40))
    x = np.zeros(2**32 + 5, np.uint8)  # Its pages are never touched.
    x[0], x[-1] = 3, 7
    assert model(x).tolist() == [3, 7]


def test_an_arena_too_large_to_allocate_is_an_error(load):
    model = load(hand_built.with_entry_point(hand_built.affine(), arena_bytes=times(N, 2**60)))
    with pytest.raises(Error, match="out of memory"):
        model(rows(2))


def test_import_needs_neither_compiler_nor_torch():
    script = "import sys, oarlock_runtime; print(*{name.split('.')[0] for name in sys.modules})"
    result = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    heavy = {"oarlock", "oarlock_compiler", "oarlock_dialects", "mlir", "torch", "safetensors"}
    assert not heavy & set(result.stdout.decode().split())
