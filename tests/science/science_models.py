"""Compiling, loading and comparing, for the tests of this folder. It needs no torch."""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np

import oarlock

EXAMPLES = Path(__file__).parents[2] / "examples"


def compiled(model, args, **options):
    with tempfile.TemporaryDirectory() as folder:
        oarlock.compile(model, args, inspection=False, **options).save(Path(folder, "model.oar"))
        return oarlock.load(Path(folder, "model.oar"))


def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def noise(shape, dtype=np.complex64, seed=0):
    random = np.random.default_rng(seed)
    real, imaginary = random.standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def assert_close(actual, expected, units=16, name=""):
    """Each element is within some roundings of its own size plus the typical one."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind), name
    if actual.dtype.kind not in "fc":
        return np.testing.assert_array_equal(actual, expected, name)
    bound = units * np.finfo(actual.dtype).eps
    typical = np.sqrt(np.mean(np.abs(expected) ** 2)) if expected.size else 0
    return np.testing.assert_allclose(actual, expected, bound, bound * typical, False, name)
