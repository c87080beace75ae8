"""A vendor's lowering, run by the emulator of `simt`, and programs that reach all of its tiles."""

import re

import numpy as np
from compiled import finish
from picky_backend import installed

from oarlock_compiler.backend import Chip, code_module
from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.cuda.source import ported_source
from oarlock_compiler.targets.cuda.target import SimtTarget
from oarlock_compiler.targets.gpu.backend import GpuBackend
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu
from oarlock_dialects import ops
from oarlock_dialects.program import Program, ProgramBuilder
from oarlock_dialects.tensors import shape

RANDOM = np.random.default_rng(0)


def emulated(lowering=LowerToGpu, functions="", **chip):
    """`functions` is C++ for the instructions. With few multiprocessors, tiles are large sooner."""
    members = {
        "lowering_pass": lowering,
        "lowering": GpuBackend.lowering,
        "chip": lambda self: Chip(**{"warp_size": 64, "memories": {"shared": 64 << 10}} | chip),
        "multiprocessors": lambda self: 4,
        "listing": lambda self, program: ported_source(code_module(program), functions),
    }
    return installed("emulated", type("Emulated", (SimtTarget,), members))


def normal(*dims, dtype=np.float32):
    return RANDOM.standard_normal(dims).astype(dtype)


def copy_of(program):
    return Program(Program.parse(program.text()).module, program.weights)


def variants(program, target):
    text = pipeline.emit(copy_of(program), target, "gpu")
    return set(re.findall(r"gpu\.func @(?:matmul|conv)_\d+_(\w+)", text))


def ragged_product(dtype, transposed=False):
    """With an epilogue. Its calls take the vector kernel, both tiles, and a sum in parts."""
    with ProgramBuilder() as builder:
        m, k = (builder.dimension(name, 0, 2000, 8) for name in ("m", "k"))
        a = builder.input("a", [k, m] if transposed else [m, k], dtype)
        b = builder.input("b", [118, k] if transposed else [k, 118], dtype)
        factors = [ops.transpose(x, [1, 0]) if transposed else x for x in (a, b)]
        product = ops.matmul(*factors, wide=True)
        bias = ops.broadcast(builder.constant(normal(118)), shape(product), [1])
        program = finish(builder, [ops.elementwise("max", product, bias)])
    sizes = [(1, 7), (5, 0), (67, 33), (200, 75), (9, 601)]
    calls = [[normal(m, k, dtype=dtype), normal(k, 118, dtype=dtype)] for m, k in sizes]
    return program, [[x.T.copy() if transposed else x for x in call] for call in calls]


def padded_convolution(dtype):
    image = normal(2, 13, 9, 24, dtype=dtype)
    with ProgramBuilder() as builder:
        x = builder.input("x", image.shape, dtype)
        weight = builder.constant(normal(3, 3, 12, 40, dtype=dtype))
        program = finish(builder, [ops.conv(x, weight, [2, 1], [1, 1], [1, 1], [1, 1], 2)])
    return program, [[image]]
