"""Compiles and loads programs, and compares them with the interpreter."""

import tempfile
from pathlib import Path

import numpy as np

import oarlock_runtime
from oarlock.in_process.scratch import load_contents
from oarlock_compiler.driver import pipeline
from oarlock_dialects import dtypes
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import ProgramBuilder


def loaded(artifact, **options):
    """By way of a file, as a user loads it."""
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(path := Path(folder, "model.oar"))
        return oarlock_runtime.load(path, **options)


def load(program, target="cpu", threads=None):
    """A function from the inputs to the list of outputs."""
    model = load_contents(pipeline.compile_program(program, target), threads)

    def call(*inputs):
        outputs = model(*inputs)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    return call


def finish(builder, outputs):
    return builder.finish({f"output{number}": value for number, value in enumerate(outputs)})


def program_of(function, *examples):
    """A program of static shapes from a function of IR values that returns a list."""
    with ProgramBuilder() as builder:
        inputs = [builder.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(examples)]
        return finish(builder, function(*inputs))


def assert_close(actual, expected, tolerance=2e-5):
    """Element by element, to a fraction of the largest finite value. Integers must be equal."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not dtypes.is_float(expected.dtype):
        np.testing.assert_array_equal(actual, expected)
        return
    if dtypes.is_narrow_float(expected.dtype):
        tolerance = 2.0**-7
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_matches_interpreter(program, calls, target="cpu", tolerance=2e-5):
    expected = [Interpreter(program)(*inputs) for inputs in calls]
    model = load(program, target)
    for inputs, wanted in zip(calls, expected, strict=True):
        for actual, reference in zip(model(*inputs), wanted, strict=True):
            assert_close(actual, reference, tolerance)
