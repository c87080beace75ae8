"""The GPU's kernels that quantize what they compute, and the machine code of every recipe."""

import re

import cubins
import numpy as np
import pytest
from quantized_layers import normal, rounded

import oarlock
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.recipes import Recipe
from oarlock_compiler.targets.cuda.target import SimtTarget
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu


@pytest.mark.parametrize(
    "gpu", ["sm_80", *(pytest.param(x, marks=pytest.mark.slow) for x in ("warp64", "no shuffles"))]
)
@pytest.mark.parametrize(
    ("recipe", "shape"),
    # Teams of more than a warp, of one, and of less. The last turn and the last block are partial.
    [
        ("fp8", (7, 1160)),
        pytest.param("mxfp8", (11, 200), marks=pytest.mark.slow),
        pytest.param("mxfp8", (37, 70), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_rows_and_their_blocks_are_reduced_in_one_kernel(gpu, recipe, shape, tmp_path, monkeypatch):
    if gpu == "no shuffles":
        monkeypatch.setattr(SimtTarget, "lowering", lambda _: LowerToGpu(shuffles=0))
    x, identity = normal(*shape), np.eye(shape[1], dtype=np.float32)

    def model(x):
        # The greatest magnitude does not depend on the order in which threads find it.
        return x / oarlock.max(abs(x), axis=-1, keepdims=True) @ identity

    target = "simt" if gpu == "no shuffles" else f"simt:{gpu}"
    kernels = pipeline.emit(trace(model, [x], {}, None), target, "kernels", precision=recipe)
    assert kernels.partition("func.func @forward")[2].count("oar.launch") == 2
    oarlock.compile(model, (x,), target=target, precision=recipe).save(tmp_path / "model.oar")
    expected = rounded(x / abs(x).max(-1, keepdims=True), recipe)
    np.testing.assert_array_equal(oarlock.load(tmp_path / "model.oar")(x), expected)


@pytest.mark.parametrize(("recipe", "shuffles"), [("fp8", 5 + 4), ("mxfp8", 5 + 2), ("int8", 10)])
def test_a_norm_is_quantized_in_whole_vectors_and_shuffles(recipe, shuffles):
    weight = normal(64, 256)
    program = trace(lambda x: oarlock.rms_norm(x) @ weight.T, [normal(9, 256)], {}, None)
    kernels = pipeline.emit(program, "cuda:sm_90", "source", precision=recipe).split("OAR_KERNEL(")
    (text,) = (kernel for kernel in kernels if "sqrtf(" in kernel.partition("\n}\n")[0])
    assert (text.count("store_vector("), text.count("shuffle_xor(")) == (1, shuffles)
    assert re.search(r"u8 v\d+\[8\]", text)
    assert not re.search(r"\b(load|block_barrier)\(", text)


def build(architecture, recipe, wide, instruction, in_ci=False):
    name, marks = f"{architecture}-{recipe}-{wide}", [] if in_ci else [pytest.mark.slow]
    return pytest.param(architecture, Recipe(recipe, wide=wide), instruction, id=name, marks=marks)


@pytest.mark.parametrize(
    ("architecture", "precision", "instruction"),
    [
        build("sm_90", "fp8", "bf16", r"QGMMA.64x\d+x32.F32.E4M3.E4M3", in_ci=True),
        build("sm_90", "fp8-tensor", "f32", r"QGMMA.64x\d+x32.F32.E4M3.E4M3"),
        build("sm_90", "int8", "bf16", r"IGMMA.64x\d+x32.S8.S8"),
        build("sm_90", "mxfp8", "bf16", "HMMA.16816.F32.BF16"),
        build("sm_90", "nvfp4", "bf16", "HMMA.16816.F32.BF16"),
        build("sm_90", "fp8-weights", "bf16", "HMMA.16816.F32.BF16"),
        build("sm_90", "int8-weights", "tf32", "HMMA.1688.F32.TF32"),
        build("sm_80", "fp8", "bf16", "HMMA.16816.F32.BF16"),
        build("sm_80", "int8", "f32", "IMMA.16832.S8.S8"),
        build("sm_80", "nvfp4-weights", "f16", "HMMA.16816.F32 "),
        build("sm_100", "fp8", "bf16", "HMMA.16816.F32.BF16"),
        build("sm_120", "fp8", "bf16", "QMMA.16832.F32.E4M3.E4M3"),
        build("sm_120", "int8", "bf16", "IMMA.16832.S8.S8"),
        build("sm_120", "mxfp8", "bf16", "QMMA.SF.16832.F32.E4M3.E4M3.E8"),
        build("sm_120", "nvfp4", "bf16", "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X", in_ci=True),
    ],
)
def test_machine_code(architecture, precision, instruction, tmp_path):
    """With 64-bit offsets and a long epilogue, which need the most registers."""
    weight, bias = normal(512, 2048), np.ones(512, np.float32)
    dynamic = [{0: oarlock.Dim("batch", max=4096), 1: oarlock.Dim("length", max=4096)}]
    example = np.zeros((2, 4, 2048), np.float32)
    program = trace(lambda x: oarlock.gelu(x @ weight.T + bias), [example], {}, dynamic)
    target = f"cuda:{architecture}"
    pipeline.compile_program(program, target, precision=precision, dump_dir=tmp_path)
    kernels = cubins.disassemble(tmp_path / "kernels.cubin")
    assert not cubins.faults((tmp_path / "ptxas.log").read_text(), kernels)
    tiled = {symbol: sass for symbol, sass in kernels.items() if cubins.tier_of(symbol)}
    assert len(tiled) >= 2
    for symbol, sass in tiled.items():
        assert re.search(instruction, sass), symbol
        assert "wgmma" in symbol or "LDGSTS.E.BYPASS.128" in sass, symbol
    if precision.name == "fp8" and architecture == "sm_90":
        assert any("F2FP.SATFINITE.E4M3" in sass for sass in kernels.values())
        (widest,) = (sass for symbol, sass in tiled.items() if symbol.endswith("128x256"))
        # Each panel's four products run back to back, and its 64 sums are then added.
        panel = r"(QGMMA ){4}DEPBAR.LE gsb0 (FFMA ){64}"
        order = " ".join(re.findall(r"QGMMA|DEPBAR.LE gsb0|FFMA", widest))
        assert re.search(panel * 2, order)
