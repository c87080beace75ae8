"""Attention in FP8, against a simulation in NumPy."""

import dataclasses
import re
import shutil

import cubins
import numpy as np
import pytest
import reference
import torch
from continuations import prompts
from dense_attention import assert_close, compiled, dense_attention
from tiny_models import DECODER, Tiny, save_tiny

import oarlock
from oarlock import Dim, Recipe
from oarlock.cli.main import main
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.cuda import architectures, source
from oarlock_dialects.dtypes import BF16, F32

FP8 = Recipe("f32", attention="fp8")
STEP = 128
# The emulated tensor core cuts its sum to 14 bits after each 32 terms.
CUT = 2.0**-13


@pytest.fixture(autouse=True)
def three_multiprocessors(monkeypatch):
    """So that a block has several work items."""
    chip = dataclasses.replace(architectures.ARCHITECTURES["sm_90"], multiprocessors=3)
    monkeypatch.setitem(architectures.ARCHITECTURES, "sm_90", chip)


def operands(queries, keys, depth=32, width=None, heads=(4, 2), dtype=F32):
    """Neighbouring rows have different scales."""
    random = np.random.default_rng([queries, keys])
    shapes = [(heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, width or depth)]
    return [
        (random.standard_normal((2, *s)) * 2 ** random.uniform(-2, 1, (2, *s[:2], 1))).astype(dtype)
        for s in shapes
    ]


def to_e4m3(x):
    return reference.from_e4m3(reference.to_e4m3(x)).astype(float)


def rounded_rows(x):
    """The values after rounding, and their rows' scales."""
    x = x.astype(F32)
    amax = np.maximum(abs(x).max(-1, keepdims=True), F32.type(2**-64))
    scales = 2.0 ** (1 - np.frexp(F32.type(448) / amax)[1])
    return to_e4m3(x / scales) * scales, scales


def simulate(query, key, value, visible=True, bias=0.0, softcap=None):
    """The result, and a bound on each element's error.

    A score is known only as well as the tensor core sums it, so a weight may round either way.
    """
    (q, _), (k, _), (v, v_scales) = map(rounded_rows, (query, key, value))
    k, v, v_scales = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v, v_scales))
    depth, keys = q.shape[-1], k.shape[-2]
    sums = [q[..., :stop] @ k[..., :stop].mT * depth**-0.5 for stop in range(32, depth + 32, 32)]
    scores = softcap * np.tanh(sums[-1] / softcap) if softcap else sums[-1]
    doubt = CUT * sum(map(abs, sums)) + 1e-5
    # A fill absorbs a score, as it does in f32.
    scores = np.where(visible, np.where(np.abs(bias) > 1e9, bias, scores + bias), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(float).min))
    total = np.maximum(weights.sum(-1, keepdims=True), 0.5)
    total_doubt = (weights * doubt).sum(-1, keepdims=True) / total

    result = bound = 0
    for first in range(0, keys, STEP):
        step = slice(first, first + STEP)
        scaled, codes = (weights * v_scales.mT)[..., step], (v / v_scales)[..., step, :]
        unit = np.maximum(scaled.max(-1, keepdims=True), 1e-300) / 448
        unit_doubt = np.take_along_axis(doubt[..., step], scaled.argmax(-1, keepdims=True), -1)
        spread = np.exp(doubt[..., step] + unit_doubt)
        low, middle, high = (to_e4m3(scaled / unit * x) * unit for x in (1 / spread, 1, spread))
        result += middle @ codes
        bound += (high - low + high * (4 * CUT + unit_doubt + total_doubt)) @ abs(codes)
    return result / total, bound / total


def assert_simulated(actual, *given, **terms):
    expected, bound = simulate(*given, **terms)
    assert actual.shape == expected.shape
    bound += abs(expected) * (2.0**-8 if actual.dtype == BF16 else 1e-6)
    wrong = ~(abs(actual.astype(float) - expected) <= bound)
    assert not wrong.any(), f"mismatch in {wrong.sum()} elements, first {np.argwhere(wrong)[0]}"


def widened(query, key, value, *terms):
    return dense_attention(*(rounded_rows(x)[0] for x in (query, key, value)), *terms)


def in_fp8(function, inputs, shapes=None, recipe=FP8):
    model, summary = compiled(function, inputs, "simt", shapes, precision=recipe)
    assert not summary["remarks"]
    return model


def causal(q, k, v):
    return oarlock.attention(q, k, v, causal=True)


def plain(q, k, v):
    return oarlock.attention(q, k, v)


@pytest.fixture(scope="module")
def causal_model():
    queries, keys = {2: Dim("queries", max=1000)}, {2: Dim("keys", max=1000)}
    return in_fp8(causal, operands(5, 7), [queries, keys, keys])


@pytest.mark.parametrize(("queries", "keys"), [(5, 1), (17, 15), (128, 128), (531, 521), (70, 300)])
def test_causal_with_grouped_heads_and_partial_tiles(causal_model, queries, keys):
    given = operands(queries, keys)
    assert_simulated(causal_model(*given), *given, np.tri(queries, keys, dtype=bool))


def test_the_bound_tells_fp8_weights_from_wide_ones():
    given = operands(70, 300)
    expected, bound = simulate(*given)
    assert (abs(widened(*given)[0] - expected) > bound).mean() > 0.5


def test_a_call_with_few_queries_keeps_its_weights_wide(causal_model):
    given = operands(4, 37)
    assert_close(causal_model(*given), widened(*given, np.tri(4, 37, dtype=bool))[0])


def test_no_position_depends_on_later_tokens(causal_model):
    given = operands(300, 300)
    changed = [np.where(np.arange(300)[:, None] < 150, x, x * 1e6) for x in given]
    first, second = (causal_model(*each)[:, :, :150] for each in (given, changed))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("size", [1e-12, 1e20])
def test_values_of_any_size_beside_rows_of_zeros(causal_model, size):
    q, k, v = operands(140, 140)
    for x in (q, k, v):
        x[:, :, 3::7] = 0
    v *= size
    result, visible = causal_model(q, k, v), np.tri(140, dtype=bool)
    assert_simulated(result, q, k, v, visible)
    exact = widened(q, k, v, visible)[0]
    assert np.linalg.norm(result - exact) < 0.03 * np.linalg.norm(exact)


def test_a_nan_reaches_only_the_queries_that_see_it(causal_model):
    q, k, v = operands(140, 140)
    k[0, 1, 100, 3] = np.nan
    expected = np.zeros(q.shape, bool)
    expected[0, 2:, 100:] = True
    np.testing.assert_array_equal(np.isnan(causal_model(q, k, v)), expected)


def test_a_long_row_loses_no_bits():
    """Summed on the tensor core alone, these 256 equal slices would come out 1% short."""
    q, k = np.zeros((1, 1, 20, 16), F32), np.zeros((1, 1, 8192, 16), F32)
    v = np.broadcast_to(1 + np.arange(16, dtype=F32) % 8 / 8, k.shape).copy()
    result = in_fp8(plain, [q, k, v])(q, k, v)
    np.testing.assert_allclose(result, v[:, :, :20], rtol=4 * CUT)


@pytest.mark.parametrize(("queries", "depth", "width"), [(130, 128, 128), (40, 256, 72)])
def test_wide_heads_in_bf16_with_positions_before_heads(queries, depth, width):
    def model(*xs):
        return plain(*(x.transpose([0, 2, 1, 3]) for x in xs)).transpose([0, 2, 1, 3])

    given = operands(queries, 200, depth, width, (2, 1), BF16)
    inputs = [x.swapaxes(1, 2).copy() for x in given]
    result = in_fp8(model, inputs, recipe=Recipe("bf16", attention="fp8"))(*inputs)
    assert_simulated(result.swapaxes(1, 2), *given)


def test_constant_keys_and_values_that_three_batch_axes_share():
    q, k, v = operands(20, 30, width=8, heads=(6, 1))

    def model(q):
        return oarlock.softmax(q @ k[:, None].mT * 32**-0.5, -1) @ v[:, None]

    grouped = q.reshape(2, 3, 2, 20, 32)
    assert_simulated(in_fp8(model, [grouped])(grouped).reshape(2, 6, 20, 8), q, k, v)


def test_a_padded_window_with_a_finite_fill_a_bias_and_a_soft_cap():
    """The queries in the padding see nothing, so their blocks go through the hidden tiles too."""

    def model(q, k, v, bias):
        return oarlock.softmax(oarlock.tanh(q @ k.transpose([0, 1, 3, 2]) / 8) * 2 + bias, -1) @ v

    given, key = operands(520, 520, 16, heads=(1, 1)), np.arange(520)
    distance = key[:, None] - key
    visible = (distance >= 0) & (distance < 100) & (key >= np.reshape([0, 150], (2, 1, 1, 1)))
    bias = np.where(visible, -distance / 64, -3e38).astype(F32)
    result = in_fp8(model, [*given, bias])(*given, bias)
    assert_simulated(result, *given, bias=bias.astype(float), softcap=2)


def test_ranges_with_empty_rows_and_the_log_sum_exp():
    mask = oarlock.masks.sparse(200, (130, 140), (20, 50))

    def model(*xs):
        return oarlock.flashmask_attention(*xs, *mask, return_lse=True)

    visible = np.tri(200, dtype=bool)
    visible[130:140] = visible[:, 20:50] = False
    given = operands(200, 200)
    inputs = [x.swapaxes(1, 2).copy() for x in given]
    result, lse = in_fp8(model, inputs)(*inputs)
    assert_simulated(result.swapaxes(1, 2), *given, visible)
    assert_close(lse, widened(*given, visible)[1], 4 * CUT)


def test_a_missing_wait_for_the_scales_is_caught(tmp_path, monkeypatch):
    header = shutil.copytree(source.HEADERS, tmp_path / "device") / "wgmma_fp8_flash.cuh"
    wait = "mbarrier_wait(channel.empty() + channel.ring.stage, channel.ring.lap ^ 1);"
    assert header.read_text().count(wait) == 1
    header.write_text(header.read_text().replace(wait, "").replace("scales.await();", ""))
    monkeypatch.setattr(source, "HEADERS", header.parent)
    given = operands(130, 900)
    with pytest.raises((AssertionError, oarlock.Error), match=r"mismatch|kernel flash_\d"):
        assert_simulated(in_fp8(plain, given)(*given), *given)


@pytest.mark.parametrize(
    ("target", "queries", "depth", "reason"),
    [
        ("cpu", 70, 32, "only sm_90 has a kernel for them"),
        ("simt:warp64", 70, 32, "only sm_90 has a kernel for them"),
        ("simt", 70, 24, "the head size of its keys, 24, is no multiple of 16"),
        ("simt", 70, 144, "the head size of its values, 144, is above 128"),
        ("simt", 1, 32, "it has at most 16 queries"),
    ],
    ids=["cpu", "warp64", "depth", "width", "queries"],
)
def test_elsewhere_the_same_values_are_widened(target, queries, depth, reason):
    given = operands(queries, 70, depth, heads=(2, 1))
    model, summary = compiled(plain, given, target, precision=FP8)
    (remark,) = summary["remarks"]
    assert remark["message"] == f"attention widens its FP8 values, since {reason}"
    assert_close(model(*given), widened(*given)[0])


def test_a_model_without_attention_is_refused():
    with pytest.raises(oarlock.Error, match="the model has no fused attention"):
        oarlock.compile(lambda x: x @ x, (np.eye(3, dtype=F32),), precision=FP8)


@pytest.mark.slow
def test_generation_follows_a_simulation(tmp_path, capsys, monkeypatch):
    llama = save_tiny(
        Tiny("LlamaForCausalLM", DECODER | {"head_dim": 16, "num_hidden_layers": 1}), tmp_path
    )
    llama.set_attn_implementation("sdpa")
    tokens, _ = prompts(DECODER["vocab_size"], 9, 9)
    settings = {"max_new_tokens": 30, "do_sample": False}
    wide = llama.generate(torch.from_numpy(tokens), **settings).numpy()
    attend = torch.nn.functional.scaled_dot_product_attention

    def rounding(*xs, **options):
        rounded = (torch.from_numpy(rounded_rows(x.numpy())[0]).float() for x in xs[:3])
        return attend(*rounded, *xs[3:], **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", rounding)
        expected = llama.generate(torch.from_numpy(tokens), **settings).numpy()
    assert not np.array_equal(expected, wide)

    path = tmp_path / "model.oar"
    oarlock.compile(tmp_path, target="simt", precision=FP8).save(path)
    result = oarlock.load(path).generate(tokens, max_new_tokens=30)
    np.testing.assert_array_equal(result, expected)
    assert main(["inspect", str(path)]) == 0
    assert "a generation step's cache holds them wide" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("depth", "width"),
    [(128, 128), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(64, 64), (256, 128)])],
)
def test_the_machine_code(depth, width, tmp_path):
    """The mask reads memory and the offsets have 64 bits, which needs the most registers."""

    def model(q, k, v, ids):
        return oarlock.attention(q, k, v, ids[:, None] == ids, causal=True)

    batch, length = Dim("batch"), Dim("length", min=5)
    inputs = [*operands(9, 9, depth, width, dtype=BF16), np.arange(9)]
    program = trace(model, inputs, {}, [*[{0: batch, 2: length}] * 3, {0: length}])
    recipe = Recipe("bf16", attention="fp8")
    pipeline.compile_program(program, "cuda:sm_90", precision=recipe, dump_dir=tmp_path)
    kernels = cubins.disassemble(tmp_path / "kernels.cubin")
    assert not cubins.faults((tmp_path / "ptxas.log").read_text(), kernels)
    (sass,) = (code for name, code in kernels.items() if name.endswith("_e4m3_wgmma_128x128"))
    scores = re.findall(r"QGMMA.64x128x32.F32.E4M3.E4M3 R\d+, gdesc", sass)
    sums = re.findall(rf"QGMMA.64x{width}x32.F32.E4M3.E4M3 R\d+, R\d+, gdesc", sass)
    assert (len(scores), len(sums)) == (depth // 32, STEP // 32)
    assert sass.count("F2FP.SATFINITE.E4M3") == 32
