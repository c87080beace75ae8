"""What is particular to the GPU's kernels for attention's gradients."""

import shutil

import cubins
import numpy as np
import pytest
from autograd_attention import assert_all_close, expected_of, masked, problem, with_gradients
from dense_attention import compiled

import oarlock
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.cuda import source
from oarlock_dialects.dtypes import BF16

FAULTS = {
    "no barrier between the stages": ("block_barrier(); // One stage has come", "//"),
    "no wait for the copies": ("copy_async_wait<0>();", ""),
    "the wrong stage's queries": ("(stage * TILE + line + column)", "(line + column)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_planted_fault_is_caught(fault, tmp_path, monkeypatch):
    def check():
        inputs = problem(200, 200, 128, dtype=BF16)
        function = with_gradients(lambda *xs: oarlock.attention(*xs, causal=True))
        found = compiled(function, inputs, "simt")[0](*inputs)
        assert_all_close(found, expected_of(masked(np.tri(200, dtype=bool)), *inputs))

    if fault is None:
        check()
        return
    header = shutil.copytree(source.HEADERS, tmp_path / "device") / "mma_flash_gradient.cuh"
    assert header.read_text().count(FAULTS[fault][0]) == 1
    header.write_text(header.read_text().replace(*FAULTS[fault]))
    monkeypatch.setattr(source, "HEADERS", header.parent)
    with pytest.raises((AssertionError, oarlock.Error), match=r"[Mm]ismatch|kernel flash_grad"):
        check()


def documents(head, has_dropout):
    """Its mask reads memory and its offsets have 64 bits, so it needs the most registers."""

    def attend(q, k, v, ids):
        visible = ids[:, None] == ids
        if not has_dropout:
            return oarlock.attention(q, k, v, visible, causal=True)
        weights = oarlock.softmax(
            oarlock.where(visible, q @ k.transpose([0, 1, 3, 2]), -np.inf), -1
        )
        return oarlock.where(oarlock.rand(weights.shape) > 0.1, weights * (1 / 0.9), 0) @ v

    batch, length = oarlock.Dim("batch"), oarlock.Dim("length", min=5)
    inputs = [
        *problem(9, 9, head, heads=(8, 8 if has_dropout else 2), batch=2, dtype=BF16),
        np.arange(9),
    ]
    return trace(with_gradients(attend), inputs, {}, [*[{0: batch, 2: length}] * 4, {0: length}])


@pytest.mark.parametrize(
    ("architecture", "head", "has_dropout"),
    [
        pytest.param(*case, marks=() if case == ("sm_90", 128, False) else pytest.mark.slow)
        for case in [
            *(
                (chip, head, drops)
                for chip in ("sm_80", "sm_90")
                for head in (64, 128)
                for drops in (False, True)
            ),
            ("sm_90", 256, False),
            ("sm_100", 128, False),
            ("sm_120", 128, False),
        ]
    ],
)
def test_the_machine_code_uses_tensor_cores_and_does_not_spill(
    architecture, head, has_dropout, tmp_path
):
    pipeline.compile_program(
        documents(head, has_dropout), f"cuda:{architecture}", dump_dir=tmp_path
    )
    kernels = cubins.disassemble(tmp_path / "kernels.cubin")
    assert not cubins.faults((tmp_path / "ptxas.log").read_text(), kernels)
    sweeps = {symbol: sass for symbol, sass in kernels.items() if "flash_gradient" in symbol}
    assert list(map(cubins.tier_of, sweeps)) == ["mma"] * (2 if head < 256 else 3)
    for sass in sweeps.values():
        assert "MUFU.EX2" in sass and "LDGSTS.E.BYPASS.128" in sass and "RED." not in sass
