"""The C runner, as installed."""

import resource
import signal
import subprocess
import sysconfig
import zipfile
from dataclasses import replace
from pathlib import Path

import hand_built
import ml_dtypes
import numpy as np
import pytest
from hand_built import BIAS

from oarlock_compiler.artifact.plan import Weight

OAR_RUN = Path(sysconfig.get_path("scripts"), "oar-run")
X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def run(tmp_path):
    def oar_run(*arguments, **options):
        command = [OAR_RUN, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    return oar_run


@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X[:0]], ids=["c", "fortran", "empty"])
def test_arrays_go_in_and_out_by_name(run, save, tmp_path, monkeypatch, x, zip64):
    with monkeypatch.context() as patch:
        if zip64:
            patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        np.savez(tmp_path / "in.npz", shift=2 * x, x=x)
    result = run(save(hand_built.affine()), "--inputs", "in.npz", "--outputs", "out.npz")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    with np.load(tmp_path / "out.npz") as outputs:
        assert outputs.files == ["y"]
        np.testing.assert_array_equal(outputs["y"], 2 * (3 * x + BIAS), strict=True)


@pytest.mark.parametrize(
    ("name", "values", "printed"),
    [
        ("bool", [True, False], "[2] true false"),
        ("int8", -5, "[] -5"),
        ("uint64", [2**64 - 1], "[1] 18446744073709551615"),
        ("int32", [range(-3, 4)], "[1, 7] -3 -2 -1 0 1 2 ..."),
        ("float16", [-1.5, 2**-24, np.inf, np.nan], "[4] -1.5 5.96046e-08 inf nan"),
        ("bfloat16", [0.375, -np.inf], "[2] 0.375 -inf"),
        ("float32", [0.1, 1e-40], "[2] 0.1 9.99995e-41"),
        ("float64", [1e300], "[1] 1e+300"),
        ("float8_e4m3fn", [448, np.nan], "[2] 448 nan"),
        ("float8_e5m2", [-57344, np.inf], "[2] -57344 inf"),
        ("float8_e8m0fnu", [0.25, 2**20, np.nan], "[3] 0.25 1.04858e+06 nan"),
        ("float4_e2m1fn", [0.5, -6, 3], "[3] 0.5 -6 3"),
    ],
)
def test_dtypes_are_read_printed_and_written(run, save, tmp_path, name, values, printed):
    x = np.array(values, getattr(ml_dtypes, name, name))
    np.savez(tmp_path / "in.npz", x=x)
    command = [save(hand_built.identity(x.dtype, x.shape)), "--inputs", "in.npz"]
    assert run(*command).stdout == f"y: {name}{printed}\n"
    run(*command, "--outputs", "out.npz")
    with np.load(tmp_path / "out.npz") as outputs:
        assert (outputs["y"].shape, outputs["y"].tobytes()) == (x.shape, x.tobytes())


def test_repeat_runs_in_one_context(run, save, tmp_path):
    np.savez(tmp_path / "in.npz", ids=np.array([1, 1, 1]))
    result = run(save(hand_built.accumulator()), "--inputs=in.npz", "--repeat=4", "--threads=2")
    timing, summary = result.stdout.splitlines()
    assert timing.startswith("4 calls: median ")
    assert summary == "total: float32[3] 16 26 36"


def test_a_written_input_leaves_its_file_alone(run, save, tmp_path):
    np.savez(tmp_path / "in.npz", a=X[:, :2], b=X[:, :2])
    before = (tmp_path / "in.npz").read_bytes()
    run(save(hand_built.add_in_place()), "--inputs", "in.npz", "--outputs", "out.npz", check=True)
    assert (tmp_path / "in.npz").read_bytes() == before
    with np.load(tmp_path / "out.npz") as outputs:
        assert outputs.files == []


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "in.npz: No such file"),
        (lambda path: path.write_text("text"), "not an .npz file"),
        (lambda path: np.savez_compressed(path, x=X), "compressed; write it with numpy.savez"),
        (lambda path: np.savez(path, X), "no input 'arr_0'; its inputs are: x, shift"),
        (lambda path: np.savez(path, shift=X), "input 'x' is missing"),
        (lambda path: np.savez(path, x=X.astype(float)), "input 'x' has dtype float64"),
        (lambda path: np.savez(path, x=X.astype(">f4")), "input 'x' has dtype >f4"),
        (lambda path: np.savez(path, x=X.astype(object)), "input 'x' has dtype |O"),
        (lambda path: np.savez(path, x=X.T), "input 'x' has size 4 on axis 1"),
    ],
)
def test_wrong_inputs_are_refused(run, save, tmp_path, write, message):
    write(tmp_path / "in.npz")
    result = run(save(hand_built.affine()), "--inputs", "in.npz", "--outputs", "out.npz")
    assert result.returncode == 1 and message in result.stderr
    assert not (tmp_path / "out.npz").exists()


def test_other_refusals(run, save):
    constant = save(hand_built.identity(np.dtype(np.int8), (1,), default=1))
    for arguments, message in [
        (["absent.oar"], "cannot load absent.oar"),
        ([save(hand_built.affine())], "input 'x' is missing; pass it with --inputs"),
        ([constant, "--outputs", "absent/out.npz"], "cannot write absent/out.npz"),
        ([constant, "--outputs", "."], "not a regular file"),
    ]:
        result = run(*arguments)
        assert result.returncode == 1 and message in result.stderr


def test_a_failed_write_keeps_the_old_outputs(run, save, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    model = save(hand_built.identity(np.dtype(np.int8), (1_000_000,), default=1))
    (tmp_path / "out.npz").write_text("old")
    result = run(model, "--outputs", "out.npz", preexec_fn=limit_file_size)
    assert result.returncode == 1 and "File too large" in result.stderr
    assert (tmp_path / "out.npz").read_text() == "old"
    assert set(tmp_path.iterdir()) == {model, tmp_path / "out.npz"}


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["a", "b"],
        ["a", "--fast"],
        ["a", "--inputs"],
        ["a", "--threads=0"],
        ["a", "--repeat=x"],
        ["a", "--thread", "1"],
        ["--in=b", "a"],
        ["--he"],
    ],
)
def test_wrong_usage(run, arguments):
    result = run(*arguments)
    assert result.returncode == 2 and "usage: oar-run" in result.stderr


def test_help(run):
    result = run("--help")
    assert result.returncode == 0 and "--threads N" in result.stdout


def test_weights_are_mapped_and_not_copied(run, save):
    def limit_private_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (16 << 20, 16 << 20))

    contents = hand_built.identity(np.dtype(np.int8), (1,), default=1)
    model = save(replace(contents, weights=[Weight("large", np.zeros(32 << 20, np.uint8), {})]))
    assert run(model, preexec_fn=limit_private_memory).stdout == "y: int8[1] 1\n"
