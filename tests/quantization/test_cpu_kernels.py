"""Quantized layers on the CPU, at the edges of blocks and tiles, against the NumPy reference."""

import dataclasses
import re

import numpy as np
import pytest
from mlir.dialects import vector
from quantized_layers import WEIGHT_FORMATS, layers, load, normal, rounded

from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.recipes import SCHEMES, Recipe
from oarlock_compiler.targets.cpu import processor, products
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_dialects import dtypes, ops
from oarlock_dialects.program import ProgramBuilder


def assert_is_layer(actual, x, weight, recipe):
    """Each element within f32's rounding of its own terms."""
    left = x.astype(np.float64) if recipe.endswith("-weights") or not len(x) else rounded(x, recipe)
    right = rounded(weight, WEIGHT_FORMATS.get(recipe, recipe)).T
    assert actual.shape == (len(x), len(weight))
    np.testing.assert_array_less(
        abs(actual - left @ right), 2e-6 * (abs(left) @ abs(right)) + 1e-30
    )


def dot_of_bytes(name, like, operands):
    """As Intel and Arm define them: the first factor of `vpdpbusd` alone is unsigned."""
    sums, left, right = (
        Lanes(vector.bitcast(like.value.type, operand.value), like.dtype, like.width)
        for operand in operands
    )
    for shift in (0, 8, 16, 24):
        first, second = ((word << shift) >> 24 for word in (left, right))
        sums += (first & 0xFF if "vpdpbusd" in name else first) * second
    return sums


def stand_in(name, monkeypatch):
    """Another processor's registers and layouts and a small cache, in this one's instructions."""
    other = processor.PROCESSORS[name]
    chip = dataclasses.replace(
        processor.find_processor(""),
        vector_bytes=other.vector_bytes,
        vector_registers=other.vector_registers,
        l2_bytes=64 << 10,
        dot_intrinsic=other.dot_intrinsic if other.dot_factor != "i16" else None,
        dot_factor=other.dot_factor,
    )
    monkeypatch.setitem(processor.PROCESSORS, "stand-in", chip)
    monkeypatch.setattr(products, "_intrinsic", dot_of_bytes)
    return "cpu:stand-in"


def check_layers(recipe, target, shapes):
    weights = [normal(*dims) for dims in shapes]
    terms = max(weight.shape[1] for weight in weights)
    model, _ = load(layers(weights, terms), recipe, target)
    for rows in (0, 1, 2, 5, 7, 140):
        x = normal(rows, terms)
        outputs = model(x) if len(weights) > 1 else [model(x)]
        for actual, weight in zip(outputs, weights, strict=True):
            assert_is_layer(actual, x[:, : weight.shape[1]], weight, recipe)


@pytest.mark.parametrize("recipe", SCHEMES)
def test_whole_and_partial_blocks(recipe):
    check_layers(recipe, "cpu", [(256, 256), (141, 301), (3, 5), (1, 70)])


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("x86-64-v3+vnni", "int8"),
        ("aarch64+dotprod", "int8"),
        ("aarch64", "int8"),
        ("x86-64-v4", "fp8"),
        ("aarch64", "nvfp4-weights"),
    ],
)
def test_other_processors_layouts_and_a_sum_cut_for_the_cache(name, recipe, monkeypatch):
    check_layers(recipe, stand_in(name, monkeypatch), [(141, 1003)])


def test_integer_sums_do_not_saturate():
    weight = np.float32([[1], [-1]]).repeat(16, 0).repeat(4096, 1)
    model, _ = load(layers([weight], 4096), "int8")
    for rows in (1, 6):
        x = -np.ones((rows, 4096), np.float32)
        assert_is_layer(model(x), x, weight, "int8")


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("x86-64-v3", r"vpmaddwd\s.*%ymm"),
        ("x86-64-v3+vnni", r"vpdpbusd\s.*%ymm"),
        ("x86-64-v4", r"vpmaddwd\s.*%zmm"),
        ("x86-64-v4+vnni", r"vpdpbusd\s.*%zmm"),
        ("aarch64+dotprod", r"sdot\s+v\d+\.4s"),
    ],
)
def test_int8_uses_the_dot_product_instructions(name, instruction):
    program = layers([normal(64, 64)], 64)
    text = pipeline.emit(program, f"cpu:{name}", "assembly", precision="int8")
    assert len(re.findall(instruction, text)) >= 12


@pytest.mark.parametrize(
    ("recipe", "code_bytes", "scale_bytes"),
    [
        ("fp8", 1, 4 * 2 * 3),
        ("fp8-tensor", 1, 4),
        ("mxfp8", 1, 256 * 12),
        ("nvfp4", 0.5, 256 * 24 + 4),
        ("int8", 1, 4 * 256),
    ],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_is_stored_once_and_narrow(recipe, code_bytes, scale_bytes, is_tied):
    table, x, ids = normal(256, 384), normal(3, 384), np.array([255, 0, 130])
    with ProgramBuilder() as builder:
        stored = builder.weight("table.weight", table)
        positions = ops.broadcast(builder.input("ids", [3], dtypes.I64), [3, 384], [0])
        outputs = {"output0": ops.gather(stored, [positions, 1])}
        rows = builder.input("x", x.shape, dtypes.F32)
        outputs["output1"] = ops.matmul(rows, ops.transpose(stored, [1, 0])) if is_tied else rows
        program = builder.finish(outputs)
    model, weight_bytes = load(program, Recipe("f32", {"table": recipe}))
    embedded, logits = model(ids, x)
    expected = rounded(table, WEIGHT_FORMATS.get(recipe, recipe))[ids]
    np.testing.assert_array_equal(embedded, expected)
    if is_tied:
        assert_is_layer(logits, x, table, recipe)
    # Room for VNNI's sums of columns.
    assert (
        0 <= weight_bytes - (table.size * code_bytes + scale_bytes) <= 4 * 256 * (recipe == "int8")
    )
