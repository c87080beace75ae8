"""What is particular to the GPU's flash kernels: their tiers, layouts, skipping and ordering."""

import functools
import itertools
import re
import shutil

import numpy as np
import pytest
from dense_attention import assert_close, compiled, dense_attention

import oarlock
from oarlock import Dim
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.cuda import architectures, source, target
from oarlock_compiler.targets.cuda.flash_tiles import choose_flash_tiles
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu
from oarlock_compiler.targets.gpu.tiling import tiles_queries
from oarlock_dialects.dtypes import BF16, F16, F32
from oarlock_dialects.ranges import Ranges

pytestmark = pytest.mark.usefixtures("few_multiprocessors")

RANDOM = np.random.default_rng(0)
TIERS = {"simt": ("simt:warp64", F32), "mma": ("simt:sm_80", BF16), "wgmma": ("simt", BF16)}
every_tier = pytest.mark.parametrize("tier", TIERS)


def normal(*dims, dtype=BF16):
    return RANDOM.standard_normal(dims).astype(dtype)


def attention(q, k, v):
    return oarlock.attention(q, k, v)


def kernels(function, inputs, target, shapes=None, precision=None):
    """The text of each flash kernel, by the end of its name."""
    text = pipeline.emit(trace(function, inputs, {}, shapes), target, "gpu", precision=precision)
    pieces = re.split(r"gpu\.func @", text)
    return {found[1]: piece for piece in pieces if (found := re.match(r"flash_\d+_(\w+)", piece))}


@pytest.mark.parametrize(
    ("architecture", "head", "most_queries", "is_strided", "expected"),
    [
        ("sm_90", (128, 128), 4096, True, ("wgmma", 128, 128, 128)),
        ("sm_90", (64, 40), 64, True, ("wgmma", 64, 128, 64)),
        ("sm_90", (192, 128), 4096, True, ("wgmma", 128, 128, 128)),
        ("sm_90", (256, 128), 4096, True, ("wgmma", 128, 64, 128)),
        ("sm_90", (256, 256), 4096, True, ("wgmma", 128, 64, 256)),
        ("sm_90", (128, 80), 4096, False, ("mma", 128, 64, 96)),
        ("sm_80", (128, 128), 65, True, ("mma", 128, 64, 128)),
        ("sm_80", (256, 256), 4096, True, ("mma", 64, 64, 256)),
    ],
)
def test_the_choice_of_tiles(architecture, head, most_queries, is_strided, expected):
    chip = architectures.ARCHITECTURES[architecture]
    tiles = choose_flash_tiles(chip, *head, most_queries, is_strided)
    assert (tiles.tier, tiles.queries, tiles.keys, tiles.width) == expected


def test_every_head_fits_every_chip():
    heads = [1, 64, 65, 128, 129, 192, 193, 256]
    chips = architectures.ARCHITECTURES.values()
    for chip, depth, width, is_strided in itertools.product(chips, heads, heads, (False, True)):
        tiles = choose_flash_tiles(chip, depth, width, 4096, is_strided)
        assert tiles.shared_bytes <= chip.shared_bytes and width <= tiles.width <= 256


def test_which_calls_go_by_tiles():
    calls = [(5, 1, 1), (4, 1000, 1), (1000, 0, 16), (5, 2**31, 1), (5, 5, 2**31)]
    assert [tiles_queries(*call, Ranges({})) for call in calls] == [1, 0, 0, 0, 0]


def test_the_tier_and_the_offsets_follow_the_operands():
    def built(dtype, depth, target, most=4096, queries=100, **options):
        inputs = [
            normal(2, heads, n, depth, dtype=dtype) for heads, n in heads_and_lengths(queries)
        ]
        keys = {2: Dim("keys", min=1, max=most)}
        return kernels(attention, inputs, target, [None, keys, keys], **options)

    def heads_and_lengths(queries):
        return [(6, queries), (2, 70), (2, 70)]

    assert list(built(F16, 64, "simt")) == ["wgmma_128x128"]
    assert list(built(F16, 64, "simt:sm_120")) == ["mma_128x64"]
    assert list(built(F16, 60, "simt")) == ["mma_128x64"]
    assert list(built(F16, 64, "simt", queries=1)) == ["few"]
    assert list(built(F32, 64, "simt", precision="tf32")) == ["simt_64x64"]
    for most, kind in ((4096, "i32"), (1 << 30, "i64")):
        (text,) = built(F32, 256, "simt", most).values()
        assert set(re.findall(r"getelementptr .*\(!llvm\.ptr<1>, (i\d+)\)", text)) == {kind}


def test_a_chip_without_shuffles_needs_under_48_kb(monkeypatch):
    monkeypatch.setattr(target.SimtTarget, "lowering", lambda self: LowerToGpu(shuffles=0))
    queries = [{2: Dim("queries", max=100)}, None, None]

    def causal(q, k, v):
        return oarlock.attention(q, k, v, causal=True)

    inputs = [normal(1, 1, count, 256, dtype=F16) for count in (67, 80, 80)]
    for text in kernels(causal, inputs, "simt", queries).values():
        assert "gpu.shuffle" not in text
        assert int(re.search(r"oar\.shared_bytes = (\d+)", text)[1]) <= 48 << 10
    model, _ = compiled(causal, inputs, "simt", queries)
    for count in (67, 3):
        given = [inputs[0][:, :, :count], *inputs[1:]]
        assert_close(model(*given), dense_attention(*given, np.tri(count, 80, dtype=bool))[0])


@every_tier
def test_hidden_tiles_are_never_read(tier):
    """A weight of 0 would not stop a NaN. There are more tiles than a warp looks at at once."""
    target, dtype = TIERS[tier]
    is_hidden = np.isin(np.arange(4500) // 128, [0, 1, *range(3, 20), 22, *range(24, 34), 35])
    visible = (~is_hidden & (np.arange(4500) % 500 > 9)).reshape(1, 1, 1, -1)
    q, k, v = (normal(1, 2, count, 16, dtype=dtype) for count in (130, 4500, 4500))
    spoiled = [np.where(is_hidden[:, None], np.nan, x).astype(dtype) for x in (k, v)]
    shapes = [{2: Dim("queries", max=200)}, None, None, None]
    model, _ = compiled(lambda *xs: oarlock.attention(*xs), [q, k, v, visible], target, shapes)
    for queries in (q, q[:, :, :2]):
        assert_close(model(queries, *spoiled, visible), dense_attention(queries, k, v, visible)[0])


@every_tier
@pytest.mark.parametrize("depth", [80, 256])
def test_transposed_operands(tier, depth):
    target, dtype = TIERS[tier]

    def transposed(*operands):
        return attention(*(x.transpose([0, 1, 3, 2]) for x in operands))

    inputs = [normal(2, heads, depth, n, dtype=dtype) for heads, n in ((2, 72), (1, 200), (1, 200))]
    assert [name.split("_")[0] for name in kernels(transposed, inputs, target)] == [tier]
    model, _ = compiled(transposed, inputs, target)
    assert_close(model(*inputs), dense_attention(*(x.mT for x in inputs))[0])


@every_tier
def test_parts_that_end_inside_a_step_with_a_soft_cap(tier):
    target, dtype = TIERS[tier]

    def capped(q, k, v):
        scores = oarlock.tanh(q @ k.transpose([0, 1, 3, 2]) / 2) * 2
        return oarlock.softmax(scores, -1) @ v

    # Three parts, of 4, 5 and 5 tiles.
    q, k, v = (normal(1, 2, count, 16, dtype=dtype) for count in (9, 850, 850))
    (name,) = kernels(capped, [q, k, v], target)
    assert name.startswith(tier)
    weights = np.exp(2 * np.tanh(q.astype(float) @ k.astype(float).mT / 2))
    expected = weights / weights.sum(-1, keepdims=True) @ v.astype(float)
    assert_close(compiled(capped, [q, k, v], target)[0](q, k, v), expected)


@functools.cache
def padded_problem():
    """The queries in the padding see nothing, so their blocks go through both rounds."""
    q, k, v = (normal(3, 2, 600, 64) for _ in range(3))
    visible = np.tri(600, dtype=bool) & (np.arange(600) >= np.reshape([0, 150, 20], (3, 1, 1, 1)))
    bias = np.where(visible, 0, np.float32(-3e38)).astype(BF16)
    return [q, k, v, bias], dense_attention(q, k, v, bias=bias.astype(F32))[0]


@pytest.mark.parametrize("tier", ["mma", "wgmma"])
def test_the_problem_that_faults_are_planted_in(tier):
    inputs, expected = padded_problem()
    model, _ = compiled(lambda *xs: oarlock.attention(*xs), inputs, TIERS[tier][0])
    assert_close(model(*inputs), expected)


FAULTS = {
    "no barrier after the values": ("mma", "block_barrier(); // The values have come", "//"),
    "no barrier after the keys": ("mma", "block_barrier(); // The keys have come", "//"),
    "no wait for the keys": (
        "mma",
        "copy_async_wait<0>();\n        block_barrier(); // The k",
        "block_barrier(); //",
    ),
    "no barrier after the votes": ("mma", "block_barrier();\n        if (!warp_", "if (!warp_"),
    "no wait for TMA": ("wgmma", "mbarrier_wait(full + ring.stage, ring.lap);", ""),
    "no wait for a free stage": ("wgmma", "mbarrier_wait(empty() + ring.stage, ring.lap ^ 1);", ""),
    "no wait for the votes": ("wgmma", "mbarrier_wait(is_over, lap);", ""),
    "no wait for the scores": ("wgmma", "? 0 : 1)>();", "? 0 : 2)>();"),
    "no wait for the sums": ("wgmma", "wgmma_wait<0>(); // The values", "//"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path, monkeypatch):
    tier, right, wrong = FAULTS[fault]
    headers = shutil.copytree(source.HEADERS, tmp_path / "device")
    files = [f"{tier}_flash.cuh", *["wgmma_flash_parts.cuh"] * (tier == "wgmma")]
    (header,) = (headers / name for name in files if right in (headers / name).read_text())
    assert header.read_text().count(right) == 1
    header.write_text(header.read_text().replace(right, wrong))
    monkeypatch.setattr(source, "HEADERS", header.parent)
    with pytest.raises((AssertionError, oarlock.Error), match=r"[Mm]ismatch|kernel flash_\d"):
        test_the_problem_that_faults_are_planted_in(tier)
