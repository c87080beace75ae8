"""Builds kernels for each GPU, and reads the machine code, since nothing here can run it."""

import re
import shutil
import subprocess

import cubins
import numpy as np
import pytest
from workloads import MODELS

import oarlock
from oarlock.cli.main import main
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.cuda import source
from oarlock_dialects.dtypes import BF16, F16, F32


def inspect(folder):
    kernels = cubins.disassemble(folder / "kernels.cubin")
    return kernels, cubins.faults((folder / "ptxas.log").read_text(), kernels)


def build(program, architecture, folder, precision=None):
    pipeline.compile_program(program, f"cuda:{architecture}", precision=precision, dump_dir=folder)
    return inspect(folder)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(name, marks=() if name == "minilm" else pytest.mark.all_models)
        for name in MODELS
    ],
)
def test_benchmark_model_for_sm_90(model, tmp_path):
    options = ["--target", "cuda:sm_90", "--precision", "bf16", "--no-weights"]
    paths = ["--dump-dir", str(tmp_path), "-o", str(tmp_path / "model.oar")]
    assert main(["compile", MODELS[model], *options, *paths]) == 0
    kernels, faults = inspect(tmp_path)
    assert not faults
    assert "wgmma" in set(map(cubins.tier_of, kernels)) <= {"wgmma", "mma", None}
    attending = {cubins.tier_of(symbol) for symbol in kernels if symbol.startswith("flash")}
    assert "resnet" in model or "wgmma" in attending


def sample(dtype):
    """A convolution, an MLP with a residual, a norm and attention, at any batch."""
    weights = {"conv": (64, 32, 3, 3), "up": (256, 64), "down": (256, 64)}
    conv, up, down = (np.ones(shape, dtype) for shape in weights.values())

    def model(image):
        x = oarlock.relu(oarlock.conv(image, conv, padding=1))
        x = x.transpose([0, 2, 3, 1]).reshape(-1, 64, 64)
        x = oarlock.layer_norm(x + oarlock.gelu(x @ up.T) @ down)
        return oarlock.attention(x, x, x, causal=True)

    return trace(model, [np.zeros((2, 32, 8, 8), dtype)], {}, [{0: oarlock.Dim("batch")}])


@pytest.mark.parametrize(
    ("architecture", "dtype", "precision", "tiers"),
    [
        ("sm_80", BF16, None, {"mma"}),
        ("sm_80", F32, "tf32", {"mma", "simt"}),
        ("sm_90", F32, "tf32", {"mma", "wgmma", "simt"}),
        ("sm_90", F32, None, {"simt"}),
        ("sm_100", F16, None, {"mma"}),
        ("sm_120", BF16, None, {"mma"}),
    ],
    ids=lambda value: "+".join(sorted(value)) if isinstance(value, set) else str(value),
)
def test_sample(architecture, dtype, precision, tiers, tmp_path):
    kernels, faults = build(sample(dtype), architecture, tmp_path, precision)
    assert not faults
    assert set(map(cubins.tier_of, kernels)) == {*tiers, None}
    assert "mma" not in tiers or any("LDGSTS.E.BYPASS.128" in sass for sass in kernels.values())
    norms = [sass for symbol, sass in kernels.items() if symbol.startswith("reduce")]
    wanted = (r"LDG\S*\.128", r"STG\S*\.128", "SHFL")
    assert any(all(re.search(name, sass) for name in wanted) for sass in norms)


def documents(head):
    """Its mask reads memory and its offsets have 64 bits, so it needs the most registers."""

    def model(q, k, v, ids):
        return oarlock.attention(q, k, v, ids[:, None] == ids, causal=True)

    batch, length = oarlock.Dim("batch"), oarlock.Dim("length", min=5)
    inputs = [*(np.zeros((2, heads, 9, head), BF16) for heads in (8, 2, 2)), np.arange(9)]
    return trace(model, inputs, {}, [*[{0: batch, 2: length}] * 3, {0: length}])


@pytest.mark.parametrize("head", [64, 128, 256])
@pytest.mark.parametrize(("architecture", "tier"), [("sm_80", "mma"), ("sm_90", "wgmma")])
def test_attention(architecture, tier, head, tmp_path):
    kernels, faults = build(documents(head), architecture, tmp_path)
    assert not faults
    (sass,) = (sass for symbol, sass in kernels.items() if cubins.tier_of(symbol) == tier)
    assert "MUFU.EX2" in sass
    if tier == "mma":
        assert "LDGSTS.E.BYPASS.128" in sass
        return
    # The weights come from registers.
    assert re.search(rf"HGMMA.64x{head}x16.F32.BF16 R\d+, R\d+, gdesc", sass)
    if head < 256:
        # All 64 of a thread's exponentials run while the second product does.
        overlapped = re.search(r"(?s)DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", sass)[1]
        assert overlapped.count("MUFU.EX2") >= 64


def large_product():
    return trace(lambda a, b: a @ b, [np.zeros((4096, 4096), BF16)] * 2, {}, None)


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("wgmma_wait<0>();", "", "C75"),
        ("claim_registers<224>", "release_registers<136>", "C7507"),
        # Registers have no addresses, so this puts the sums on the stack.
        ("      u32 previous = 0;", "u32 previous = sums[item % 99] = 1;", "spills"),
        ("wgmma<F, A, B>(", "if (false) wgmma<F, A, B>(", "lacks .*GMMA"),
    ],
)
def test_a_bad_build_is_noticed(right, wrong, fault, tmp_path, monkeypatch):
    header = shutil.copytree(source.HEADERS, tmp_path / "device") / "wgmma_gemm.cuh"
    assert right in header.read_text()
    header.write_text(header.read_text().replace(right, wrong))
    monkeypatch.setattr(source, "HEADERS", header.parent)
    _, faults = build(large_product(), "sm_90", tmp_path)
    assert re.search(fault, "\n".join(faults))


def test_nvcc_accepts_the_source_with_the_command_that_it_gives(tmp_path):
    text = pipeline.emit(sample(BF16), "cuda:sm_90", "source")
    (tmp_path / "kernels.cu").write_text(text)
    program, *flags = text.splitlines()[1].removeprefix("// ").split()
    command = [cubins.TOOLS / program, *flags, "--Werror=all-warnings", "kernels.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(cubins.disassemble(tmp_path / "kernels.cubin")) == text.count("\nOAR_KERNEL(")


def test_a_softmax_reads_its_row_and_takes_each_exponential_once(tmp_path):
    program = trace(lambda x: oarlock.softmax(x), [np.zeros((4096, 4096), BF16)], {}, None)
    kernels, faults = build(program, "sm_90", tmp_path)
    (sass,) = kernels.values()
    assert not faults
    assert [sass.count(name) for name in ("LDG", "STG", "MUFU.EX2")] == [2, 2, 16]
