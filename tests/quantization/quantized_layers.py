"""Layers to quantize, data for them, and what the NumPy reference makes of that."""

import numpy as np
import reference

from oarlock.in_process.scratch import load_contents
from oarlock_compiler.driver import pipeline
from oarlock_dialects import dtypes, ops
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.tensors import shape

RANDOM = np.random.default_rng(0)
WEIGHT_FORMATS = {"fp8": "fp8-weights"}


def normal(*dims):
    """With magnitudes that differ from block to block, so that a wrong scale shows."""
    rows, columns = (2.0 ** RANDOM.uniform(-3, 3, -(-n // 16)).repeat(16)[:n] for n in dims)
    return (RANDOM.standard_normal(dims) * rows[:, None] * columns).astype(np.float32)


def rounded(x, recipe):
    return reference.dequantize(*reference.quantize(x, recipe), recipe=recipe).astype(np.float64)


def layers(weights, terms):
    with ProgramBuilder() as builder:
        x = builder.input("x", [builder.dimension("rows", 0, 1000, 8), terms], dtypes.F32)
        outputs = {}
        for number, weight in enumerate(weights):
            rows = ops.slice(x, [0, 0], [shape(x)[0], weight.shape[1]])
            matrix = ops.transpose(builder.weight(f"layer{number}.weight", weight), [1, 0])
            outputs[f"output{number}"] = ops.matmul(rows, matrix)
        return builder.finish(outputs)


def load(program, precision, target="cpu"):
    contents = pipeline.compile_program(program, target, precision=precision)
    return load_contents(contents), sum(weight.data.nbytes for weight in contents.weights)
