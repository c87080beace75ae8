"""Masks, given as ranges or written out, against dense ones built from their definitions."""

import functools

import numpy as np
import pytest
import torch
from dense_attention import TARGETS, assert_close, compiled, dense_attention

import oarlock
from oarlock import Dim, masks
from oarlock_dialects.dtypes import BF16, F32

RANDOM = np.random.default_rng(0)
every_target = pytest.mark.parametrize("target", TARGETS)
# f32 takes the SIMT tier on every GPU, so the second GPU is tried in bf16 alone.
every_tier = pytest.mark.parametrize(
    ("target", "dtype"),
    [
        (t, d)
        for t in TARGETS
        for d in (F32, BF16)
        if (t, d) not in (("cpu", BF16), ("simt:sm_80", F32))
    ],
    ids=str,
)

N, LENGTHS = 301, [70, 0, 150, 81]
QUERY, KEY = np.arange(N)[:, None], np.arange(N)
DOCUMENT = np.repeat(range(4), LENGTHS)
SAME, PAST = DOCUMENT[:, None] == DOCUMENT, KEY <= QUERY
IN_DOCUMENT = np.concatenate([np.arange(n) for n in LENGTHS])
PIECE = np.repeat(range(6), [30, 70, 50, 80, 1, 70])
EVICTED = RANDOM.integers(KEY + 1, N + 1)
FAMILIES = {
    "causal": (masks.causal(N), PAST),
    "sliding_window": (masks.sliding_window(N, 70), PAST & (QUERY - KEY <= 70)),
    "causal_document": (masks.causal_document(LENGTHS), PAST & SAME),
    "document": (masks.document(LENGTHS), SAME),
    "shared_question": (
        masks.shared_question([(30, 70, 50), (80, 1, 70)]),
        PAST & ((PIECE[:, None] == PIECE) | (PIECE[:, None] // 3 * 3 == PIECE)),
    ),
    "global_window": (
        masks.global_window(N, 5, 40),
        (abs(QUERY - KEY) <= 40) | (QUERY < 5) | (KEY < 5),
    ),
    "causal_blockwise": (masks.causal_blockwise(LENGTHS), PAST & (SAME | (QUERY >= 220))),
    "prefix_lm": (masks.prefix_lm(N, 100), PAST | (KEY < 100)),
    "prefix_lm_document": (
        masks.prefix_lm_document(LENGTHS, [10, 0, 100, 0]),
        SAME & (PAST | (np.take([10, 0, 100, 0], DOCUMENT) > IN_DOCUMENT)),
    ),
    "sparse": (
        masks.sparse(N, (60, 200), (20, 140)),
        PAST & ((QUERY < 60) | (QUERY >= 200)) & ((KEY < 20) | (KEY >= 140)),
    ),
    "eviction": (masks.eviction(EVICTED), PAST & (QUERY < EVICTED)),
}


def operands(queries, keys, dtype=F32):
    """As `[batch, positions, heads, depth]`."""
    shapes = [(queries, 4), (keys, 2), (keys, 2)]
    return [RANDOM.standard_normal((2, *shape, 16)).astype(dtype) for shape in shapes]


@functools.cache
def flashmask(target, dtype, causal, columns, mask_shape=(1, 1)):
    def function(*inputs):
        return oarlock.flashmask_attention(*inputs, causal, return_lse=True)

    queries, keys = Dim("queries", max=1000), Dim("keys", max=1000)
    inputs = [*operands(5, 7, dtype), np.zeros((*mask_shape, 7, columns), np.int32)]
    model, summary = compiled(
        function, inputs, target, [{1: queries}, {1: keys}, {1: keys}, {2: keys}]
    )
    assert summary["ops"]["oar.attention"] == 1
    return model


def check(results, inputs, visible):
    result, log_sum = dense_attention(*(x.swapaxes(1, 2) for x in inputs), visible)
    assert_close(results[0], result.swapaxes(1, 2))
    assert_close(results[1], log_sum, 1e-5 if inputs[0].dtype == F32 else 1e-2)


def test_every_family_is_tested():
    assert {"Mask", *FAMILIES} == set(masks.__all__)


@every_tier
def test_families(target, dtype):
    inputs = operands(N, N, dtype)
    for (ranges, causal), visible in FAMILIES.values():
        check(flashmask(target, dtype, causal, ranges.shape[3])(*inputs, ranges), inputs, visible)


def visible_under(ranges, causal, queries):
    i, j = np.arange(queries)[:, None], np.arange(ranges.shape[2])
    r = np.moveaxis(ranges.repeat(4 // ranges.shape[1], 1)[:, :, None], -1, 0)
    if len(r) == 4:
        return ~((r[0] <= i) & (i < r[1]) | (r[2] <= i) & (i < r[3]))
    if not causal:
        return ~((i >= r[0]) | (i < r[1]))
    return (i >= j - (len(j) - queries)) & ~((r[0] <= i) & (len(r) == 1 or i < r[1]))


def random_ranges(random, shape, queries):
    """Runs of equal columns, so that whole tiles are hidden, with some noise in them."""
    *outer, keys, columns = shape
    runs = random.integers(-20, queries + 20, (*outer, keys, columns)).repeat(
        random.integers(1, 150), 2
    )
    noise = random.integers(-3, 4, shape) * (random.random() < 0.5)
    return (runs[:, :, :keys] + noise).astype(np.int32)


FORMS = [(True, 1, (2, 4)), (True, 2, (1, 2)), (False, 2, (2, 1)), (False, 4, (2, 2))]


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize(("causal", "columns", "mask_shape"), FORMS)
def test_random_ranges(causal, columns, mask_shape, target):
    model = flashmask(target, F32, causal, columns, mask_shape)
    for seed in range(25 if target == "cpu" else 5):
        random = np.random.default_rng(seed)
        queries, keys = (int(random.integers(1, random.choice([5, 330, 330]))) for _ in range(2))
        inputs, ranges = (
            operands(queries, keys),
            random_ranges(random, (*mask_shape, keys, columns), queries),
        )
        check(model(*inputs, ranges), inputs, visible_under(ranges, causal, queries))


@pytest.mark.parametrize(("causal", "columns", "mask_shape"), FORMS)
def test_a_pytorch_module_runs_eagerly_and_compiles(causal, columns, mask_shape, tmp_path):
    class Module(torch.nn.Module):
        def forward(self, q, k, v, ranges):
            return oarlock.flashmask_attention(q, k, v, ranges, causal, return_lse=True)

    inputs, ranges = operands(90, 130), random_ranges(RANDOM, (*mask_shape, 130, columns), 90)
    tensors = tuple(map(torch.from_numpy, (*inputs, ranges)))
    torch.export.save(torch.export.export(Module(), tensors), tmp_path / "module.pt2")
    for results in (
        [x.numpy() for x in Module()(*tensors)],
        compiled(tmp_path / "module.pt2", ())[0](*tensors),
    ):
        check(results, inputs, visible_under(ranges, causal, 90))


def test_a_module_takes_a_mask_as_numpy_builds_it():
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return oarlock.flashmask_attention(q, k, v, *masks.document(LENGTHS), return_lse=True)

    inputs = operands(N, N)
    check(compiled(Module(), map(torch.from_numpy, inputs))[0](*inputs), inputs, SAME)


@pytest.mark.parametrize(
    ("shape", "dtype", "causal", "message"),
    [
        ((1, 1, 7, 1), np.int32, False, "has 2 or 4 columns, not 1"),
        ((1, 1, 7, 4), np.int32, True, "has 1 or 2 columns, not 4"),
        ((1, 3, 7, 1), np.int32, True, r"must be \[2, 1 or 2 or 4, 7, n\], not \[1, 3, 7, 1\]"),
        ((1, 1, 5, 1), np.int32, True, r"not \[1, 1, 5, 1\]"),
        ((7, 1), np.int32, True, r"not \[7, 1\]"),
        ((1, 1, 7, 1), np.float32, True, "must hold int32, not float32"),
    ],
)
def test_wrong_ranges_are_refused(shape, dtype, causal, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(
            lambda *xs: oarlock.flashmask_attention(*xs, causal),
            (*operands(5, 7), np.zeros(shape, dtype)),
        )


@pytest.mark.parametrize(
    "build",
    [
        lambda: masks.causal(-1),
        lambda: masks.document([3, 1.5]),
        lambda: masks.prefix_lm_document([3], []),
    ],
)
def test_wrong_families_are_refused(build):
    with pytest.raises(oarlock.Error):
        build()


def written_out(xp, ids):
    """Masks as models write them, from each position's id. `xp` is NumPy or Oarlock."""
    position = xp.arange(ids.shape[0])
    i, j, past = position[:, None], position, position <= position[:, None]
    same = ids[:, None] == ids
    return {
        "window": past & (j > i - 70),
        "band": abs(i - j) < 50,
        "padding": past & (ids != 0),
        "documents": same & past,
        "prefix": past | (j < (ids == 0).sum()),
        "difference of ids": (ids[:, None] - ids) == 0,
        "no rule": (i // 64 * (j // 64)) % 2 == 0,
    }


def hidden_tiles(visible):
    padded = np.pad(visible, [(0, -size % 64) for size in visible.shape])
    return ~padded.reshape(len(padded) // 64, 64, -1, 64).any((1, 3))


def heads_first(length, dtype=F32):
    return [x.swapaxes(1, 2)[:1].copy() for x in operands(length, length, dtype)]


@functools.cache
def under_written_masks(target, dtype):
    def function(q, k, v, ids):
        return {
            name: oarlock.attention(q, k, v, mask)
            for name, mask in written_out(oarlock, ids).items()
        }

    length = Dim("length", max=1000)
    shapes = [{2: length}] * 3 + [{0: length}]
    return compiled(function, [*heads_first(5, dtype), np.arange(5)], target, shapes)[0]


@pytest.mark.parametrize("target", TARGETS[:2])
def test_masks_that_are_written_out(target):
    unsorted = np.repeat([0, 1, 0, 2, 1], [64, 64, 70, 2, 101])
    # Their difference wraps around.
    extreme = np.where(unsorted == 1, np.iinfo(np.int64).min, unsorted * (2**62 - 1))
    for ids in (DOCUMENT, unsorted, extreme, np.zeros(1, np.int64), RANDOM.integers(0, 2, 129)):
        inputs = heads_first(len(ids))
        results = under_written_masks(target, F32)(*inputs, ids)
        for name, visible in written_out(np, ids).items():
            assert_close(results[name], dense_attention(*inputs, visible)[0])


def test_no_hidden_tile_is_touched():
    """NaN in a tile's values reaches every query that multiplies them, even by a weight of 0."""
    ids = np.repeat([0, 1, 2], [20, 190, 110])
    for key_tile in range(5):
        q, k, v = heads_first(len(ids))
        v[:, :, 64 * key_tile] = np.nan
        results = under_written_masks("cpu", F32)(q, k, v, ids)
        for name, visible in written_out(np, ids).items():
            is_touched = np.isnan(results[name][0, 0]).any(-1).reshape(5, 64).any(-1)
            # A query that sees nothing looks at the hidden tiles too.
            is_expected = ~hidden_tiles(visible)[:, key_tile] | ~visible.any(-1).reshape(5, 64).all(
                -1
            )
            np.testing.assert_array_equal(is_touched, is_expected, name)


@every_tier
def test_left_padding_under_each_kind_of_fill(target, dtype):
    lowest = float(np.finfo(F32).min)

    def function(q, k, v, padding):
        k, v = (oarlock.stack([x, x], 2).reshape(1, 4, -1, 16) for x in (k, v))
        position = oarlock.arange(q.shape[2])
        visible = (position <= position[:, None]) & (position >= padding)

        def attend(scale, change):
            # Each has a product of its own, since scores that are shared are not fused.
            scores = ((q * scale) @ k.mT).astype(F32)
            return oarlock.softmax(change(scores)).astype(dtype) @ v

        return [
            attend(0.25, lambda scores: scores + oarlock.where(visible, 0.0, lowest)),
            attend(0.5, lambda scores: oarlock.where(visible, scores, -1e9)),
            attend(0.125, lambda scores: oarlock.where(visible, scores, -np.inf)),
        ]

    inputs, visible = heads_first(N, dtype), PAST & (KEY >= 150)
    model, summary = compiled(function, [*inputs, np.array(150)], target)
    added, replaced, infinite = model(*inputs, np.array(150))
    mean = inputs[2].astype(np.float64).mean(2, keepdims=True).repeat(2, 1)
    is_empty = QUERY < 150
    assert_close(added, np.where(is_empty, mean, dense_attention(*inputs, visible, scale=0.25)[0]))
    assert_close(
        replaced, np.where(is_empty, mean, dense_attention(*inputs, visible, scale=0.5)[0])
    )
    assert_close(
        infinite, np.where(is_empty, np.nan, dense_attention(*inputs, visible, scale=0.125)[0])
    )
    assert summary["ops"]["oar.attention"] == 3


@every_tier
def test_dense_masks_and_biases(target, dtype):
    inputs = heads_first(N, dtype)
    visible = (RANDOM.random((4, N, N)) < 0.7) & FAMILIES["sparse"][1]
    bias = np.where(SAME, RANDOM.standard_normal((4, 1, N)), -np.inf).astype(F32)
    model, _ = compiled(
        lambda q, k, v, *given: [oarlock.attention(q, k, v, mask) for mask in given],
        [*inputs, visible, bias],
        target,
    )
    masked, biased = model(*inputs, visible, bias)
    assert_close(masked, dense_attention(*inputs, visible)[0])
    assert_close(biased, dense_attention(*inputs, bias=bias)[0])
