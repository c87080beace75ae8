"""The ways to run a program, and the comparison of their results. It needs no torch."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import oarlock_runtime
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver.pipeline import compile_program
from oarlock_dialects import dtypes
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import Program, input_names, output_names
from oarlock_runtime._signature import Signature

# Relative and absolute. A narrow float may be off by a rounding or two.
TOLERANCES = {
    dtypes.F64: (1e-11, 1e-12),
    dtypes.F32: (1e-5, 2e-6),
    dtypes.F16: (2e-3, 1e-3),
    dtypes.BF16: (1.6e-2, 8e-3),
}


def interpret(program, interpreter=None):
    inputs = input_names(program.main())
    signature = Signature(
        program.get("oar.signature").encode(), inputs, output_names(program.main())
    )
    interpreter = interpreter or Interpreter(program)

    def run(*args, **kwargs):
        return signature.build_result(interpreter(*signature.flatten(args, kwargs)))

    return run


def compile_for(target, program):
    # Compiling rewrites a program, so it gets a copy.
    contents = compile_program(
        Program(Program.parse(program.text()).module, program.weights), target
    )
    with tempfile.TemporaryDirectory() as folder:
        write_artifact(contents, Path(folder, "case.oar"))
        return oarlock_runtime.load(Path(folder, "case.oar"))


# Each turns a program into a function that is called as the source model is.
BACKENDS = {
    "interpreter": interpret,
    **{target: functools.partial(compile_for, target) for target in ("cpu", "simt", "simt:sm_80")},
}


def assert_same(actual, expected, where="result", exact=False, tolerance=None):
    """Compares nesting, dtypes, shapes and elements, and reports every tensor that differs."""
    differences = list(_differences(actual, expected, where, exact, tolerance))
    assert not differences, "\n".join(differences)


def _differences(actual, expected, where, *limits):
    if isinstance(expected, Mapping):
        assert list(actual) == list(expected), where
        for key in expected:
            yield from _differences(actual[key], expected[key], f"{where}[{key!r}]", *limits)
    elif isinstance(expected, tuple | list):
        assert isinstance(actual, list if isinstance(expected, list) else tuple), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from _differences(*pair, f"{where}[{index}]", *limits)
    elif isinstance(expected, np.ndarray | np.generic):
        if difference := _array_difference(actual, np.asarray(expected), *limits):
            yield f"{where}: {difference}"
    elif actual != expected:
        yield f"{where}: got {actual!r}, expected {expected!r}"


def _array_difference(actual, expected, exact, tolerance):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"got {actual.dtype} {actual.shape}, expected {expected.dtype} {expected.shape}"
    if dtypes.is_float(expected.dtype):
        relative, absolute = (0, 0) if exact else TOLERANCES.get(expected.dtype, (0, 0))
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        same = np.isclose(actual, expected, relative, tolerance or absolute, equal_nan=True)
    else:
        same = actual == expected
    if same.all():
        return None
    first = tuple(map(int, np.argwhere(np.atleast_1d(~same))[0]))[: same.ndim]
    return (
        f"{(~same).sum()} of {same.size} elements differ; "
        f"at {first} got {actual[first]}, expected {expected[first]}"
    )
