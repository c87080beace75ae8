"""The reference, and Oarlock with it, against ml_dtypes and torchao."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import reference
from hard_values import around_ties, assert_same_bits, matrices

import oarlock

# torchao takes no partial block.
MATRICES = {name: np.ascontiguousarray(x[:, :256]) for name, x in matrices().items()}
ORDINARY = ["normal", "e4m3 ties", "e4m3 ties, scaled", "an outlier"]
SPECIAL = ["zeros", "zero blocks", "largest", "nan", "inf"]


@pytest.mark.parametrize(
    ("dtype", "table", "encode", "decode"),
    [
        (ml_dtypes.float8_e4m3fn, reference.E4M3, reference.to_e4m3, reference.from_e4m3),
        (ml_dtypes.float4_e2m1fn, reference.E2M1, reference.to_e2m1, reference.from_e2m1),
    ],
    ids=["e4m3", "e2m1"],
)
def test_the_references_casts_are_those_of_ml_dtypes(dtype, table, encode, decode):
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8)
    assert_same_bits(codes.view(dtype).astype(np.float32), decode(codes), "codes")
    x = np.concatenate([around_ties(table), MATRICES["finite bits"].ravel()])
    x = np.append(x, np.float32([465, np.inf, -np.inf]))
    assert_same_bits(np.clip(x, -table[-1], table[-1]).astype(dtype), encode(x), "values")


def test_the_references_shared_exponents_are_those_of_ml_dtypes():
    codes = np.arange(256, dtype=np.uint8)
    values = codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    assert_same_bits(values, reference.from_e8m0(codes), "codes")


def test_codes_and_scales_are_torchaos(tmp_path):
    """One test, so that one worker waits for torchao's process."""
    large = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    cases = {"fp8-tensor": ORDINARY, "fp8": ORDINARY, "mxfp8": ORDINARY + SPECIAL}
    inputs = {f"{recipe}:{name}": MATRICES[name] for recipe in cases for name in cases[recipe]}
    theirs = from_torchao(inputs | {"nvfp4:large": large}, tmp_path)
    for case, x in inputs.items():
        for part, ours in enumerate(oarlock.quantize(x, case.partition(":")[0])):
            assert_same_bits(ours, theirs[f"{case}:{part}"].reshape(ours.shape), f"{case}:{part}")

    # Its arithmetic for NVFP4 is in another order, which moves a rare code by one step.
    codes, scales, tensor_scale = oarlock.quantize(large, "nvfp4")
    their_codes, their_scales, their_scale = (theirs[f"nvfp4:large:{part}"] for part in range(3))
    np.testing.assert_allclose(tensor_scale, their_scale, rtol=2**-22)
    scale_steps = scales.view(np.uint8) - their_scales.astype(int)
    code_steps = (codes.view(np.uint8) - their_codes.astype(int))[scale_steps.repeat(16, 1) == 0]
    for steps in (scale_steps, code_steps):
        assert abs(steps).max() <= 1 and np.count_nonzero(steps) <= 5e-4 * steps.size


def from_torchao(inputs, folder):
    np.savez(folder / "in.npz", **inputs)
    script = Path(__file__).with_name("torchao_oracle.py")
    done = subprocess.run(
        [sys.executable, script, folder / "in.npz", folder / "out.npz"],
        env=os.environ | {"PYTHONPATH": str(Path(sys.prefix, "oracles"))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{done.stderr[-4000:]}\nHas `make setup` installed the oracles?"
    with np.load(folder / "out.npz") as results:
        return dict(results)
