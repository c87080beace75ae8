"""Each GPU's kernels for codes, run on the host, against the NumPy reference."""

import re
import shutil

import numpy as np
import pytest
import reference
from gpu_products import F32_SUMS, HOPPER_SUMS, Built
from quantized_layers import WEIGHT_FORMATS, layers, normal, rounded

import oarlock_runtime
from oarlock.op_builders.indexing import take
from oarlock_compiler.features.recipes import Recipe
from oarlock_compiler.targets.cuda import source
from oarlock_dialects import ops
from oarlock_dialects.dtypes import BF16, F4E2M1FN, F8E4M3FN, F8E8M0FNU, F16, F32, I8
from oarlock_dialects.ops.scaled_products import Factor
from oarlock_dialects.program import ProgramBuilder

pytestmark = pytest.mark.usefixtures("few_multiprocessors")


def activations(rows, terms):
    """Every wide type holds these exactly."""
    x = normal(rows, terms).astype(BF16).astype(F32)
    return np.where(abs(x) < 2.0**-14, 0, x)


def assert_is_product(actual, left, right, tolerance):
    assert actual.shape == (len(left), len(right))
    np.testing.assert_array_less(
        abs(actual - left @ right.T), tolerance * (abs(left) @ abs(right).T) + 1e-30
    )


def check_layer(built, recipe, weight, x):
    left = x.astype(np.float64) if recipe.endswith("-weights") else rounded(x, recipe)
    right = rounded(weight, WEIGHT_FORMATS.get(recipe, recipe))
    assert_is_product(built.run(x), left, right, built.tolerance)


def case(chip, recipe, wide, template, multiplied, widened=None, in_ci=False):
    return pytest.param(
        f"simt:{chip}",
        Recipe(recipe, wide=wide),
        {(template, multiplied)} if template else set(),
        widened,
        id=f"{chip}-{recipe}-{wide}",
        marks=[] if in_ci else [pytest.mark.slow],
    )


MX, NV = "E4M3 with E8M0 scales", "E2M1 with E4M3 scales"
CASES = [
    case("sm_90", "fp8", "bf16", "wgmma_fp8", "e4m3", in_ci=True),
    case("sm_90", "fp8-tensor", "f32", "wgmma_fp8", "e4m3"),
    case("sm_90", "int8", "f32", "wgmma", "s8", in_ci=True),
    case("sm_90", "mxfp8", "f32", "scaled_mma", "bf16", f"{MX} to bf16", in_ci=True),
    case("sm_90", "nvfp4", "bf16", "scaled_mma", "bf16", f"{NV} to bf16"),
    case("sm_90", "fp8-weights", "bf16", "scaled_mma", "bf16", "E4M3 to bf16", in_ci=True),
    case("sm_90", "int8-weights", "bf16", "scaled_mma", "bf16", "INT8 to bf16"),
    case("sm_90", "nvfp4-weights", "bf16", "scaled_mma", "bf16", f"{NV} to bf16"),
    case("sm_90", "fp8-weights", "f32", None, None, "E4M3 to f32"),
    case("sm_90", "int8-weights", "f32", None, None, "INT8 to f32"),
    case("sm_90", "nvfp4-weights", "f32", None, None, f"{NV} to f32", in_ci=True),
    case("sm_80", "fp8", "f32", "scaled_mma", "bf16", "E4M3 to bf16"),
    case("sm_80", "fp8-tensor", "bf16", "scaled_mma", "bf16", "E4M3 to bf16"),
    case("sm_80", "int8", "bf16", "mma", "s8", in_ci=True),
    case("sm_80", "mxfp8", "bf16", "scaled_mma", "bf16", f"{MX} to bf16"),
    case("sm_80", "nvfp4", "f32", "scaled_mma", "bf16", f"{NV} to bf16"),
    case("sm_80", "fp8-weights", "tf32", "scaled_mma", "tf32", "E4M3 to TF32"),
    case("sm_80", "int8-weights", "f16", "scaled_mma", "f16", "INT8 to f16"),
    case("sm_80", "nvfp4-weights", "tf32", "scaled_mma", "tf32", f"{NV} to TF32"),
    case("sm_100", "fp8", "bf16", "scaled_mma", "bf16", "E4M3 to bf16"),
    case("sm_100", "nvfp4", "bf16", "scaled_mma", "bf16", f"{NV} to bf16"),
    case("sm_120", "fp8", "f32", "scaled_mma", "e4m3"),
    case("sm_120", "fp8-tensor", "bf16", "scaled_mma", "e4m3"),
    case("sm_120", "int8", "f32", "mma", "s8"),
    case("sm_120", "mxfp8", "bf16", "scaled_mma", "e4m3", in_ci=True),
    case("sm_120", "nvfp4", "f32", "scaled_mma", "e2m1", in_ci=True),
    case("sm_120", "nvfp4-weights", "f16", "scaled_mma", "f16", f"{NV} to f16"),
    case("warp64", "fp8", "f32", None, None, "E4M3 to f32"),
    case("warp64", "mxfp8", "f32", None, None, f"{MX} to f32"),
    case("warp64", "nvfp4", "f32", None, None, f"{NV} to f32"),
    case("warp64", "int8", "f32", None, None, "INT8 to i32"),
]


@pytest.mark.parametrize(("target", "precision", "templates", "widened"), CASES)
def test_each_tile_with_the_right_instruction(target, precision, templates, widened, tmp_path):
    # Partial tiles and blocks, and more steps than there are stages.
    weight = normal(248, 1120)
    built = Built(layers([weight], 1120), target, precision, tmp_path)
    assert built.templates == templates
    said = [re.match("widens (.*) in registers: ", remark)[1] for remark in built.remarks]
    assert said == ([widened] if widened else [])
    for rows in (1, 5, 70, 300):
        check_layer(built, precision.name, weight, activations(rows, 1120))


ONE_OF_EACH_KERNEL = (
    *("sm_90-fp8-bf16", "sm_90-int8-f32", "sm_90-mxfp8-f32", "sm_90-nvfp4-weights-bf16"),
    *("sm_90-nvfp4-weights-f32", "sm_120-mxfp8-bf16", "sm_120-nvfp4-f32"),
)


def cases(ids=None, in_ci=()):
    chosen = [each for each in CASES if ids is None or each.id in ids]
    return [
        pytest.param(
            *each.values[:2], id=each.id, marks=[] if each.id in in_ci else pytest.mark.slow
        )
        for each in chosen
    ]


@pytest.mark.parametrize(
    ("target", "precision"), cases(in_ci=("sm_90-fp8-bf16", "sm_120-nvfp4-f32"))
)
def test_a_long_sum_is_split(target, precision, tmp_path):
    """Of whole steps, whose scales are read in whole words."""
    weight = normal(70, 4352)
    built = Built(layers([weight], 4352), target, precision, tmp_path)
    assert "add_parts" in built.variants
    check_layer(built, precision.name, weight, activations(9, 4352))


@pytest.mark.parametrize("terms", [7, 16, 70, 301])
@pytest.mark.parametrize(("target", "precision"), cases(ONE_OF_EACH_KERNEL))
def test_short_and_odd_sums(target, precision, terms, tmp_path):
    weight = normal(131, terms)
    built = Built(layers([weight], terms), target, precision, tmp_path)
    for rows in (2, 67):
        check_layer(built, precision.name, weight, activations(rows, terms))


@pytest.mark.parametrize(("target", "recipe"), [("simt", "fp8"), ("simt:sm_120", "nvfp4")])
def test_a_weight_that_is_stored_by_terms(target, recipe, tmp_path):
    weight, x = normal(140, 198), activations(42, 198)
    with ProgramBuilder() as builder:
        product = ops.matmul(
            builder.input("x", [2, 21, 198], F32), builder.weight("w", weight.T.copy())
        )
        built = Built(builder.finish({"y": product}), target, recipe, tmp_path)
    assert built.templates and not built.remarks
    right = rounded(weight, WEIGHT_FORMATS.get(recipe, recipe))
    actual = built.run(x.reshape(2, 21, 198)).reshape(42, 140)
    assert_is_product(actual, rounded(x, recipe), right, built.tolerance)


def test_fp8_that_no_tensor_map_describes_is_widened(tmp_path):
    weight = normal(40, 70)
    built = Built(layers([weight], 70), "simt", "fp8-tensor", tmp_path)
    assert built.templates == {("scaled_mma", "bf16")}
    (remark,) = built.remarks
    assert remark.startswith("widens E4M3 to bf16 in registers: wgmma needs strided lines")
    check_layer(built, "fp8-tensor", weight, activations(9, 70))


def given_product(left, right):
    """Each factor is its values, and perhaps scales and their block."""
    with ProgramBuilder() as builder:
        x = builder.input("x", left[0].shape, left[0].dtype)
        lhs = Factor(x, builder.constant(left[1]), left[2]) if left[1:] else Factor(x)
        codes, *scales = (ops.transpose(builder.constant(part), [1, 0]) for part in right[:2])
        rhs = Factor(codes, scales[0], right[2][::-1]) if scales else Factor(codes)
        return builder.finish({"y": ops.scaled_matmul(lhs, rhs)})


@pytest.mark.parametrize(
    ("recipe", "wide"),
    [
        ("mxfp8", BF16),
        ("nvfp4", F16),
        ("int8", BF16),
        pytest.param("nvfp4", BF16, marks=pytest.mark.slow),
        pytest.param("fp8", F16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_code_is_widened_exactly_under_every_scale(recipe, wide, tmp_path):
    every = np.arange(256, dtype=np.uint8)
    # Each line has one code, so that a NaN spoils no other.
    codes = np.zeros((256 * 16, 64), np.uint8)
    lines = np.arange(len(codes))
    if recipe == "nvfp4":
        codes[lines, lines % 61], scales = lines // 256, np.tile(every, 16)[:, None].repeat(4, 1)
        right = (codes.view(F4E2M1FN), scales.view(F8E4M3FN), (1, 16))
        expected = reference.dequantize(codes, scales, np.float32(1), recipe=recipe)
    elif recipe == "mxfp8":
        # From the least scale at which bf16 holds the least code, to the greatest finite product.
        powers = np.array([3, 4, 9, 64, 100, *range(124, 130), 150, 200, 245, 246, 255], np.uint8)
        codes[lines, lines % 61], scales = lines % 256, powers.repeat(256)[:, None].repeat(2, 1)
        right = (codes.view(F8E4M3FN), scales.view(F8E8M0FNU), (1, 32))
        expected = reference.dequantize(codes, scales, recipe=recipe)
    else:
        codes[lines, lines % 61] = lines % 256
        right = (codes.view(I8 if recipe == "int8" else F8E4M3FN),)
        expected = codes.view(I8).astype(F32) if recipe == "int8" else reference.from_e4m3(codes)
    expected[np.isnan(expected).any(1)] = np.nan
    identity = np.eye(64, dtype=wide)
    built = Built(given_product([identity], right), "simt:sm_80", None, tmp_path)
    assert [name for name, _ in built.templates] == ["scaled_mma"]
    np.testing.assert_array_equal(built.run(identity), expected.T)


@pytest.mark.parametrize("target", ["simt", "simt:sm_80"])
def test_a_checkpoints_scales_are_not_rounded(target, tmp_path):
    """Unlike the recipe's, they need not be powers of two."""
    parts = []
    for values, recipe in ((normal(70, 400), "fp8"), (normal(260, 400), "fp8-weights")):
        codes, scales = reference.quantize(values, recipe)
        scales *= np.linspace(1.01, 1.99, scales.size, dtype=F32).reshape(scales.shape)
        wide = reference.dequantize(codes, scales, recipe=recipe).astype(np.float64)
        parts.append(((codes.view(F8E4M3FN), scales, reference.FORMATS[recipe].block), wide))
    (left, wide_left), (right, wide_right) = parts
    built = Built(given_product(left, right), target, None, tmp_path)
    assert built.templates
    assert_is_product(built.run(left[0]), wide_left, wide_right, built.tolerance)


@pytest.mark.parametrize("is_promoted", [True, False])
def test_hoppers_sums_are_promoted_after_every_step(is_promoted, tmp_path, monkeypatch):
    """Positive terms, whose truncation does not cancel. Three tiles leave the sum in one part."""
    if not is_promoted:
        adding = "own[i] = fmaf(partial[i], scale[i / 2 % 2] * of_column, own[i]);"
        faults = {"slice > 0)": "true)", adding: "own[i] = partial[i];"}
        plant(faults, "wgmma_fp8_gemm", tmp_path, monkeypatch)
    weight, x = abs(normal(136, 4096)), abs(activations(8, 4096))
    with ProgramBuilder() as builder:
        matrix = ops.transpose(builder.weight("w", weight), [1, 0])
        program = builder.finish({"y": ops.matmul(builder.input("x", x.shape, F32), matrix)})
    built = Built(program, "simt", "fp8-tensor", tmp_path)
    assert built.variants == {"wgmma_64x64"}
    error = abs(built.run(x) / (rounded(x, "fp8-tensor") @ rounded(weight, "fp8-tensor").T) - 1)
    assert error.max() < HOPPER_SUMS if is_promoted else error.min() > 4 * HOPPER_SUMS


def plant(faults, header, folder, monkeypatch):
    path = shutil.copytree(source.HEADERS, folder / "device") / f"{header}.cuh"
    for right, wrong in faults.items():
        assert path.read_text().count(right) == 1
        path.write_text(path.read_text().replace(right, wrong))
    monkeypatch.setattr(source, "HEADERS", path.parent)


FP8, NVFP4 = ("simt", "fp8", "wgmma_fp8_gemm"), ("simt:sm_120", "nvfp4", "scaled_mma_gemm")
FAULTS = {
    "scales that overtake the products": (
        *FP8,
        "mbarrier_wait(empty + ring.stage, ring.lap ^ 1);",
        "",
    ),
    "a stage that is freed early": (*FP8, "panel == PANELS - 1 &&", "panel == 0 &&"),
    "one scale for both panels": (*FP8, "given + ROWS + panel", "given + ROWS"),
    "scales from the wrong lane": (*NVFP4, "first + part % 2 * 8", "first + part / 2 * 8"),
    "no barrier after the copies": (*NVFP4, "2>();\n      block_barrier();", "2>();"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path, monkeypatch):
    target, recipe, header, right, wrong = FAULTS[fault]
    plant({right: wrong}, header, tmp_path, monkeypatch)
    weight = normal(248, 1120)
    built = Built(layers([weight], 1120), target, recipe, tmp_path)
    with pytest.raises(
        (AssertionError, oarlock_runtime.Error), match=r"not strictly|scaled_matmul"
    ):
        check_layer(built, recipe, weight, activations(300, 1120))


@pytest.mark.parametrize(
    ("recipe", "is_tied", "stored_bytes"),
    [
        ("nvfp4-weights", True, 200 * (160 // 2 + 9) + 4),
        pytest.param("nvfp4-weights", False, 200 * (160 // 2 + 9) + 4, marks=pytest.mark.slow),
        pytest.param("int8-weights", True, 200 * (144 + 4), marks=pytest.mark.slow),
        pytest.param("fp8-weights", True, 200 * 144 + 4 * 4, marks=pytest.mark.slow),
    ],
)
def test_a_table_is_stored_once_and_narrow(recipe, is_tied, stored_bytes, tmp_path):
    table, ids = normal(200, 140), np.array([199, 0, 131, 7, 7])
    with ProgramBuilder() as builder:
        weight = builder.weight("table.weight", table)
        rows = take(weight, builder.input("ids", ids.shape, ids.dtype), 0)
        logits = {"logits": ops.matmul(rows, ops.transpose(weight, [1, 0]))} if is_tied else {}
        program = builder.finish({"rows": rows, **logits})
    built = Built(program, "simt", Recipe(recipe, {"table": recipe}), tmp_path)
    assert sum(array.nbytes for array in built.weights) == stored_bytes
    results, wide = built.run(ids), rounded(table, recipe)
    np.testing.assert_array_equal(results[0] if is_tied else results, wide[ids])
    if is_tied:
        assert_is_product(results[1], wide[ids], wide, F32_SUMS)
