"""The kernels at the edges of their tiles, for each size of head and each type."""

import dataclasses

import numpy as np
import pytest
from dense_attention import TARGETS, assert_close, compiled, dense_attention

import oarlock
from oarlock import Dim
from oarlock_compiler.targets.cpu import processor
from oarlock_dialects.dtypes import BF16, F16, F32

RANDOM = np.random.default_rng(0)
every_target = pytest.mark.parametrize("target", TARGETS)


def operands(queries, keys, depth, width=None, heads=(4, 2), batch=2, dtype=F32):
    shapes = [(heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, width or depth)]
    return [RANDOM.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def any_lengths():
    queries, keys = Dim("queries", min=0, max=1 << 15), Dim("keys", min=0, max=1 << 15)
    return [{2: queries}, {2: keys}, {2: keys}]


def causal(q, k, v):
    return oarlock.attention(q, k, v, causal=True)


def check_causal(model, lengths, *sizes, **options):
    for queries, keys in lengths:
        inputs = operands(queries, keys, *sizes, **options)
        assert_close(model(*inputs), dense_attention(*inputs, np.tri(queries, keys, dtype=bool))[0])


@every_target
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_any_lengths(dtype, target):
    model, _ = compiled(causal, operands(5, 7, 64, dtype=dtype), target, any_lengths())
    lengths = [
        (0, 3),
        (3, 0),
        (9, 0),
        (1, 1),
        (1, 200),
        (3, 65),
        (4, 4),
        (17, 63),
        (64, 64),
        (65, 129),
        (260, 131),
    ]
    check_causal(model, lengths, 64, dtype=dtype)


@every_target
@pytest.mark.parametrize(
    ("depth", "width", "dtype"),
    [
        (1, 1, F32),
        (7, 13, F16),
        (40, 40, BF16),
        (80, 24, F32),
        (128, 128, F16),
        (192, 128, BF16),
        (256, 256, BF16),
        (256, 256, F32),
    ],
    ids=str,
)
def test_any_head(depth, width, dtype, target):
    options = {"heads": (2, 1), "batch": 1, "dtype": dtype}
    model, _ = compiled(causal, operands(5, 7, depth, width, **options), target, any_lengths())
    check_causal(model, [(2, 70), (131, 131)], depth, width, **options)


@pytest.mark.parametrize("name", ["x86-64-v4", "aarch64"])
def test_the_tiles_of_other_processors(name, monkeypatch):
    other = processor.PROCESSORS[name]
    registers = {"vector_bytes": other.vector_bytes, "vector_registers": other.vector_registers}
    stand_in = dataclasses.replace(processor.find_processor(""), **registers)
    monkeypatch.setitem(processor.PROCESSORS, "stand-in", stand_in)
    model, _ = compiled(causal, operands(5, 7, 40), "cpu:stand-in", any_lengths())
    check_causal(model, [(2, 70), (131, 131), (1000, 90)], 40)


@every_target
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_decoding_splits_the_keys(dtype, target, tmp_path):
    def decode(q, k, v, visible):
        return oarlock.attention(q, k, v, visible)

    def inputs(keys, padding):
        visible = (np.arange(keys) >= padding).reshape(1, 1, 1, keys)
        return [*operands(1, keys, 64, batch=1, dtype=dtype), visible]

    keys = Dim("keys", max=1 << 15)
    model, _ = compiled(decode, inputs(9, 0), target, [None, {2: keys}, {2: keys}, {3: keys}])
    # The padding hides no part, some parts wholly, and everything.
    for case in [(1, 0), (300, 7), (1500, 0), (1500, 900), (1100, 1100)]:
        given = inputs(*case)
        assert_close(model(*given), dense_attention(*given)[0])


@every_target
def test_large_scores_and_nan(target):
    q, k, v = operands(70, 140, 16, heads=(1, 1), batch=1)
    k *= np.linspace(1, 60, 140, dtype=F32)[:, None]
    q[0, 0, 3, 0] = np.nan
    model, _ = compiled(lambda *xs: oarlock.attention(*xs), (q, k, v), target)
    result = model(q, k, v)
    assert np.isnan(result[0, 0, 3]).all()
    assert_close(result, dense_attention(q, k, v)[0], 1e-4)


@every_target
def test_memory_is_linear_in_the_length(target):
    def windowed(q, k, v, ids):
        position = oarlock.arange(q.shape[2])
        distance = position[:, None] - position
        visible = (distance >= 0) & (distance < 40) & (ids[:, None] == ids)
        return oarlock.attention(q, k, v, visible)

    length = 16384
    inputs = [*operands(length, length, 16, heads=(1, 1), batch=1), np.arange(length) // 1000]
    model, summary = compiled(windowed, inputs, target)
    assert summary["arena_bytes"] + summary["weight_bytes"] < 64 * length
    tail = np.arange(length - 500, length)
    distance = tail[:, None] - tail
    visible = (distance >= 0) & (distance < 40) & (tail[:, None] // 1000 == tail // 1000)
    expected = dense_attention(*(x[:, :, tail] for x in inputs[:3]), visible)[0]
    assert_close(model(*inputs)[:, :, -400:], expected[:, :, -400:])


def test_what_no_kernel_takes_is_decomposed_with_a_remark():
    for inputs, reason in (
        (operands(5, 7, 300), "head size is 300"),
        (operands(5, 7, 8, dtype="f8"), "float64"),
    ):
        model, summary = compiled(causal, inputs)
        assert [reason in remark["message"] for remark in summary["remarks"]] == [True]
        assert_close(model(*inputs), dense_attention(*inputs, np.tri(5, 7, dtype=bool))[0])
