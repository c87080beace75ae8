"""Complex numbers in functions of Oarlock tensors, against NumPy."""

import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from science_models import assert_close, compiled, noise

import oarlock as ok
from oarlock.cli.main import main

slow = pytest.mark.slow
OAR_RUN = Path(sysconfig.get_path("scripts"), "oar-run")
MATRIX = noise((5, 3), seed=2)


def formulas(xp, z, w, x):
    """`xp` is NumPy or Oarlock."""
    changed = z.copy()
    changed[1:, ::2] = w[:2, :3]
    changed[[0, 2], 1] *= 1j
    return {
        "sums": (z + w, z - x, 2.5 - z, -z, z.sum(0), z.mean(), xp.cumsum(z, 1)),
        "products": (z * w, z * x, (1 + 2j) * x, z / w, x / z, z / 3),
        "powers": (z**3, z**-2, z**0.5, z**1.7, z**w, 2**z),
        "functions": [
            getattr(xp, name)(z) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh")
        ],
        "parts": (z.real, z.imag, z.conj(), abs(z), xp.angle(z), xp.var(z, 1), xp.imag(x)),
        "choices": (xp.where(x > 0, z, 1j), z == w, z != z.conj().conj(), xp.isnan(z)),
        "views": (z.T, z[::-1, 1:4].reshape(9), z[[2, 0, 2]], changed),
        "joins": (xp.concatenate([z, x]), xp.pad(z, [(1, 0), (0, 2)], constant_values=2j)),
        "matrices": (z @ MATRIX.astype(z.dtype), xp.einsum("ij,kj->ki", z, w.conj())),
    }


def operands(dtype):
    return noise((3, 5), dtype), noise((3, 5), dtype, 1), noise((3, 5), dtype, 3).real.copy()


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        (None, np.complex64),
        (None, np.complex128),
        ("cpu", np.complex64),
        pytest.param("cpu", np.complex128, marks=slow),
        pytest.param("simt", np.complex64, marks=slow),
    ],
)
def test_formulas(target, dtype):
    arrays = operands(dtype)
    if target:
        found = compiled(lambda z, w, x: formulas(ok, z, w, x), arrays, target=target)(*arrays)
    else:
        found = formulas(ok, *map(ok.asarray, arrays))
    for name, expected in formulas(np, *arrays).items():
        for number, pair in enumerate(zip(found[name], expected, strict=True)):
            assert pair[0].dtype == pair[1].dtype, (name, number)
            assert_close(*pair, name=f"{name} {number}")


def test_extremes_axes_and_branch_cuts():
    sizes = np.array([0, 1e-30, 1, 1e30], np.float32)
    signed = np.concatenate([sizes, -sizes])
    z = np.stack(np.meshgrid(signed, signed), -1).view(np.complex64).ravel()
    tensor, wide, others = ok.asarray(z), z.astype(np.complex128), z != 0
    for name in ("abs", "angle", "sqrt"):
        expected = getattr(np, name)(wide)
        np.testing.assert_allclose(getattr(ok, name)(tensor), expected, 1e-6, 1e-44, err_msg=name)
    np.testing.assert_allclose(ok.log(z[others]), np.log(wide[others]), 1e-6, 1e-7)
    np.testing.assert_allclose(1 / ok.asarray(z[others]), 1 / wide[others], 1e-6)
    np.testing.assert_array_equal(ok.zeros(3, np.complex64) ** np.array([0, 2, 0.3]), [1, 0, 0])


def differences(function, z, step=1e-6):
    """By the real part, plus `1j` times that by the imaginary: PyTorch's convention."""
    found = np.zeros_like(z)
    for index in np.ndindex(z.shape):
        for unit in (1, 1j):
            moved = np.zeros_like(z)
            moved[index] = unit * step
            rise = float(function(ok.asarray(z + moved))) - float(function(ok.asarray(z - moved)))
            found[index] += unit * rise / (2 * step)
    return found


def test_first_and_second_derivatives():
    def loss(z):
        mixed = ok.sqrt(z) * ok.tanh(z[::-1]) / ok.cos(z) + ok.log(z) ** 2 + z ** z.conj()
        return (abs(ok.fft.fft(ok.sin(mixed))) * ok.angle(ok.exp(z))).sum()

    # Parts that are 0 are where a formula's `abs` would lose a slope.
    z, direction = np.array([0.7j, 0.5, -0.4 + 0.3j]), noise((3,), np.complex128)

    def along(z):
        return (ok.grad(loss)(z) * direction.conj()).real.sum()

    for function in (loss, along):
        model = compiled(ok.grad(function), (z,)) if function is loss else ok.grad(function)
        np.testing.assert_allclose(model(z), differences(function, z), rtol=1e-6)


def test_slopes_at_zero_and_of_equal_parts():
    zero = np.zeros(2, np.complex64)
    np.testing.assert_array_equal(ok.grad(lambda z: (abs(z) + ok.angle(z)).sum())(zero), zero)
    slope = ok.grad(lambda z: (z * (2 + 3j)).real.sum())
    model = compiled(lambda x: slope(ok.zeros(2, np.complex64)) * x, (zero,))
    np.testing.assert_array_equal(model(zero + 1), [2 - 3j] * 2)


def test_a_strided_input_is_read_and_written():
    def rotate(z):
        z *= 1j
        return z.sum()

    whole = noise((4, 6), np.complex128)
    expected, view = whole.copy(), whole[::-1, ::2]
    expected[::-1, ::2] *= 1j
    model = compiled(rotate, (view,))
    assert [x[1:3] for x in (*model.inputs, *model.outputs)] == [
        ("complex128", (4, 3)),
        ("complex128", ()),
    ]
    assert_close(model(view), expected[::-1, ::2].sum())
    np.testing.assert_array_equal(whole, expected)
    with pytest.raises(ok.Error, match="has dtype complex64, but must have dtype complex128"):
        model(view.astype(np.complex64))


def test_the_summary_and_the_commands(tmp_path, capfd):
    z, paths = noise((2, 5)), [str(tmp_path / name) for name in ("m.oar", "in.npz", "out.npz")]
    artifact = ok.compile(lambda z: z @ MATRIX, (z,))
    summary = artifact.summary()
    described = [summary[key][0] for key in ("inputs", "outputs", "parameters")]
    assert [(x["dtype"], x["shape"]) for x in described] == [
        ("complex64", shape) for shape in ([2, 5], [2, 3], [5, 3])
    ]
    artifact.save(paths[0])
    np.savez(paths[1], z=z)
    arguments = [paths[0], "--inputs", paths[1], "--outputs", paths[2]]
    assert not main(["run", *arguments])
    assert_close(np.load(paths[2])["output0"], z @ MATRIX)
    (tmp_path / "out.npz").unlink()
    subprocess.run([OAR_RUN, *arguments], check=True)
    assert_close(np.load(paths[2])["output0"], z @ MATRIX)


def test_a_sharding_has_the_source_models_dimensions():
    sharding = {"z": (None, "tp"), "weight": ("tp", None)}
    z, weight = noise((2, 4)), noise((4, 3))
    summary = ok.compile(lambda z: z @ weight, (z,), mesh={"tp": 2}, sharding=sharding).summary()
    assert {entry["kind"] for entry in summary["collectives"]} == {"all_reduce"}
    assert sum(entry["bytes"] for entry in summary["collectives"]) == (z @ weight).nbytes


def test_what_needs_real_numbers_says_so():
    z = noise((2, 5))
    with pytest.raises(ok.Error, match=r"loss must be a float.*complex64"):
        ok.compile(lambda z: (z @ MATRIX).sum(), (z,), optimizer=ok.optim.SGD(0.1))
    with pytest.raises(ok.Error, match="calibrate takes no model whose inputs or outputs"):
        ok.compile(lambda z: z @ MATRIX, (z,), precision="int8", calibrate={"z": z})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: z < 1, "less.*have no order"),
        (lambda z: z.max(), "max.*cannot be combined by max"),
        (lambda z: z.prod(), "cannot be combined by prod"),
        (ok.relu, "relu.*no form for complex"),
        (ok.floor, "floor.*no form for complex"),
        (ok.softmax, "softmax.*no form for complex"),
        (ok.sort, "sort.*no form for complex"),
        (lambda z: z.astype(np.float32), "would drop the imaginary part"),
        (lambda z: ok.full(2, 1j, np.float32), "does not fit in float32"),
        (lambda z: z[z], "indices must be integers"),
        (ok.grad(ok.sum), "real"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ok.Error, match=message):
        ok.compile(lambda z: function(z), (noise((3,)),))
