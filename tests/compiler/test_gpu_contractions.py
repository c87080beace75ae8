"""Each tier and variant of the GPU's matmul and convolution, run on the host."""

import re
import shutil

import numpy as np
import pytest
from compiled import assert_matches_interpreter, finish, program_of

import oarlock_runtime
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.graph.set_precision import SetPrecision
from oarlock_compiler.targets.cuda import source
from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import BF16, F16, F32
from oarlock_dialects.program import Program, ProgramBuilder
from oarlock_dialects.tensors import shape

RANDOM = np.random.default_rng(0)
TIERS = {"simt": ("simt", F32), "mma": ("simt:sm_80", BF16), "wgmma": ("simt", BF16)}


def normal(*dims, dtype=F32):
    return (RANDOM.standard_normal(dims) * (4 if np.dtype(dtype).kind in "iu" else 1)).astype(dtype)


def variants(program, target):
    copy = Program(Program.parse(program.text()).module, program.weights)
    text = pipeline.emit(copy, target, "gpu")
    return set(re.findall(r"gpu\.func @(?:matmul|conv)_\d+_(\w+)", text))


def wide_product(left, right):
    return ops.matmul(left, right, wide=True)


def flipped(value):
    *batch, rows, columns = range(len(shape(value)))
    return ops.transpose(value, [*batch, columns, rows])


@pytest.mark.parametrize(("tier", "large"), [("simt", 128), ("mma", 128), ("wgmma", 256)])
def test_each_size_finds_its_variant(tier, large, few_multiprocessors):
    target, dtype = TIERS[tier]
    with ProgramBuilder() as builder:
        x = builder.input("x", [builder.dimension("rows", 0, 1 << 24, 8), 1096], dtype)
        outputs = []
        for columns in (60, 248):
            product = wide_product(x, builder.constant(normal(1096, columns, dtype=dtype)))
            bias = ops.broadcast(builder.constant(normal(columns)), shape(product), [1])
            outputs.append(ops.elementwise("max", product, bias))
        program = finish(builder, outputs)
    tiles = {f"{tier}_{size}" for size in ("64x64", "128x64", "128x128", f"128x{large}")}
    assert variants(program, target) == {"vector", "add_parts", *tiles}
    calls = [[normal(rows, 1096, dtype=dtype)] for rows in (0, 1, 2, 3, 65, 129, 700)]
    assert_matches_interpreter(program, calls, target)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("rows", [40, 136])
def test_batches_of_factors_in_either_order(tier, rows, few_multiprocessors):
    target, dtype = TIERS[tier]
    dtype = F16 if dtype == BF16 and rows == 40 else dtype
    a, b = normal(2, 3, rows, 200, dtype=dtype), normal(2, 3, 200, 232, dtype=dtype)

    def products(a, b, a_t, b_t):
        return [wide_product(x, y) for x in (a, flipped(a_t)) for y in (b, flipped(b_t))]

    inputs = [a, b, a.swapaxes(-1, -2).copy(), b.swapaxes(-1, -2).copy()]
    program = program_of(products, *inputs)
    assert {name.partition("_")[0] for name in variants(program, target)} == {tier}
    assert_matches_interpreter(program, [inputs], target)


def test_tensor_maps_follow_slices_and_split_heads():
    def scores(packed):
        q, k = (ops.slice(packed, [0, 0, start], [2, 50, 96]) for start in (0, 96))
        q, k = (ops.transpose(ops.reshape(x, [2, 50, 3, 32]), [0, 2, 1, 3]) for x in (q, k))
        return [wide_product(q, flipped(k))]

    packed = normal(2, 50, 288, dtype=BF16)
    assert variants(program_of(scores, packed), "simt") == {"wgmma_64x64"}
    assert_matches_interpreter(program_of(scores, packed), [[packed]], "simt")


def test_a_result_whose_rows_are_reordered_keeps_its_tensor_map():
    with ProgramBuilder() as builder:
        batch, length = (builder.dimension(name, 1, 40, 1) for name in ("batch", "length"))
        x = builder.input("x", [batch, length, 72], BF16)
        product = wide_product(x, builder.constant(normal(72, 40, dtype=BF16)))
        program = finish(builder, [ops.transpose(product, [1, 0, 2])])
    assert variants(program, "simt") == {"vector", "wgmma_64x64"}
    assert_matches_interpreter(program, [[normal(3, 37, 72, dtype=BF16)]], "simt")


@pytest.mark.parametrize(("dtype", "tier"), [(F32, "simt"), (BF16, "mma")])
def test_every_size_dynamic_and_nothing_aligned(dtype, tier, few_multiprocessors):
    with ProgramBuilder() as builder:
        batch, m, k, n = (builder.dimension(name, 0, 2000, 4) for name in ("batch", "m", "k", "n"))
        a, b = builder.input("a", [batch, m, k], dtype), builder.input("b", [batch, k, n], dtype)
        program = finish(builder, [wide_product(a, b), wide_product(flipped(b), flipped(a))])
    assert f"{tier}_64x64" in variants(program, "simt")
    cases = [
        (1, 1, 1, 1),
        (2, 7, 0, 5),
        (0, 3, 3, 3),
        (3, 17, 33, 65),
        (1, 140, 301, 130),
        (1, 9, 1100, 7),
    ]
    calls = [[normal(g, m, k, dtype=dtype), normal(g, k, n, dtype=dtype)] for g, m, k, n in cases]
    assert_matches_interpreter(program, calls, "simt")


@pytest.mark.parametrize(("target", "tiers"), [("simt", {"wgmma", "mma"}), ("simt:sm_80", {"mma"})])
def test_tf32(target, tiers):
    inputs = [normal(70, 100), normal(72, 100), normal(100, 72)]
    program = program_of(lambda a, b_t, b: [ops.matmul(a, flipped(b_t)), ops.matmul(a, b)], *inputs)
    SetPrecision("tf32").apply(program)
    assert {name.partition("_")[0] for name in variants(program, target)} == tiers
    assert_matches_interpreter(program, [inputs], target)


def test_other_types():
    kinds = ["float64", "int64", "int32", "uint8", dtypes.F8E5M2]
    inputs = [normal(*dims, dtype=kind) for kind in kinds for dims in ((23, 40), (40, 37))]
    program = program_of(lambda *xs: list(map(ops.matmul, xs[::2], xs[1::2])), *inputs)
    assert_matches_interpreter(program, [inputs], "simt")


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_convolutions(dtype):
    # channels, features, window, stride, dilation, low, high, groups
    layers = [
        (3, 20, 7, 2, 1, 3, 3, 1),
        (40, 70, 3, 1, 1, 1, 1, 1),
        (40, 24, 2, 2, 3, 0, 4, 2),
        (40, 64, 1, 1, 1, 0, 0, 1),
        (40, 40, 3, 1, 1, 1, 1, 40),
    ]
    with ProgramBuilder() as builder:
        space = [builder.dimension(name, 1, 40, 9) for name in ("height", "width")]
        x = builder.input("x", [2, *space, 40], dtype)
        outputs = []
        for channels, features, window, *geometry, groups in layers:
            image = ops.slice(x, [0] * 4, [2, *space, channels])
            weight = builder.constant(
                normal(window, window, channels // groups, features, dtype=dtype)
            )
            outputs.append(ops.conv(image, weight, *([value] * 2 for value in geometry), groups))
        program = finish(builder, outputs)
    calls = [[normal(2, *size, 40, dtype=dtype)] for size in [(1, 1), (5, 8), (14, 9)]]
    assert_matches_interpreter(program, calls, "simt")


FAULTS = {
    "a wrong swizzle": ("wgmma", "tiles", "swizzle_128 = 1", "swizzle_128 = 2"),
    "a wrong stride between panels": ("wgmma", "tiles", "? 16 : PANEL_LINES *", "? 16 : 8 *"),
    "a swizzle on one side": (
        "mma",
        "mma_tiles",
        "tile + chunk_offset(line, chunk)",
        "tile + 16 * (8 * line + chunk)",
    ),
    "no barrier after the copies": ("mma", "mma_gemm", "2>();\n      block_barrier();", "2>();"),
    "no barrier before staging": ("mma", "mma_gemm", "0>();\n    block_barrier();", "0>();"),
    "no barrier within the warp": ("wgmma", "tiles", "warp_barrier();\n    T own", "T own"),
    "no wait for the copies": ("mma", "mma_gemm", "copy_async_wait<STAGES - 2>();", ""),
    "no wait for TMA": ("wgmma", "wgmma_gemm", "mbarrier_wait(full + ring.stage, ring.lap);", ""),
    "no wait for a free stage": (
        "wgmma",
        "wgmma_ring",
        "mbarrier_wait(empty + ring.stage, ring.lap ^ 1);",
        "",
    ),
    "no wait for a step": ("wgmma", "wgmma_gemm", "wgmma_wait<1>();", ""),
    "no wait for the sums": ("wgmma", "wgmma_gemm", "wgmma_wait<0>();", ""),
    "no proxy fence": ("wgmma", "wgmma_ring", "async_proxy_fence();", ""),
}


@pytest.mark.parametrize("tier", ["mma", "wgmma"])
def test_the_product_that_faults_are_planted_in(tier, few_multiprocessors):
    inputs = [normal(256, 640, dtype=BF16), normal(640, 256, dtype=BF16)]
    program = program_of(lambda a, b: [wide_product(a, b)], *inputs)
    assert_matches_interpreter(program, [inputs], TIERS[tier][0])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path, monkeypatch, few_multiprocessors):
    tier, header, right, wrong = FAULTS[fault]
    folder = shutil.copytree(source.HEADERS, tmp_path / "device")
    text = (folder / f"{header}.cuh").read_text()
    assert text.count(right) == 1
    (folder / f"{header}.cuh").write_text(text.replace(right, wrong))
    monkeypatch.setattr(source, "HEADERS", folder)

    with pytest.raises((AssertionError, oarlock_runtime.Error), match=r"[Mm]ismatch|matmul_0"):
        test_the_product_that_faults_are_planted_in(tier, few_multiprocessors)
