"""The three matmuls of a layer under each recipe, against the NumPy reference."""

import re

import cubins
import ml_dtypes
import numpy as np
import pytest
from gpu_products import F32_SUMS, HOPPER_SUMS, Built
from quantized_layers import load, normal
from random_shardings import MESHES, assert_partition_matches
from training_reference import assert_is_product, factors, randomly, rounded

import oarlock
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.recipes import SCHEMES, Recipe
from oarlock_compiler.passes.graph.differentiate import Differentiate
from oarlock_compiler.passes.graph.mark_layers import MarkLayers
from oarlock_compiler.passes.graph.quantize import Quantize
from oarlock_dialects import ops
from oarlock_dialects.dtypes import F32
from oarlock_dialects.ops import randomness
from oarlock_dialects.program import ProgramBuilder

pytestmark = pytest.mark.usefixtures("few_multiprocessors")

NOISE = 0.3
slow = pytest.mark.slow


@pytest.fixture
def fixed_noise(monkeypatch):
    monkeypatch.setattr(randomness, "uniform", lambda shape: ops.full(shape, NOISE, F32))


def layer(inputs, outputs, frozen=None, transposed=True, tokens=None):
    """From `x`, `dy` and the weight unless it is frozen: `y`, and the gradients."""
    with ProgramBuilder() as builder:
        tokens = tokens or builder.dimension("tokens", 1, 1000, 8)
        x = ops.variable(builder.input("x", [tokens, inputs], F32), 0)
        dy = builder.input("dy", [tokens, outputs], F32)
        variables = {"dx": x}
        if frozen is None:
            shape = [outputs, inputs] if transposed else [inputs, outputs]
            variables["dw"] = weight = ops.variable(builder.input("w", shape, F32), 1)
        else:
            weight = builder.weight("w", frozen)
        y = ops.matmul(x, ops.transpose(weight, [1, 0]) if transposed else weight)
        gradients = {name: ops.gradient([y], [dy], by) for name, by in variables.items()}
        return builder.finish({"y": y, **gradients})


def data(tokens, inputs, outputs):
    """The Hadamard transform of the first two is exact, so that no order of sums flips a code."""
    x, dy = (np.round(normal(tokens, width) * 256) / 256 for width in (inputs, outputs))
    return x, dy * np.float32(2**-12), normal(outputs, inputs)


def check(results, recipe, x, dy, weight, tolerance=F32_SUMS):
    for actual, pair in zip(results, factors(recipe, x, weight, dy, NOISE), strict=False):
        assert_is_product(actual, *pair, tolerance)


@pytest.mark.usefixtures("fixed_noise")
@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=slow if name in ("fp8-delayed", "fp8-weights") else ())
        for name in SCHEMES
    ],
)
def test_three_products_on_the_cpu(recipe):
    model, _ = load(layer(150, 140), recipe)
    for tokens in (1, 37, 256, 300):
        given = data(tokens, 150, 140)
        check(model(*given), recipe, *given)


@pytest.mark.usefixtures("fixed_noise")
@pytest.mark.parametrize("recipe", ["mxfp8", pytest.param("int8", marks=slow)])
def test_a_weight_that_is_stored_inputs_first(recipe):
    x, dy, weight = data(40, 70, 50)
    y, dx, dw = load(layer(70, 50, transposed=False, tokens=40), recipe)[0](x, dy, weight.T)
    check([y, dx, dw.T], recipe, x, dy, weight)


@pytest.mark.usefixtures("fixed_noise")
@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=() if name == "int8-weights" else slow) for name in SCHEMES]
)
def test_a_frozen_weight_is_stored_only_as_codes(recipe):
    x, dy, weight = data(37, 256, 192)
    model, weight_bytes = load(layer(256, 192, frozen=weight), recipe)
    check(model(x, dy), recipe, x, dy, weight)
    # A copy for each of the two matmuls.
    assert weight_bytes < 0.6 * weight.nbytes


@pytest.mark.parametrize("recipe", ["tf32", "bf16", pytest.param("f16", marks=slow)])
def test_wide_precisions_round_every_factor_and_no_result(recipe):
    def narrow(values):
        if recipe == "tf32":
            return ((values.view(np.uint32) + 0x1000) & ~np.uint32(0x1FFF)).view(np.float32)
        return values.astype(ml_dtypes.bfloat16 if recipe == "bf16" else np.float16)

    given = normal(40, 70), normal(40, 50), normal(50, 70)
    x, dy, weight = map(narrow, given)
    results = load(layer(70, 50, tokens=40), recipe)[0](*given)
    for actual, pair in zip(results, [(x, weight), (dy, weight.T), (dy.T, x.T)], strict=True):
        assert_is_product(actual, *pair)


def test_random_rounding_has_no_bias():
    x, dy, weight = data(32, 32, 48)
    model, calls = load(layer(32, 48, tokens=32), "nvfp4")[0], 2000
    draws = [model(x, dy, weight)[1:] for _ in range(calls)]
    for number, (left, right) in enumerate(factors("nvfp4", x, weight, dy, noise=None)[1:]):
        results = np.array([each[number] for each in draws], np.float64)
        errors = (results.mean(0) - left @ right.T) / (results.std(0) / np.sqrt(calls))
        assert abs(errors).max() < 5
        assert 0.8 < errors.std() < 1.2
    # Rounding to nearest would have failed that by far.
    bias = abs(rounded(dy, "nvfp4") - randomly(dy, None))
    assert bias.mean() > 0.02 * abs(dy).mean()


@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=() if name == "fp8" else slow) for name in SCHEMES]
)
def test_no_infinity_is_saturated_away(recipe):
    model = load(layer(32, 48, tokens=20), recipe)[0]
    # The results that each of `x`, `dy` and the weight is a factor of.
    for position, reached in enumerate([(0, 2), (1, 2), (0, 1)]):
        for bad in (np.inf, np.nan):
            given = data(20, 32, 48)
            given[position][3, 5] = bad
            are_finite = [np.isfinite(result).all() for result in model(*given)]
            assert are_finite == [number not in reached for number in range(3)]


def on_gpu(target, recipe, tier, marks=slow, tokens=None):
    return pytest.param(target, recipe, tier, tokens, marks=marks, id=f"{target}-{recipe}")


@pytest.mark.usefixtures("fixed_noise")
@pytest.mark.parametrize(
    ("target", "recipe", "tier", "tokens"),
    [
        on_gpu("sm_90", "fp8", "wgmma", marks=(), tokens=272),
        on_gpu("sm_90", "fp8-tensor", "wgmma"),
        on_gpu("sm_90", "mxfp8", "mma", tokens=150),
        on_gpu("sm_90", "nvfp4", "mma", tokens=150),
        on_gpu("sm_80", "fp8", "mma", tokens=150),
        on_gpu("sm_80", "fp8-tensor", "mma", tokens=150),
        on_gpu("sm_120", "fp8", "mma"),
        on_gpu("sm_120", "fp8-tensor", "mma", tokens=150),
        on_gpu("sm_120", "mxfp8", "mma", tokens=150),
        on_gpu("sm_120", "nvfp4", "mma"),
    ],
)
def test_three_products_on_tensor_cores(target, recipe, tier, tokens, tmp_path):
    built = Built(layer(272, 160, tokens=tokens), f"simt:{target}", recipe, tmp_path)
    assert {name.split("_")[0] for name in built.variants if "x" in name} == {tier}
    is_native = target == "sm_120" or tier == "wgmma"
    assert any("widens" in remark for remark in built.remarks) != is_native
    for count in [tokens] if tokens else [150, 259]:
        given = data(count, 272, 160)
        check(built.run(*given), recipe, *given, HOPPER_SUMS if tier == "wgmma" else F32_SUMS)


@slow
@pytest.mark.parametrize("target", ["simt", "simt:sm_120"])
def test_tensor_cores_take_e5m2_on_the_right_too(target, tmp_path):
    x, dy, weight = data(70, 160, 144)
    built = Built(layer(160, 144, transposed=False, tokens=70), target, "fp8-tensor", tmp_path)
    y, dx, dw = built.run(x, dy, weight.T)
    assert not built.remarks
    check([y, dx, dw.T], "fp8-tensor", x, dy, weight, built.tolerance)


@slow
@pytest.mark.usefixtures("fixed_noise")
@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", "int8-weights", "nvfp4-weights"])
def test_a_frozen_weight_on_a_gpu(recipe, tmp_path):
    x, dy, weight = data(70, 160, 144)
    built = Built(layer(160, 144, frozen=weight, tokens=70), "simt", recipe, tmp_path)
    assert recipe != "fp8" or not built.remarks
    check(built.run(x, dy), recipe, x, dy, weight, built.tolerance)


@slow
@pytest.mark.parametrize("recipe", ["int8", "fp8-weights", "nvfp4-weights"])
def test_quantization_aware_products_on_a_gpu(recipe, tmp_path):
    given = data(70, 160, 144)
    check(Built(layer(160, 144, tokens=70), "simt", recipe, tmp_path).run(*given), recipe, *given)


def test_a_second_derivative_keeps_the_roles(tmp_path):
    """The penalty on the input's gradient has a gradient of its own, by the weight."""
    x, dy, weight = data(40, 64, 32)
    direction = normal(40, 64)

    def penalty(w, x, dy, direction):
        return (oarlock.vjp(lambda x: x @ w.T, x)[1](dy)[0] * direction).sum()

    given = (weight, x, dy, direction)
    artifact = oarlock.compile(oarlock.grad(penalty), given, precision=Recipe("fp8-tensor"))
    assert artifact.summary()["layers"] == [{"name": "w", "kind": "linear", "recipe": "fp8-tensor"}]
    artifact.save(tmp_path / "model.oar")
    expected = factors("fp8-tensor", direction, weight, dy)[2]
    assert_is_product(oarlock.load(tmp_path / "model.oar")(*given), *expected)


def test_dequantize_passes_its_gradient_straight_through(tmp_path):
    def energy(x):
        return (oarlock.dequantize(*oarlock.quantize(x, "nvfp4"), recipe="nvfp4") ** 2).sum()

    x = normal(3, 40)
    oarlock.compile(oarlock.grad(energy), (x,)).save(tmp_path / "model.oar")
    np.testing.assert_array_equal(oarlock.load(tmp_path / "model.oar")(x), 2 * rounded(x, "nvfp4"))


@slow
@pytest.mark.parametrize(
    ("architecture", "recipe", "instructions"),
    [
        ("sm_90", "fp8", {"E4M3.E4M3"}),
        ("sm_90", "fp8-tensor", {"E4M3.E4M3", "E5M2.E4M3"}),
        ("sm_120", "fp8", {"E4M3.E4M3"}),
        ("sm_120", "fp8-tensor", {"E4M3.E4M3", "E5M2.E4M3"}),
    ],
)
def test_machine_code_of_three_products(architecture, recipe, instructions, tmp_path):
    program, target = layer(2048, 4096), f"cuda:{architecture}"
    pipeline.compile_program(program, target, precision=recipe, dump_dir=tmp_path)
    kernels = cubins.disassemble(tmp_path / "kernels.cubin")
    assert not cubins.faults((tmp_path / "ptxas.log").read_text(), kernels)
    tiled = [sass for symbol, sass in kernels.items() if cubins.tier_of(symbol)]
    found = [set(re.findall(r"MMA\.\w+\.F32\.(E\dM\d\.E\dM\d)", sass)) for sass in tiled]
    assert all(found)
    assert set().union(*found) == instructions


@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=() if name == "nvfp4" else slow) for name in SCHEMES]
)
def test_no_sharding_changes_a_block_or_a_draw(recipe):
    program = layer(150, 70, tokens=200)
    for step in (MarkLayers(recipe), Differentiate(), Quantize(recipe)):
        step.apply(program)
    calls = [data(200, 150, 70)]
    for seed, mesh in enumerate(MESHES.values()):
        assert_partition_matches(program, calls, mesh, seed, density=0.2)
