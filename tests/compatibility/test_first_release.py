"""What the first release has stored, and what was written against it, must work for ever."""

import base64
import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import hand_built
import numpy as np
import pytest
import safetensors.numpy
from first_release import source

import oarlock
import oarlock_runtime
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_runtime._sections import read_sections

FOLDER = Path(source.__file__).parent
MODEL, STEP, RUN = FOLDER / "model.oar", FOLDER / "step.oar", FOLDER / "run"
STORED = [MODEL, STEP, *sorted(RUN.glob("*/*"))]
IDS, SCALE = np.array([10, 0, 3, 3, 7, 1, 9]), np.linspace(-1, 2, 8, dtype=np.float32)


def runs_stored_code(test):
    needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is x86-64 code")
    return pytest.mark.hardware(needs_x86(test))


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (np.float32, wanted.shape)
        np.testing.assert_allclose(actual[name], wanted, rtol=1e-5, atol=2e-6, err_msg=name)


def classified(ids, head=source.HEAD):
    hidden = source.TABLE[ids].astype(np.float64) * SCALE
    return {"hidden": hidden, "scores": hidden @ head + source.BIAS}


def trained(steps):
    """The loss before each step of AdamW, and the parameters after the last."""
    weights = {"SLOPE": source.SLOPE.astype(np.float64), "OFFSET": source.OFFSET.astype(np.float64)}
    means, squares, losses = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0), []
    for count in range(1, steps + 1):
        x, y = source.batch(count - 1).values()
        hidden = np.tanh(x.astype(np.float64) @ source.FROZEN)
        error = hidden @ weights["SLOPE"] + weights["OFFSET"] - y
        losses.append(np.mean(error**2))
        slope = 2 * error / error.size
        for name, gradient in {"SLOPE": hidden.T @ slope, "OFFSET": slope.sum(0)}.items():
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
            size = np.sqrt(squares[name] / (1 - 0.999**count)) + 1e-8
            update = means[name] / (1 - 0.9**count) / size + 0.01 * weights[name]
            weights[name] = weights[name] - source.RATE * update
    return losses, weights


def assert_weights(actual, expected):
    assert_close(dict(sorted(actual.items())), dict(sorted(expected.items())))


def assert_resumes(step):
    step.learning_rate = 1
    assert step.load_state(RUN) == source.SAVED_STEPS
    assert step.learning_rate == source.RATE
    assert_weights(step.state_dict(), trained(source.SAVED_STEPS)[1])
    # These depend on the optimizer's moments and its count of steps.
    losses, weights = trained(6)
    actual = [step(**source.batch(number)) for number in range(source.SAVED_STEPS, 6)]
    np.testing.assert_allclose(actual, losses[source.SAVED_STEPS :], rtol=1e-5)
    assert_weights(step.state_dict(), weights)


def test_the_files_never_change():
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in STORED)).hexdigest()
    assert digest == "bf15dcd3e79697374a938c93c178f913e842b8b63ee82b20773a2797b7905d63", (
        "Users have files like these. Restore them from git, and mend the code that reads them."
    )


def test_the_files_hold_no_path():
    archive = zipfile.ZipFile(io.BytesIO(read_sections(MODEL)["inspection"]))
    texts = [*map(archive.read, archive.namelist()), *(path.read_bytes() for path in STORED)]
    assert {name for text in texts for name in re.findall(rb"[\w/.-]*\.py\b", text)} == {
        b"source.py"
    }


@runs_stored_code
@pytest.mark.parametrize("count", [1, 2, len(IDS)])
def test_the_model_runs_in_python(count):
    model = oarlock_runtime.load(MODEL)
    assert model.inputs == (("ids", "int64", ("batch",), False), ("scale", "float32", (8,), False))
    assert_close(model(IDS[:count], scale=SCALE), classified(IDS[:count]))
    with pytest.raises(oarlock.Error, match=r"11.*source\.py"):
        model(np.array([11]), SCALE)


@runs_stored_code
def test_the_model_runs_in_oar_run(oar_run):
    np.savez("in.npz", ids=IDS, scale=SCALE)
    assert oar_run(MODEL, "--inputs", "in.npz", "--outputs", "out.npz").returncode == 0
    assert_close(np.load("out.npz"), classified(IDS))


@runs_stored_code
def test_the_model_binds_other_weights():
    head = source.wave(8, 5, phase=7)
    weights = {"TABLE": source.TABLE, "HEAD": head, "BIAS": source.BIAS}
    safetensors.numpy.save_file(weights, "other.safetensors")
    model = oarlock.load(MODEL, weights="other.safetensors")
    assert_close(model(IDS, SCALE), classified(IDS, head))


@pytest.mark.parametrize(
    ("path", "options", "shown"),
    [
        (MODEL, [], "cpu:x86-64-v3"),
        (STEP, [], "cpu:x86-64-v3"),
        (MODEL, ["--stage", "graph"], "oar.matmul"),
        (MODEL, ["--stage", "assembly"], "vfmadd"),
        (MODEL, ["--diff", "pack-weights"], "oar.materialize"),
        (MODEL, ["--remarks"], "remark"),
    ],
)
def test_inspect_shows_them_on_any_processor(oarlock_command, path, options, shown):
    status, printed, errors = oarlock_command("inspect", path, *options)
    assert (status, errors) == (0, "") and shown in printed


def test_inspect_gives_the_summary_and_the_page(oarlock_command):
    summary = json.loads(oarlock_command("inspect", MODEL, "--json")[1])
    assert summary["format_version"] == 1
    assert summary["outputs"][1] == {"name": "scores", "dtype": "float32", "shape": ["batch", 5]}
    assert oarlock_command("inspect", MODEL, "--html", "page.html")[0] == 0
    (data,) = re.findall(r'type="application/gzip">(.*?)<', Path("page.html").read_text())
    assert b"ok.take(TABLE, ids, axis=0)" in gzip.decompress(base64.b64decode(data))


def test_the_source_still_compiles():
    source.compile_model("cpu").save("model.oar")
    assert_close(oarlock.load("model.oar")(IDS, SCALE), classified(IDS))


def test_a_newly_compiled_step_resumes_from_the_checkpoint():
    source.compile_step("cpu").save("step.oar")
    assert_resumes(oarlock.load("step.oar"))


@runs_stored_code
def test_the_stored_step_resumes_from_the_checkpoint():
    assert_resumes(oarlock.load(STEP))


@runs_stored_code
def test_the_stored_step_runs_in_oar_run(oar_run):
    np.savez("in.npz", **source.batch(0))
    assert oar_run(STEP, "--inputs", "in.npz", "--outputs", "out.npz").returncode == 0
    np.testing.assert_allclose(np.load("out.npz")["loss"], trained(1)[0][0], rtol=1e-5)


@runs_stored_code
def test_train_adds_to_the_stored_run(oarlock_command):
    shutil.copytree(RUN, "run")
    data = {name: np.stack([source.batch(number)[name] for number in range(5)]) for name in "xy"}
    safetensors.numpy.save_file(data, "data.safetensors")
    options = ["--data", "data.safetensors", "--steps", 5, "--checkpoint", "run"]
    assert oarlock_command("train", STEP, *options, "--export", "end.safetensors")[0] == 0
    assert sorted(path.name[-6:] for path in Path("run").iterdir()) == ["step-3", "step-5"]
    expected = trained(5)[1] | {"FROZEN": source.FROZEN}
    assert_weights(safetensors.numpy.load_file("end.safetensors"), expected)


def test_the_checkpoint_is_exported_on_any_processor(oarlock_command):
    assert (
        oarlock_command("checkpoint", "convert", RUN, "end.safetensors", "--export", STEP)[0] == 0
    )
    expected = trained(source.SAVED_STEPS)[1] | {"FROZEN": source.FROZEN}
    assert_weights(safetensors.numpy.load_file("end.safetensors"), expected)


def test_the_library_takes_structs_of_the_first_sizes():
    prefix, program = oarlock_runtime.get_prefix(), Path(__file__).with_name("first_sizes.c")
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-loarlock"]
    subprocess.run(["cc", program, *flags, "-o", "program"], check=True)
    write_artifact(hand_built.affine(), "affine.oar")
    result = subprocess.run(["./program", "affine.oar"], capture_output=True, text=True)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "24 46 68 in 3 launches\n")
