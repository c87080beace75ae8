"""Elementwise and reduction kernels for each kind of GPU, and what is printed for them."""

import re

import numpy as np
import pytest
from compiled import assert_matches_interpreter, finish, program_of

from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.cuda.target import SimtTarget
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu
from oarlock_dialects import ops
from oarlock_dialects.dtypes import BF16, BOOL, F32, I64
from oarlock_dialects.locations import Source
from oarlock_dialects.program import ProgramBuilder

RANDOM = np.random.default_rng(0)


def kernels_of(program):
    """The generated source, without the primitives."""
    return pipeline.emit(program, "cuda:sm_80", "source").rpartition("#endif")[2]


@pytest.mark.parametrize("gpu", ["warp32", "warp64", "no shuffles"])
def test_reductions_of_every_shape(gpu, monkeypatch):
    if gpu == "no shuffles":
        monkeypatch.setattr(SimtTarget, "lowering", lambda _: LowerToGpu(shuffles=0))
    with ProgramBuilder() as builder:
        rows, length = (
            builder.dimension("rows", 0, 5000, 3),
            builder.dimension("length", 1, 9000, 9),
        )
        x, y = builder.input("x", [rows, length], F32), builder.input("y", [rows, 1536], BF16)
        outputs = [
            ops.softmax(x, 1),
            ops.reduce("sum", x, [0]),
            ops.reduce("min", x, [0, 1]),
            ops.reduce("max", ops.cast(ops.elementwise("floor", x), BOOL), [1]),
            ops.reduce("sum", ops.cast(y, I64), [1]),
            ops.layer_norm(y, [1], 1e-5),
            ops.reduce("max", y, [0]),
            ops.rms_norm(ops.reshape(y, [rows, 96, 16]), [2], 1e-6),
        ]
        program = finish(builder, outputs)
    calls = [
        [
            RANDOM.standard_normal((rows, length), F32),
            RANDOM.standard_normal((rows, 1536)).astype(BF16),
        ]
        for rows, length in [(0, 5), (1, 1), (3, 8999), (37, 130)]
    ]
    assert_matches_interpreter(program, calls, "simt:warp64" if gpu == "warp64" else "simt")


def test_many_short_rows_share_warps():
    """With no threads to spare a team has 8 members, and the last block has teams past the end."""
    x = RANDOM.standard_normal((17001, 128), F32)
    program = program_of(lambda x: [ops.softmax(x, 1)], x)
    assert kernels_of(program).count("shuffle_xor(") == 2 * 3
    assert_matches_interpreter(program_of(lambda x: [ops.softmax(x, 1)], x), [[x]], "simt")


def test_transpositions_and_tails():
    def copies(x, flat):
        orders = ([0, 2, 1], [2, 1, 0], [1, 0, 2])
        return [*(ops.transpose(x, order) for order in orders), ops.elementwise("neg", flat)]

    inputs = [RANDOM.standard_normal(dims, F32) for dims in ((5, 24, 36), (70003,))]
    assert_matches_interpreter(program_of(copies, *inputs), [inputs], "simt")


@pytest.mark.parametrize(
    ("dtype", "array", "vectors"), [(F32, r"float v\d+\[4\]", 2), (BF16, r"u16 v\d+\[8\]", 1)]
)
def test_rows_move_16_bytes_at_a_time_and_meet_in_shuffles(dtype, array, vectors):
    text = kernels_of(program_of(lambda x: [ops.rms_norm(x, [1], 1e-6)], np.zeros((9, 256), dtype)))
    assert len(re.findall(rf"{array};\s+load_vector", text)) == 2 * vectors
    assert (text.count("store_vector("), text.count("shuffle_xor(")) == (vectors, 5)
    assert not re.search(r"\b(load|store|block_barrier)\(", text)


@pytest.mark.parametrize(("most_rows", "offset"), [(2**20, "i32"), (2**21, "i64")])
def test_offsets_are_as_wide_as_the_range_needs(most_rows, offset):
    with ProgramBuilder() as builder:
        x = builder.input("x", [builder.dimension("rows", 1, most_rows, 2), 1024], F32)
        program = finish(builder, [ops.elementwise("neg", x)])
    assert set(re.findall(r"(?:operand0|result) \+ \((\w+)\)", kernels_of(program))) == {offset}


def test_a_name_in_the_model_stays_a_comment():
    name = 'a\n#error "x" \\\n*/ ??/\u2028'
    x = np.ones(4, F32)

    def negate(x):
        with Source(name, "neg").location():
            return [ops.elementwise("neg", x)]

    lines = kernels_of(program_of(negate, x)).splitlines()
    assert [line[:4] for line in lines if "#error" in line] == ['// "']
    assert_matches_interpreter(program_of(negate, x), [[x]], "simt")
