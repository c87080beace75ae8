"""Matmul and convolution at the edges of their tiles and blocks, for each processor's tiles."""

import dataclasses
import re

import numpy as np
import pytest
from compiled import assert_close, assert_matches_interpreter, finish, load, program_of

from oarlock.in_process.scratch import load_contents
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.kernels.skip_gaps import SkipGaps
from oarlock_compiler.targets.cpu import processor, tiling, vectorize
from oarlock_dialects import dtypes, ops
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.tensors import shape

RANDOM = np.random.default_rng(0)


def normal(*dims, dtype=np.float32):
    return (RANDOM.standard_normal(dims) * (4 if np.dtype(dtype).kind in "iu" else 1)).astype(dtype)


@pytest.fixture(params=["x86-64-v4", "x86-64-v3", "aarch64"])
def target(request, monkeypatch):
    """Another processor's registers and a small cache, in instructions that this one runs."""
    other = processor.PROCESSORS[request.param]
    stand_in = dataclasses.replace(
        processor.find_processor(""),
        vector_bytes=other.vector_bytes,
        vector_registers=other.vector_registers,
        l2_bytes=64 << 10,
    )
    monkeypatch.setitem(processor.PROCESSORS, "stand-in", stand_in)
    return "cpu:stand-in"


def test_weights_with_any_number_of_rows(target):
    with ProgramBuilder() as builder:
        x = builder.input("x", [builder.dimension("rows", 0, 1000, 8), 301], dtypes.F32)
        products = [ops.matmul(x, builder.constant(normal(301, n))) for n in (2, 24, 64, 96, 333)]
        narrow = ops.slice(x, [0, 7], [shape(x)[0], 5])
        products.append(ops.matmul(narrow, builder.constant(normal(5, 70))))
        program = finish(builder, [ops.elementwise("abs", product) for product in products])
    calls = [[normal(rows, 301)] for rows in (*range(15), 131, 132, 133, 500)]
    assert_matches_interpreter(program, calls, target)


def test_every_size_dynamic_and_both_operands_transposed(target):
    with ProgramBuilder() as builder:
        batch, m, k, n = (builder.dimension(name, 0, 2000, 4) for name in ("batch", "m", "k", "n"))
        a, b = (
            builder.input("a", [batch, m, k], dtypes.F32),
            builder.input("b", [batch, k, n], dtypes.F32),
        )
        flipped = [ops.transpose(operand, [0, 2, 1]) for operand in (b, a)]
        program = finish(builder, [ops.matmul(a, b), ops.matmul(*flipped)])
    cases = [(1, 1, 1, 1), (2, 7, 0, 5), (0, 3, 3, 3), (3, 17, 33, 65), (1, 140, 1100, 130)]
    assert_matches_interpreter(
        program, [[normal(g, m, k), normal(g, k, n)] for g, m, k, n in cases], target
    )


def test_factors_that_are_copied(target):
    """Every layout, with more rows than are kept at once, and a last panel and square in part."""
    with ProgramBuilder() as builder:
        m, k, n = builder.dimension("m", 1, 1000, 8), 147, 150
        shapes = {"a": [m, k], "at": [k, m], "b": [k, n], "bt": [n, k], "few": [20, k]}
        a, at, b, bt, few = (builder.input(*named, dtypes.F32) for named in shapes.items())
        at, bt = (ops.transpose(value, [1, 0]) for value in (at, bt))
        narrow = ops.slice(b, [0, 0], [k, 20])
        pairs = [(a, bt), (at, b), (few, narrow)]
        program = finish(builder, [ops.matmul(*pair) for pair in pairs])
    fixed = [normal(k, n), normal(n, k), normal(20, k)]
    calls = [[normal(m, k), normal(k, m), *fixed] for m in (1, 49, 650)]
    assert_matches_interpreter(program, calls, target)


def test_convolutions_whose_kernels_are_inputs():
    def layers(x, kernel):
        stored = ops.transpose(kernel, [2, 3, 1, 0])
        return [
            ops.conv(x, stored, [s] * 2, [1] * 2, [p] * 2, [p] * 2) for s, p in [(1, 1), (2, 0)]
        ]

    inputs = [normal(2, 9, 7, 96), normal(40, 96, 3, 3)]
    assert_matches_interpreter(program_of(layers, *inputs), [inputs])


@pytest.mark.parametrize("dtype", ["float64", dtypes.BF16, "float16", "int64", "int32", "uint8"])
def test_other_types(dtype):
    a, b = normal(23, 40, dtype=dtype), normal(40, 37, dtype=dtype)
    with ProgramBuilder() as builder:
        left, right = builder.input("a", a.shape, a.dtype), builder.input("b", b.shape, b.dtype)
        program = finish(builder, [ops.matmul(left, right), ops.matmul(left, builder.constant(b))])
    assert_matches_interpreter(program, [[a, b]])


def test_convolutions(target):
    # channels, features, window, stride, dilation, low, high, groups
    layers = [
        (3, 20, 7, 2, 1, 3, 3, 1),
        (40, 70, 3, 1, 1, 1, 1, 1),
        (40, 24, 2, 2, 3, 0, 4, 2),
        (40, 64, 1, 2, 1, 0, 0, 1),
        (40, 40, 3, 1, 1, 1, 1, 40),
        (8, 40, 3, 1, 2, 2, 2, 8),
    ]
    with ProgramBuilder() as builder:
        space = [builder.dimension(name, 1, 64, 9) for name in ("height", "width")]
        x = builder.input("x", [2, *space, 40], dtypes.F32)
        outputs = []
        for channels, features, window, *geometry, groups in layers:
            image = ops.slice(x, [0] * 4, [2, *space, channels])
            kernel = builder.constant(normal(window, window, channels // groups, features))
            outputs.append(ops.conv(image, kernel, *([value] * 2 for value in geometry), groups))
        program = finish(builder, outputs)
    assert_matches_interpreter(
        program, [[normal(2, *s, 40)] for s in [(1, 1), (5, 8), (30, 17)]], target
    )


def test_transposed_convolutions_skip_their_gaps():
    # window, gap, low, high and groups, of which the second axis has the mirrored padding
    layers = [(2, 1, 1, 1, 1), (4, 1, 2, 0, 1), (3, 1, 0, 5, 1), (4, 2, 5, 1, 2), (2, 1, 0, 1, 8)]
    with ProgramBuilder() as builder:
        x = builder.input("x", [2, builder.dimension("height", 2, 64, 9), 5, 8], dtypes.F32)
        outputs = []
        for window, gap, low, high, groups in layers:
            spread = ops.pad(x, [0] * 4, [0] * 4, 0, [0, gap, gap, 0])
            kernel = builder.constant(normal(window, window, 8 // groups, 8))
            outputs.append(
                ops.conv(spread, kernel, [1, 1], [1, 1], [low, high], [high, low], groups)
            )
        program = finish(builder, outputs)
    skipped = program.copy()
    SkipGaps().apply(skipped)
    assert "oar.pad" not in skipped.text()
    assert_matches_interpreter(program, [[normal(2, height, 5, 8)] for height in (2, 7)])


def conv3x3(image, kernel, low=1, high=1, groups=1):
    return ops.conv(image, kernel, [1, 1], [1, 1], [low] * 2, [high] * 2, groups)


@pytest.fixture
def winograd_kernels(monkeypatch):
    """Grows by one for each that is built."""
    built, build = [], vectorize.build_winograd_kernel
    monkeypatch.setattr(vectorize, "build_winograd_kernel", lambda *a: built.append(1) or build(*a))
    return built


def test_winograd(target, winograd_kernels):
    # channels, features, low, high, groups
    layers = [(150, 70, 1, 1, 1), (40, 96, 0, 0, 1), (128, 128, 2, 0, 2)]
    with ProgramBuilder() as builder:
        batch = builder.dimension("batch", 0, 8, 2)
        space = [builder.dimension(name, 3, 64, 14) for name in ("height", "width")]
        x = builder.input("x", [batch, *space, 150], dtypes.F32)
        outputs = []
        for channels, features, *geometry, groups in layers:
            image = ops.slice(x, [0] * 4, [batch, *space, channels])
            kernel = builder.constant(normal(3, 3, channels // groups, features))
            outputs.append(conv3x3(image, kernel, *geometry, groups))
        residual = ops.slice(x, [0] * 4, shape(outputs[0]))
        outputs[0] = ops.elementwise("max", outputs[0], residual)
        program = finish(builder, outputs)
    shapes = [(1, 3, 3), (0, 4, 4), (2, 7, 10), (3, 30, 17)]
    assert_matches_interpreter(program, [[normal(*s, 150)] for s in shapes], target, 4e-6)
    assert len(winograd_kernels) == len(layers)


@np.errstate(all="ignore")
def test_winograd_keeps_infinities_and_nans_in_their_windows(winograd_kernels):
    x, kernel = normal(1, 13, 12, 32), normal(3, 3, 32, 40)
    with ProgramBuilder() as builder:
        image = builder.input("x", x.shape, x.dtype)
        program = finish(builder, [conv3x3(image, builder.constant(kernel))])
    x[0, 0, 0, 0], x[0, 5, 6, 7], x[0, 12, 3, 31], x[0, 9, 9, 1] = np.inf, -np.inf, np.inf, np.nan
    padded = np.pad(x[0].astype(np.float64), [(1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
    expected = np.einsum("yxcij,ijcf->yxf", windows, kernel).astype(np.float32)
    assert (np.isinf(expected).sum(), np.isnan(expected).sum()) == (19 * 40, 9 * 40)
    assert_close(load(program)(x)[0][0], expected, 4e-6)
    assert winograd_kernels


def test_the_number_of_threads_changes_no_bit():
    inputs = [normal(150, 2100), normal(2, 20, 20, 64)]
    weights = [normal(2100, 200), normal(3, 3, 64, 128)]

    def program():
        with ProgramBuilder() as builder:
            x, image = (builder.input(f"x{n}", a.shape, a.dtype) for n, a in enumerate(inputs))
            matrix, kernel = map(builder.constant, weights)
            return finish(builder, [ops.matmul(x, matrix), conv3x3(image, kernel)])

    contents = pipeline.compile_program(program(), "cpu")
    alone = load_contents(contents, 1)(*inputs)
    for threads in (2, 7):
        np.testing.assert_equal(load_contents(contents, threads)(*inputs), alone)


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4"])
def test_inner_loops_neither_spill_nor_gather(name):
    with ProgramBuilder() as builder:
        rows = builder.input("x", [builder.dimension("rows", 2, 1000, 128), 3072], dtypes.F32)
        image = builder.input("image", [1, 14, 14, 64], dtypes.F32)
        depthwise = ops.transpose(builder.constant(normal(64, 1, 3, 3)), [2, 3, 1, 0])
        outputs = [
            ops.matmul(rows, builder.constant(normal(3072, 128))),
            conv3x3(image, builder.constant(normal(3, 3, 64, 64))),
            conv3x3(image, depthwise, groups=64),
        ]
        program = finish(builder, outputs)
    text = pipeline.emit(program, f"cpu:{name}", "assembly")
    blocks = re.split(r"^\.LBB\w+:", text, flags=re.MULTILINE)
    tiles = [block for block in blocks if block.count("vbroadcastss") >= 16]
    assert len(tiles) >= 4
    for tile in tiles:
        loop = re.split(r"\tj\w+\t", tile)[0]
        assert not re.search(r"[yz]mm.*(Spill|Reload)", loop)
    assert not re.search("vgather|vinsertps", text)
    assert "pad_" not in text


@pytest.mark.parametrize("name", processor.PROCESSORS)
@pytest.mark.parametrize("depth", [0, 1, 64, 768, 11008, 1 << 20])
def test_tiles_fit_the_registers_and_the_cache(name, depth):
    chip = processor.PROCESSORS[name]
    tiles = tiling.choose_tiles(chip, 4, depth)
    assert tiles.rows * tiles.vectors + tiles.vectors + 1 <= chip.vector_registers
    assert tiles.rows * tiles.vectors >= chip.vector_registers * 3 // 4
    assert tiles.block_rows % tiles.rows == 0
    assert 0 < tiles.block_rows * tiles.block_depth * 4 <= chip.l2_bytes


@pytest.mark.parametrize(
    ("name", "multiply_add", "elementwise"),
    [
        ("x86-64-v3", r"vfmadd\d+ps\s.*%ymm", r"vdivps\s.*%ymm"),
        ("x86-64-v4", r"vfmadd\d+ps\s.*%zmm", r"vdivps\s.*%zmm"),
        ("aarch64", r"fmla\s+v\d+\.4s", r"fdiv\s+v\d+\.4s"),
    ],
)
def test_each_processor_gets_its_vector_instructions(name, multiply_add, elementwise):
    def product(a, b):
        return [ops.matmul(a, b)]

    def others(a, b):
        return [ops.elementwise("tanh", ops.elementwise("erf", ops.softmax(a, 1)))]

    operands, target = (normal(60, 256), normal(256, 128)), f"cpu:{name}"
    tiles = tiling.choose_tiles(processor.PROCESSORS[name], 4, 256)
    text = pipeline.emit(program_of(product, *operands), target, "assembly")
    assert len(re.findall(multiply_add, text)) >= tiles.rows * tiles.vectors
    text = pipeline.emit(program_of(others, *operands), target, "assembly")
    assert re.search(elementwise, text)
    assert re.search(multiply_add, text)

    contents = pipeline.compile_program(program_of(others, *operands), target)
    machine = int.from_bytes(contents.code[18:20], "little")
    assert (contents.plan.architecture, machine) in {("x86_64", 62), ("aarch64", 183)}
    assert (contents.plan.architecture == "aarch64") == (name == "aarch64")
