"""What random programs have found, each in its smallest form."""

import ctypes

import numpy as np
import pytest
from compiled import load, program_of

from oarlock_compiler.driver import pipeline
from oarlock_dialects import dtypes, ops
from oarlock_dialects.ops.scaled_products import Factor


@pytest.mark.parametrize("element", [dtypes.BF16, dtypes.I8, dtypes.I16], ids=str)
def test_a_tail_of_one_narrow_element_is_stored_alone(element, tmp_path):
    """The kernel is called directly, so that the memory after its result can be seen."""
    x, memory = np.arange(17, dtype=np.int32) % 11, np.full(24, 7, element)
    program = program_of(lambda x: [ops.cast(ops.elementwise("mul", x, x), element)], x)
    contents = pipeline.compile_program(program, "cpu")
    (tmp_path / "kernels.so").write_bytes(contents.code)
    kernel = ctypes.CDLL(tmp_path / "kernels.so")[contents.plan.kernels[0]]
    buffers = (ctypes.c_void_p * 2)(x.ctypes.data, memory.ctypes.data)
    kernel(buffers, None, ctypes.c_int64(0), ctypes.c_int64(1), None, None)
    assert memory.tolist() == [*(x * x), *[7] * 7]


def test_a_scalar_f16_takes_its_sign_from_an_f64():
    def signed(x, y, a, b):
        return [
            ops.cast(ops.elementwise("copysign", x, y), dtypes.F16),
            ops.elementwise("rem", a, b),
        ]

    inputs = [np.array(1.5), np.array(-1e-300), np.array(-7, np.float16), np.array(2, np.float16)]
    assert load(program_of(signed, *inputs))(*inputs) == [-1.5, -1]


def test_f64_values_multiply_codes_on_a_gpu():
    x = np.arange(40.0).reshape(5, 8)
    codes = np.arange(24, dtype=np.int8).reshape(8, 3)

    def product(x, codes):
        return [
            ops.scaled_matmul(Factor(x), Factor(codes, ops.full([1, 3], 2, dtypes.F32), (0, 1)))
        ]

    (actual,) = load(program_of(product, x, codes), "simt")(x, codes)
    np.testing.assert_array_equal(actual, 2 * x @ codes)
