"""Fourier transforms of Oarlock tensors, against NumPy's in double precision."""

import math

import numpy as np
import pytest
from science_models import assert_close, compiled, noise

import oarlock
from oarlock import fft
from oarlock.importing.tracing import trace
from oarlock_dialects import operations, sizes, tensors

slow = pytest.mark.slow
# One matmul; two and three stages; a prime; and products with one and two large primes.
LENGTHS = (1, 2, 7, 64, 90, 1155, 67, 134, 4757)


def reference(name, x, *args, **kwargs):
    return getattr(np.fft, name)(x.astype(np.promote_types(x.dtype, np.float64)), *args, **kwargs)


def one_axis(transform, z, x):
    length = x.shape[-1]
    return [
        transform("fft", z),
        transform("ifft", z),
        transform("rfft", x),
        transform("irfft", z, length),
    ]


def ours(name, x, *args, **kwargs):
    return getattr(fft, name)(x, *args, **kwargs)


def check(function, arrays, run):
    for number, pair in enumerate(zip(run(*arrays), function(reference, *arrays), strict=True)):
        assert np.finfo(pair[0].dtype).bits == np.finfo(arrays[0].dtype).bits
        assert_close(*pair, name=f"result {number}")


def inputs(shape, dtype):
    return noise(shape, np.promote_types(dtype, np.complex64)), noise(shape, dtype, 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_eagerly_at_many_lengths(dtype):
    for length in LENGTHS:
        arrays = inputs((2, length), dtype)
        check(one_axis, arrays, lambda *xs: one_axis(ours, *xs))


@slow
def test_eagerly_at_every_length():
    for length in range(1, 300):
        check(one_axis, inputs((length,), np.float64), lambda *xs: one_axis(ours, *xs))


@pytest.mark.parametrize(
    ("target", "dtype", "length"),
    [
        ("cpu", np.float32, 134),
        *(
            pytest.param(target, dtype, length, marks=slow)
            for target in ("cpu", "simt")
            for dtype, length in ((np.float32, 1155), (np.float64, 134))
        ),
        pytest.param("cpu", np.float32, 65536, marks=slow),
        pytest.param("cpu", np.float64, 65537, marks=slow),
    ],
)
def test_compiled_with_a_dynamic_batch(target, dtype, length):
    batch = {0: oarlock.Dim("batch", min=0, max=64)}
    model = compiled(
        lambda z, x: one_axis(ours, z, x),
        inputs((3, length), dtype),
        dynamic_shapes=[batch, batch],
        target=target,
    )
    for count in (3, 1, 0, 7):
        check(one_axis, inputs((count, length), dtype), model)


def with_settings(transform, z, x):
    return [
        transform("fft", x, 9, 0, "ortho"),
        transform("ifft", z, n=3, axis=1, norm="forward"),
        transform("rfft", x, 8, -2, "forward"),
        transform("irfft", z, axis=0, norm="ortho"),
        transform("irfft", z, 15),
        transform("fft2", z, norm="forward"),
        transform("ifft2", z, (3, 70), (2, 0)),
        transform("rfft2", x, (7, 4), norm="ortho"),
        transform("irfft2", z),
        transform("irfft2", z, (6, 5), (2, 0), "forward"),
        transform("fftn", x),
        transform("ifftn", z, (2, 3), (-2, -1)),
        transform("rfftn", x, axes=(2, 0, 1)),
        transform("irfftn", z),
        transform("fftshift", z),
        transform("ifftshift", x, 1),
    ]


@pytest.mark.parametrize("target", [None, *(pytest.param(t, marks=slow) for t in ("cpu", "simt"))])
def test_lengths_axes_and_norms(target):
    def function(z, x):
        return with_settings(ours, z, x)

    arrays = inputs((4, 5, 6), np.float32)
    check(with_settings, arrays, compiled(function, arrays, target=target) if target else function)


def test_frequencies():
    for count in (1, 8, 9):
        assert_close(fft.fftfreq(count, 0.1), np.fft.fftfreq(count, 0.1), 1)
        assert_close(fft.rfftfreq(count, dtype=np.float64), np.fft.rfftfreq(count), 1)


def test_a_spectral_derivative_and_its_own_derivatives():
    """The energy of a derivative is a quadratic form, whose matrix NumPy can write out."""
    length = 67
    factors = 1j * np.arange(length // 2 + 1)
    matrix = np.fft.irfft(np.fft.rfft(np.eye(length)) * factors, length)
    x, direction = noise((2, length), np.float64)
    slope = oarlock.grad(lambda x: (fft.irfft(fft.rfft(x) * factors, length) ** 2).sum())
    assert_close(slope(x), 2 * x @ matrix @ matrix.T, 64)
    curvature = oarlock.jvp(slope, [x], [direction])[1]
    assert_close(curvature, 2 * direction @ matrix @ matrix.T, 64)


def cost(length):
    """The multiplications and the elements that are computed, and the bytes of tables."""
    program = trace(lambda z: fft.fft(z), [np.zeros(length, np.complex64)], None, None)
    work = 0
    for op in operations.nested_ops(program.main()):
        terms = tensors.shape(op.operands[0])[-1] if op.name == "oar.matmul" else 1
        work += sizes.total(terms * tensors.element_count(result) for result in op.results)
    return work, sum(table.nbytes for table in program.weights.values())


@pytest.mark.parametrize(
    ("lengths", "steps", "table_bytes"),
    [
        ((2**10, 2**13, 2**16, 2**19, 3**10, 7 * 11 * 13 * 17 * 19), 40, 32),
        # Primes, and a product of two.
        ((1009, 8191, 65537, 257 * 263), 200, 128),
    ],
)
def test_work_grows_as_n_log_n(lengths, steps, table_bytes):
    for length in lengths:
        work, stored = cost(length)
        assert work <= steps * length * math.log2(length), length
        assert stored <= table_bytes * length, length


@pytest.mark.parametrize("precision", ["bf16", pytest.param("int8", marks=slow)])
def test_no_precision_rounds_a_transform(precision):
    weight = np.eye(80, dtype=np.float32)

    def function(x):
        return fft.rfft(x), oarlock.grad(lambda x: fft.rfft(x).real.sum())(x), x @ weight

    x = noise((2, 80), np.float32)
    spectrum, slope, _ = compiled(function, (x,), precision=precision)(x)
    assert_close(spectrum, reference("rfft", x))
    assert_close(slope[0], np.fft.rfft(np.eye(80)).real.sum(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (fft.fft, "fft.*must be static, but is length"),
        (lambda z: fft.fft(z, 0), r"must be from 1 to \d+, not 0"),
        (lambda z: fft.fft(z, 2.5), "not 2.5"),
        (lambda z: fft.fft(z, 2**40), "must be from 1 to"),
        (lambda z: fft.fft2(z, 3), "a length for each axis"),
        (lambda z: fft.fftfreq(2.5), "must be an integer"),
        (lambda z: fft.fft(z, 4, 2), "axis 2 is out of range"),
        (lambda z: fft.fft(z, 4, norm="unit"), "norm must be"),
        (lambda z: fft.fft2(z, (4,)), r"1 length\(s\) for 2 axes"),
        (lambda z: fft.fft2(z, (4, 4), (0, 0)), "name an axis twice"),
        (lambda z: fft.rfft(z, 4), "real numbers got complex64"),
        (lambda z: fft.fftn(z[0, 0]), "at least one axis"),
    ],
)
def test_refusals(function, message):
    shapes = [{1: oarlock.Dim("length", min=1, max=9)}]
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(lambda z: function(z), (noise((2, 4)),), dynamic_shapes=shapes)


def test_a_dynamic_axis_is_padded_or_cut_to_a_fixed_length():
    shapes = [{0: oarlock.Dim("length", min=1, max=20)}]
    model = compiled(lambda z: fft.fft(z, 8), (noise((5,)),), dynamic_shapes=shapes)
    for length in (1, 8, 13):
        assert_close(model(noise((length,))), reference("fft", noise((length,)), 8))
