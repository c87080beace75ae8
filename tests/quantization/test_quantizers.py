"""`oarlock.quantize` and `oarlock.dequantize` against the reference, bit for bit."""

import functools
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import reference
from hard_values import COLUMNS, assert_quantized, assert_same_bits, matrices

import oarlock

MATRICES = matrices()
# The other names share a format with one of these.
DISTINCT = ("fp8", "fp8-weights", "fp8-tensor", "mxfp8", "nvfp4", "int8")
E4M3, E2M1, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
BACKENDS = ["interpreter", "cpu", "simt"]
X = MATRICES["normal"][:3, :70]


def on(backend, function, *examples, dynamic_shapes=None):
    """Outside a trace the two functions run in the interpreter."""
    if backend == "interpreter":
        return function
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.oar")
        oarlock.compile(function, examples, None, dynamic_shapes, target=backend).save(path)
        return oarlock.load(path)


def round_trips(x):
    results = {recipe: oarlock.quantize(x, recipe) for recipe in DISTINCT}
    return {name: (*q, oarlock.dequantize(*q, recipe=name)) for name, q in results.items()}


@functools.cache
def for_any_rows(backend):
    rows = oarlock.Dim("rows", max=1000)
    return on(backend, round_trips, MATRICES["normal"], dynamic_shapes=[{0: rows}])


@pytest.mark.parametrize("backend", BACKENDS)
def test_hard_values_give_the_references_codes_and_scales(backend):
    cases = MATRICES | {f"{rows} rows": MATRICES["normal"][:rows] for rows in (1, 128)}
    for name, x in cases.items():
        for recipe, results in for_any_rows(backend)(x).items():
            assert_quantized(results, x, recipe, name)


@pytest.mark.parametrize("recipe", DISTINCT)
def test_the_hard_values_reach_every_code(recipe):
    codes = np.unique([reference.quantize(x, recipe)[0] for x in MATRICES.values()])
    # INT8 has no -128, and the reference only one of the two NaNs.
    assert len(codes) == (16 if recipe == "nvfp4" else 255)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("simt", marks=pytest.mark.slow)])
def test_the_last_axis_may_be_dynamic(backend):
    x = MATRICES["rows of every magnitude"][60:65]
    model = on(backend, round_trips, x, dynamic_shapes=[{1: oarlock.Dim("columns", max=COLUMNS)}])
    for columns in (1, 16, 70, 128, 129, COLUMNS):
        for recipe, results in model(x[:, :columns]).items():
            assert_quantized(results, x[:, :columns], recipe, f"{columns} columns")


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_code_dequantizes_under_every_scale(backend):
    every = np.arange(256, dtype=np.uint8)
    codes, scales = np.tile(every, (256, 1)), every[:, None]
    floats = reference.from_e8m0(scales) * np.float32(1.3)
    stored = {
        "mxfp8": (codes.view(E4M3), scales.repeat(8, 1).view(E8M0)),
        "nvfp4": (codes[:, :16].view(E2M1), scales.view(E4M3), np.array(0.37, np.float32)),
        "fp8": (codes.view(E4M3), floats.repeat(2, 1)),
        "int8": (codes.view(np.int8), floats),
    }

    def widen(stored):
        return {name: oarlock.dequantize(*parts, recipe=name) for name, parts in stored.items()}

    for recipe, values in on(backend, widen, stored)(stored).items():
        parts = (x.view(np.uint8) if x.itemsize == 1 else x for x in stored[recipe])
        assert_same_bits(values, reference.dequantize(*parts, recipe=recipe), recipe)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("fp8", [(E4M3, (3, 70)), (np.float32, (3, 1))]),
        ("fp8-weights", [(E4M3, (3, 70)), (np.float32, (1, 1))]),
        ("fp8-tensor", [(E4M3, (3, 70)), (np.float32, (1, 1))]),
        ("mxfp8", [(E4M3, (3, 70)), (E8M0, (3, 3))]),
        ("nvfp4", [(E2M1, (3, 70)), (E4M3, (3, 5)), (np.float32, ())]),
        ("nvfp4-weights", [(E2M1, (3, 70)), (E4M3, (3, 5)), (np.float32, ())]),
        ("int8", [(np.int8, (3, 70)), (np.float32, (3, 1))]),
        ("int8-weights", [(np.int8, (3, 70)), (np.float32, (3, 1))]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrays_are_quantized_at_once(recipe, expected):
    for x in (X, X.astype(ml_dtypes.bfloat16), X.astype(np.float16), X.astype(np.float64)):
        results = oarlock.quantize(x, recipe)
        assert [(type(y), y.dtype, y.shape) for y in results] == [
            (np.ndarray, *each) for each in expected
        ]
        results = (*results, oarlock.dequantize(*results, recipe=recipe))
        assert_quantized(results, x.astype(np.float32), recipe, x.dtype)


@pytest.mark.parametrize("recipe", ["fp8", "fp8-tensor", "mxfp8", "nvfp4", "int8"])
@pytest.mark.parametrize("shape", [(70,), (2, 3, 70)], ids=str)
def test_leading_axes_count_as_rows(recipe, shape):
    x = np.resize(MATRICES["normal"], shape)
    codes, scales, *rest = results = oarlock.quantize(x, recipe)
    assert (codes.shape, scales.ndim) == (shape, len(shape))
    results = (codes, scales, oarlock.dequantize(*results, recipe=recipe))
    codes, scales, wide = (y.reshape(-1, y.shape[-1]) for y in results)
    assert_quantized((codes, scales, *rest, wide), x.reshape(-1, 70), recipe, shape)


@pytest.mark.parametrize("recipe", DISTINCT)
@pytest.mark.parametrize("shape", [(0, 70), (3, 0)], ids=str)
def test_an_empty_array_has_empty_codes(recipe, shape):
    results = oarlock.quantize(np.zeros(shape, np.float32), recipe)
    assert results[0].shape == oarlock.dequantize(*results, recipe=recipe).shape == shape


def test_arrays_in_a_trace_become_weights():
    stored = oarlock.quantize(X, "nvfp4")

    def function(x):
        kept = oarlock.dequantize(*stored, recipe="nvfp4")
        return x * kept, oarlock.quantize(X, "mxfp8")[1], stored[0]

    product, scales, codes = on("cpu", function, X)(X)
    expected = reference.quantize(X, "nvfp4")
    assert_same_bits(product, X * reference.dequantize(*expected, recipe="nvfp4"), "product")
    assert_same_bits(scales, reference.quantize(X, "mxfp8")[1], "scales")
    assert_same_bits(codes, expected[0], "codes")


CODES, NIBBLES = np.zeros((3, 70), E4M3), np.zeros((3, 16), E2M1)
ONES, ONE = np.ones((3, 1), np.float32), np.float32(1)
REFUSALS = {
    "unknown recipe 'fp7'; choose from fp8, ": lambda: oarlock.quantize(X, "fp7"),
    "unknown recipe 'bf16'": lambda: oarlock.quantize(X, "bf16"),
    r"unknown recipe \[8\]": lambda: oarlock.dequantize(CODES, ONES, recipe=[8]),
    "x must hold floats, not int32": lambda: oarlock.quantize(X.astype(np.int32), "int8"),
    "x must have an axis": lambda: oarlock.quantize(ONE, "fp8"),
    "x must be .* not a list": lambda: oarlock.quantize([1.0], "fp8"),
    "x must hold floats, not complex64": lambda: oarlock.quantize(X.astype(np.complex64), "fp8"),
    "codes of int8 must be int8, not float8": lambda: oarlock.dequantize(
        CODES, ONES, recipe="int8"
    ),
    "scales of mxfp8 .* must be float8_e8m0fnu, not float32": lambda: oarlock.dequantize(
        CODES, ONES, recipe="mxfp8"
    ),
    r"scales of fp8-weights .* shape \[1, 1\], not \[3, 1\]": lambda: oarlock.dequantize(
        CODES, ONES, recipe="fp8-weights"
    ),
    "scales must be .* not a NoneType": lambda: oarlock.dequantize(CODES, None, recipe="fp8"),
    "fp8 has no tensor_scale": lambda: oarlock.dequantize(CODES, ONES, ONE, recipe="fp8"),
    "nvfp4 needs a tensor_scale": lambda: oarlock.dequantize(
        NIBBLES, ONES.astype(E4M3), recipe="nvfp4"
    ),
    r"tensor_scale of nvfp4 must have the shape \[\], not \[3, 1\]": lambda: oarlock.dequantize(
        NIBBLES, ONES.astype(E4M3), ONES, recipe="nvfp4"
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_refused_in_and_outside_a_trace(message):
    with pytest.raises(oarlock.Error, match=message):
        REFUSALS[message]()
    with pytest.raises(oarlock.Error, match=rf"test_quantizers\.py:\d+.*{message}"):
        oarlock.compile(lambda x: REFUSALS[message](), (X,))
