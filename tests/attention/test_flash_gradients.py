"""The kernels for attention's gradients, against PyTorch's autograd."""

import dataclasses
import re

import numpy as np
import pytest
import torch
from autograd_attention import (
    RANDOM,
    assert_all_close,
    expected_of,
    masked,
    problem,
    scores_of,
    weighted,
    with_gradients,
)
from compiled import loaded
from dense_attention import compiled
from picky_backend import picky
from random_shardings import MESHES, simulated_at_random

import oarlock
from oarlock import Dim
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.graph.differentiate import Differentiate
from oarlock_compiler.passes.graph.fuse_attention import FuseAttention
from oarlock_compiler.passes.graph.simplify import Simplify
from oarlock_compiler.passes.kernels.tile_attention import TileAttention
from oarlock_compiler.targets.cpu import processor
from oarlock_dialects.dtypes import BF16, F16, F32
from oarlock_dialects.interpreter import Interpreter

TIERS = {"cpu": ("cpu", F32), "simt": ("simt:warp64", F32), "mma": ("simt:sm_80", BF16)}
slow = pytest.mark.slow


def tiers(*fast):
    cases = [pytest.param(*TIERS[n], id=n, marks=() if n in fast else slow) for n in TIERS]
    return pytest.mark.parametrize(("target", "dtype"), cases)


def any_lengths():
    queries, keys = Dim("queries", min=0, max=1 << 15), Dim("keys", min=0, max=1 << 15)
    return [{2: queries}, {2: queries}, {2: keys}, {2: keys}]


def causal(q, k, v):
    return oarlock.attention(q, k, v, causal=True)


def flash_model(function, inputs, target="cpu", shapes=None, **options):
    model, summary = compiled(function, inputs, target, shapes, **options)
    assert summary["ops"]["oar.attention_gradient"]
    assert not summary["remarks"]
    return model


def check_causal(target, lengths, *sizes, **options):
    model = flash_model(
        with_gradients(causal), problem(5, 7, *sizes, **options), target, any_lengths()
    )
    for queries, keys in lengths:
        inputs = problem(queries, keys, *sizes, **options)
        assert_all_close(
            model(*inputs), expected_of(masked(np.tri(queries, keys, dtype=bool)), *inputs)
        )


@tiers("cpu", "simt", "mma")
def test_any_lengths(target, dtype):
    """The last has keys enough to be dealt out in parts."""
    lengths = [
        (0, 3),
        (9, 0),
        (1, 1),
        (1, 200),
        (17, 63),
        (64, 64),
        (65, 129),
        (260, 131),
        (590, 520),
    ]
    check_causal(target, lengths, 40, 24, dtype=dtype, batch=2)


@slow
@pytest.mark.parametrize("target", ["cpu", "simt"])
@pytest.mark.parametrize(
    ("depth", "width", "dtype"),
    [
        (1, 1, F32),
        (7, 13, F16),
        (80, 100, F32),
        (128, 128, F16),
        (192, 128, BF16),
        (256, 256, BF16),
    ],
    ids=str,
)
def test_any_head(depth, width, dtype, target):
    check_causal(target, [(2, 70), (131, 131)], depth, width, dtype=dtype)


@slow
def test_the_widest_head_on_a_chip_with_little_shared_memory():
    inputs = problem(70, 70, 256, dtype=BF16)
    text = pipeline.emit(trace(with_gradients(causal), inputs, {}, None), "simt:sm_80", "gpu")
    needs = re.findall(r"gpu.func @flash_gradient_\d+_\w+_simt.*oar.shared_bytes = (\d+)", text)
    assert len(needs) == 3 and max(map(int, needs)) <= 48 << 10
    check_causal("simt:sm_80", [(70, 70)], 256, dtype=BF16)


@slow
@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4", "aarch64"])
def test_the_tiles_of_other_processors(name, monkeypatch):
    other = processor.PROCESSORS[name]
    registers = {"vector_bytes": other.vector_bytes, "vector_registers": other.vector_registers}
    stand_in = dataclasses.replace(processor.find_processor(""), **registers)
    monkeypatch.setitem(processor.PROCESSORS, "stand-in", stand_in)
    check_causal("cpu:stand-in", [(2, 70), (131, 131)], 44, 20)


def everything(q, k, v, table, visible, keep):
    """A soft cap, a learned bias by distance, a finite fill and dropout, all written out."""
    position = oarlock.arange(q.shape[2])
    distance = oarlock.clip(position[:, None] - position, 0, table.shape[0] - 1)
    bias = table[distance].transpose([2, 0, 1])
    scores = oarlock.tanh(q @ k.transpose([0, 1, 3, 2]) / 8) * 2 + bias
    weights = oarlock.softmax(oarlock.where(visible, scores, -60000), -1)
    return oarlock.where(keep, weights * 1.25, 0) @ v


def everything_in_torch(visible, keep):
    def dense(q, k, v, table):
        position = torch.arange(q.shape[2])
        bias = table[(position[:, None] - position).clip(0, len(table) - 1)].permute(2, 0, 1)
        scores = torch.where(torch.tensor(visible), torch.tanh(q @ k.mT / 8) * 2 + bias, -60000)
        return weighted(scores, v, keep=torch.tensor(keep) * 1.25)

    return dense


def problem_with_everything(dtype, length=150, depth=16):
    """The padded queries see nothing, so their weights lie in hidden tiles."""
    floats = problem(length, length, depth, heads=(2, 2), batch=2, dtype=dtype)
    floats.append(RANDOM.standard_normal((9, 2)).astype(dtype))
    visible = np.tri(length, dtype=bool) & (np.arange(length) >= np.reshape([0, 70], (2, 1, 1, 1)))
    keep = RANDOM.random((2, 2, length, length)) > 0.2
    return [*floats, visible, keep], expected_of(everything_in_torch(visible, keep), *floats)


@tiers("cpu")
def test_a_cap_a_learned_bias_a_finite_fill_and_dropout(target, dtype):
    inputs, expected = problem_with_everything(dtype)
    *found, by_table = flash_model(with_gradients(everything, 4), inputs, target)(*inputs)
    assert_all_close(found, expected[:-1])
    # Each of its elements sums hundreds of rounded terms, so the largest sets the scale.
    bound = (1e-5 if dtype == F32 else 2e-2) * np.abs(expected[-1]).max()
    np.testing.assert_allclose(by_table.astype(float), expected[-1], rtol=0, atol=bound)


@slow
def test_dropout_with_the_fewest_scores_in_registers():
    inputs, expected = problem_with_everything(BF16, depth=128)
    found = flash_model(with_gradients(everything), inputs, "simt")(*inputs)
    assert_all_close(found, expected[:-1])


def test_the_references_of_the_tiled_ops():
    inputs, expected = problem_with_everything(F32, 520)
    program = trace(with_gradients(everything, 3), inputs, {}, None)
    pipeline.emit(program, "cpu", "graph")
    assert_all_close(Interpreter(program)(*inputs), expected[:-1])
    TileAttention().apply(program)
    assert re.search(r'flash_gradient "query".* parts \[2\]', program.text())
    assert_all_close(Interpreter(program)(*inputs), expected[:-1])


@tiers("cpu")
def test_hidden_tiles_are_never_read_and_empty_rows_give_zeros(target, dtype):
    """A weight of 0 would not stop a NaN."""
    no_query, no_key = (
        np.isin(np.arange(n) // 64, x) for n, x in ((250, [1]), (2500, [0, 1, *range(4, 36), 39]))
    )
    visible = ~no_query[:, None] & ~no_key & (np.arange(250)[:, None] % 50 > 2)
    inputs = problem(250, 2500, heads=(1, 1), dtype=dtype)
    # The forward pass goes back to the hidden tiles, so it must be kept from the values.
    hidden = (no_query, no_query, no_key, np.zeros_like(no_key))
    spoiled = [
        np.where(rows[:, None], np.nan, x).astype(dtype)
        for rows, x in zip(hidden, inputs, strict=True)
    ]
    function = with_gradients(lambda *xs: oarlock.attention(*xs))
    found = flash_model(function, [*inputs, visible], target)(*spoiled, visible)
    assert_all_close(found, expected_of(masked(visible), *inputs))
    assert not found[1][0, 0, ~visible.any(1)].any() and not found[2][0, 0, no_key].any()


@tiers("cpu")
def test_memory_is_linear_and_results_repeat(target, dtype):
    def windowed(q, k, v):
        distance = oarlock.arange(length)[:, None] - oarlock.arange(length)
        return oarlock.attention(q, k, v, (distance >= 0) & (distance < 40))

    length = 16384
    inputs = problem(length, length, heads=(1, 1), dtype=dtype)
    artifact = oarlock.compile(with_gradients(windowed), tuple(inputs), target=target)
    # Sixteen parts of the queries' gradient take most of this.
    assert artifact.summary()["arena_bytes"] < 1100 * length < length**2 / 8
    found, again = (loaded(artifact, threads=threads)(*inputs) for threads in (1, 2))
    assert [x.tobytes() for x in found] == [x.tobytes() for x in again]
    visible = np.tri(300, dtype=bool) & ~np.tri(300, k=-40, dtype=bool)
    expected = expected_of(masked(visible), *(x[:, :, -300:] for x in inputs))
    assert_all_close([x[:, :, -200:] for x in found], [x[:, :, -200:] for x in expected])


@tiers()
@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient_alone_of_transposed_operands(wanted, target, dtype):
    def function(cotangent, *operands):
        def attend(x):
            given = [x if n == wanted else other for n, other in enumerate(operands)]
            return causal(*(each.transpose([0, 1, 3, 2]) for each in given))

        return oarlock.vjp(attend, operands[wanted])[1](cotangent)

    cotangent, *operands = problem(72, 136, dtype=dtype)
    inputs = [cotangent, *(x.mT.copy() for x in operands)]
    expected = expected_of(masked(np.tri(72, 136, dtype=bool)), cotangent, *operands)
    assert_all_close(flash_model(function, inputs, target)(*inputs), [expected[1 + wanted].mT])


@slow
def test_the_log_sum_exp_and_a_second_derivative():
    def in_oarlock(q, k, v):
        result, log_sum = oarlock.attention(q, k, v, causal=True, return_lse=True)
        return (
            (result * result).sum()
            + oarlock.sin(log_sum).sum()
            + oarlock.sin(causal(q, k, v)).sum()
        )

    def in_torch(q, k, v):
        visible = torch.ones(70, 70, dtype=torch.bool).tril()
        result = masked(visible)(q, k, v)
        log_sum = scores_of(q, k).masked_fill(~visible, -torch.inf).logsumexp(-1)
        return (result * result).sum() + log_sum.sin().sum() + result.sin().sum()

    inputs = problem(70, 70, 8)
    model = flash_model(with_gradients(oarlock.grad(in_oarlock)), inputs)
    assert_all_close(model(*inputs), expected_of(torch.func.grad(in_torch), *inputs), 2e-5)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16", 4e-2), ("tf32", 5e-3), ("f16", 5e-3)]
)
def test_a_precision_narrows_both_passes_alike(precision, tolerance):
    """Or else the gradient would have to repeat the attention, with a remark."""
    inputs = problem(70, 70)
    program = trace(with_gradients(causal), inputs, {}, None)
    text = pipeline.emit(program, "cpu", "graph", precision=precision)
    lines = [line for line in text.splitlines() if "= oar.attention_gradient" in line]
    marks = " tf32 " if precision == "tf32" else f"(tensor<1x2x70x16x{precision}>, "
    assert len(lines) == 3 and all(marks in line for line in lines)
    TileAttention().apply(program)
    assert "repeats its attention" not in program.text()
    expected = expected_of(masked(np.tri(70, dtype=bool)), *inputs)
    assert_all_close(Interpreter(program)(*inputs), expected, tolerance)


@slow
def test_f64_stores_its_scores_with_a_remark():
    inputs = problem(5, 7, dtype=np.float64)
    model, summary = compiled(with_gradients(causal), inputs)
    assert ["float64" in remark["message"] for remark in summary["remarks"]] == [True]
    assert_all_close(model(*inputs), expected_of(masked(np.tri(5, 7, dtype=bool)), *inputs), 1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_random_shardings(seed):
    inputs, expected = problem_with_everything(F32, 75)
    function = with_gradients(everything, 3)
    if seed % 2:
        function, inputs = with_gradients(causal), problem(11, 13, heads=(4, 2), batch=2)
        expected = expected_of(masked(np.tri(11, 13, dtype=bool)), *inputs)
    program = trace(function, inputs, {}, None)
    for step in (Simplify(), FuseAttention(), Differentiate()):
        step.apply(program)
    assert "oar.attention_gradient" in program.text()
    run = simulated_at_random(program, MESHES[["2", "3", "2x2"][seed % 3]], seed, density=0.7)
    assert_all_close(run(*inputs), expected[:4])


def test_split_heads_need_no_traffic_and_no_second_attention():
    by_heads = {"*": (None, "tp", None, None)}
    inputs = tuple(problem(70, 70, heads=(4, 2)))
    summary = oarlock.compile(
        with_gradients(causal), inputs, mesh={"tp": 2}, sharding=by_heads
    ).summary()
    assert not summary["collectives"] and not summary["remarks"]


@slow
@pytest.mark.filterwarnings("ignore:.* on the CPU, not on picky")
@pytest.mark.parametrize("refused", ["attention", "attention_gradient", "flash_gradient"])
def test_a_backend_may_refuse_either_pass(refused):
    inputs = problem(70, 70)
    with picky([refused], on_gpu=True) as target:
        model, summary = compiled(with_gradients(causal), inputs, target)
    fallen = {entry["op"] for entry in summary["fallbacks"]}
    assert ("oar.flash" if refused == "attention" else "oar.flash_gradient") in fallen
    assert_all_close(model(*inputs), expected_of(masked(np.tri(70, dtype=bool)), *inputs))
