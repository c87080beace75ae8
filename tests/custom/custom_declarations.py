"""Kernels over functions.c and OpenBLAS, and ways to run what uses them."""

import atexit
import ctypes
import functools
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import oarlock

EXAMPLE = Path(__file__).parents[2] / "examples/openblas.py"
(SGEMM,) = runpy.run_path(EXAMPLE)["KERNELS"]
ROWS = ({0: oarlock.Dim("rows", min=0, max=1000)},)


@functools.cache
def library():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    path, source = Path(folder, "libfunctions.so"), Path(__file__).with_name("functions.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source, "-lm"], check=True)
    return path


def calls():
    return ctypes.CDLL(library()).count_calls()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def kernel(op, function, arguments, **options):
    options.setdefault("library", None if "cuda" in options else library())
    return oarlock.Kernel(op, function=function, arguments=arguments, **options)


def root(**options):
    function = options.pop("function", "int checked_root(const float *x, float *y, int8_t count)")
    arguments = options.pop("arguments", lambda x, y: [x, y, x.size])
    return kernel(options.pop("op", "oar.sqrt"), function, arguments, **options)


def bias_relu(**options):
    return kernel(
        oarlock.Pattern(lambda x, b: oarlock.relu(x + b), [normal(2, 4), normal(4)]),
        "void bias_relu(const float *, const float *, float *, int64_t, int)",
        lambda x, b, y: [x, b, y, x.size // b.size, b.size],
        **options,
    )


def extremes(op, **options):
    return kernel(
        op,
        "void row_extremes(const float *x, float *largest, int64_t *place, int rows, int columns)",
        lambda x, largest, place: [x, largest, place, *x.shape],
        **options,
    )
