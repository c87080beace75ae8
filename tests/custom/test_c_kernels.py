import dataclasses
import json
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from compiled import assert_close, loaded
from custom_declarations import (
    EXAMPLE,
    ROWS,
    SGEMM,
    bias_relu,
    calls,
    kernel,
    library,
    normal,
    root,
)

import oarlock
from oarlock.cli.main import main
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.cpu.target import CpuTarget
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import Program

UP, BIAS, DOWN = normal(12, 6, seed=1), normal(12, seed=2), normal(12, 5, seed=3)


def mlp(x):
    return oarlock.relu(x @ UP.T + BIAS) @ DOWN


def mlp_in_numpy(x):
    return np.maximum(x @ UP.T + BIAS, 0) @ DOWN


def test_the_example_runs(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert "oar.matmul is cblas_sgemm of libopenblas.so.0" in capsys.readouterr().out


def test_an_op_and_a_pattern_run_at_every_size():
    artifact = oarlock.compile(
        mlp, (normal(4, 6),), dynamic_shapes=ROWS, kernels=[SGEMM, bias_relu()]
    )
    summary, model = artifact.summary(), loaded(artifact)
    # The transposed weight is stored so, and is not copied in each call.
    assert (summary["ops"]["oar.custom"], summary["launches"]) == (3, 3)
    assert summary["kernel_origins"] == {"reused": 0, "overridden": 3, "fallen_back": 0}
    before = calls()
    for rows in (0, 1, 37):
        assert_close(model(normal(rows, 6)), mlp_in_numpy(normal(rows, 6)))
    assert calls() == before + 2


@pytest.mark.parametrize("stage", ["graph", "kernels", "plan", "vector"])
def test_a_printed_stage_resumes_without_the_declarations(stage):
    x = normal(4, 6)
    program = trace(mlp, (x,), None, None)
    text = pipeline.emit(program, "cpu", stage, kernels=(SGEMM, bias_relu()))
    resumed = Program(Program.parse(text).module, program.weights)
    if stage == "graph":
        assert_close(Interpreter(resumed)(x)[0], mlp_in_numpy(x))
    artifact, before = oarlock.Artifact(pipeline.compile_program(resumed, "cpu")), calls()
    assert_close(loaded(artifact)(x), mlp_in_numpy(x))
    assert calls() == before + 1


def test_a_pattern_matches_only_its_own_ops_constants_and_operands():
    bound = kernel(
        oarlock.Pattern(lambda x, y: x * 3 - y * x),
        "void twice_difference(const float *x, const float *y, float *z, int64_t count)",
        lambda x, y, z: [x, y, z, z.size],
    )

    def model(a, b, row):
        return a * 3 - a * b, b.T * 3 - a.T * b.T, a * 4 - b * a, a * 3 - b * b, a * 3 - row * a

    a, b, row = normal(3, 5), normal(3, 5, seed=1), normal(5, seed=2)
    artifact = oarlock.compile(model, (a, b, row), kernels=[bound])
    expected = list(model(a, b, row))
    # The row is passed broadcast, since the example has operands of one shape.
    expected[0], expected[1], expected[4] = 2 * (a - b), 2 * (b - a).T, 2 * (a - row)
    for actual, wanted in zip(loaded(artifact)(a, b, row), expected, strict=True):
        assert_close(actual, wanted)


def test_a_pattern_does_not_take_another_broadcast():
    with pytest.raises(oarlock.Error, match=r"bias_relu for pattern <lambda> matches nothing"):
        oarlock.compile(
            lambda x, b: oarlock.relu(x + b), (normal(4, 4), normal(4, 1)), kernels=[bias_relu()]
        )


def test_a_condition_sees_attributes():
    softmax = kernel(
        "oar.softmax",
        "void softmax_rows(const float *, float *, int, int)",
        lambda x, y: [x, y, *x.shape],
        when=lambda x, y, *, axis: axis == 1,
    )
    x = normal(3, 5)
    artifact = oarlock.compile(
        lambda x: (oarlock.softmax(x, 0), oarlock.softmax(x, 1)), (x,), kernels=[softmax]
    )
    assert artifact.summary()["ops"] == {"oar.custom": 1, "oar.softmax": 1}
    for axis, actual in enumerate(loaded(artifact)(x)):
        assert_close(actual, np.exp(x) / np.exp(x).sum(axis, keepdims=True))


def test_a_status_or_a_size_that_does_not_fit_fails_the_call():
    x = np.abs(normal(9))
    model = loaded(oarlock.compile(oarlock.sqrt, (x,), dynamic_shapes=ROWS, kernels=[root()]))
    with pytest.raises(
        oarlock.Error, match="the status -7 came from the custom kernel checked_root"
    ):
        model(-x)
    with pytest.raises(
        oarlock.Error, match="the size 128 does not fit the int8_t count of the cus"
    ):
        model(np.ones(128, np.float32))
    assert_close(model(x), np.sqrt(x))


def test_a_backend_offers_kernels_and_the_users_come_first(monkeypatch):
    monkeypatch.setattr(CpuTarget, "kernels", lambda self: [SGEMM, root()])
    own = dataclasses.replace(SGEMM, library="libblas.so.3", when=lambda a, b, c: c.shape[1] == 5)
    artifact = oarlock.compile(mlp, (normal(4, 6),), kernels=[own])
    libraries = [entry["library"] for entry in artifact.summary()["custom_kernels"]]
    assert libraries == ["libopenblas.so.0", "libblas.so.3"]
    assert_close(loaded(artifact)(normal(4, 6)), mlp_in_numpy(normal(4, 6)))


def test_the_command_line_binds_and_inspect_shows_the_need(tmp_path, capsys):
    source, path = tmp_path / "model.mlir", tmp_path / "model.oar"
    source.write_text(trace(lambda a, b: a @ b, (UP.T, DOWN), None, None).text())
    assert main(["compile", str(source), "-o", str(path), "--kernels", str(EXAMPLE)]) == 0
    assert_close(oarlock.load(path)(UP.T, DOWN), UP.T @ DOWN)
    assert main(["inspect", str(path)]) == 0
    assert "cblas_sgemm, from libopenblas.so.0, for oar.matmul" in capsys.readouterr().out
    for text, message in [("", "must define KERNELS"), ("1/0", "failed: ZeroDivisionError")]:
        (tmp_path / "bad.py").write_text(text)
        assert (
            main(["compile", str(source), "-o", str(path), "--kernels", f"{tmp_path}/bad.py"]) == 1
        )
        assert message in capsys.readouterr().err


def test_loading_needs_the_library(tmp_path):
    own, path = tmp_path / 'a "b" $c é' / "libmoved.so", tmp_path / "model.oar"
    own.parent.mkdir()
    shutil.copy(library(), own)
    oarlock.compile(oarlock.sqrt, (normal(2),), kernels=[root(library=own)]).save(path)
    own.rename(tmp_path / own.name)

    def load(**environment):
        script = f"import oarlock_runtime; oarlock_runtime.load({json.dumps(str(path))})"
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stderr

    assert f"checked_root needs the library {own}, which cannot be loaded" in load()
    assert load(LD_LIBRARY_PATH=str(tmp_path)) == ""
    subprocess.run(["cc", "-shared", "-o", own, "-x", "c", "/dev/null"], check=True)
    assert f"the library {own} lacks the custom kernel checked_root" in load()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"library": "no_such"}, "needs the library libno_such.so, which cannot be loaded"),
        ({"function": "int absent(const float *, float *, int)"}, "lacks the custom kernel absent"),
        ({"op": "oar.exp"}, "matches nothing. The graph has oar.sqrt"),
        ({"op": "oar.weight"}, "cannot be bound to 'oar.weight'"),
        ({"op": oarlock.sqrt}, r"or oarlock.Pattern\(function\)"),
        ({"op": oarlock.Pattern(lambda x: x @ DOWN)}, "fails on its example operands"),
        ({"op": oarlock.Pattern(lambda x: x.T)}, "must compute on each of its operands"),
        ({"when": lambda x, y: False}, r"its condition is false for float32\[3\] -> float32\[3\]"),
        ({"when": lambda x: True}, "when failed on .* TypeError"),
        ({"function": "int f(const double *x, float *, int)"}, "x is const double \\*, but gets"),
        ({"function": "int f(float *x, float *, int)"}, "an operand must be const"),
        ({"function": "int f(const float *, const float *, int)"}, "a result is written"),
        ({"function": "float f(const float *, float *, int)"}, "void or an integer status"),
        ({"function": "int f(const float *, float *, enum e)"}, "write int for an enum"),
        ({"function": 'int f(); system("x")'}, "is not a C declaration"),
        ({"arguments": lambda x, y: [x, y]}, "a list of 3 values, not 2"),
        ({"arguments": lambda x, y: [x, None, 3]}, "leave out the result"),
        ({"arguments": lambda x, y: [x, y, 128]}, "count is int8_t, and cannot take 128"),
        ({"arguments": lambda x, y: [x, y, 1.5]}, "cannot take 1.5"),
        ({"arguments": lambda x, y: [3, y, 3]}, "cannot take 3"),
        ({"library": None}, "give either library or cuda"),
        ({"threads": 32}, "only for CUDA"),
        ({"sharding": "m"}, "must be like"),
        ({"sharding": "m->n"}, "that no operand has"),
        ({"sharding": "mn->mn"}, r"does not suit \[3\] -> \[3\]: a rank differs"),
    ],
)
def test_a_bad_declaration_is_refused(changes, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(oarlock.sqrt, (normal(3),), kernels=[root(**changes)])


def test_work_on_weights_alone_is_left_to_the_compiler():
    with pytest.raises(oarlock.Error, match="is computed ahead, from weights"):
        oarlock.compile(lambda x: x + oarlock.sqrt(BIAS), (BIAS,), kernels=[root()])
