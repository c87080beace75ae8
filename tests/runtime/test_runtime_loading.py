"""What loading refuses, and why. runtime/tests/test_damage.c damages every byte in turn."""

import os
import platform
from dataclasses import replace
from pathlib import Path

import hand_built
import numpy as np
import pytest
import safetensors.numpy
from hand_built import N, affine, launch, with_entry_point, with_plan

import oarlock_runtime
from oarlock_compiler.artifact import FORMAT_VERSION, plan, writer
from oarlock_compiler.artifact.plan import (
    Arithmetic,
    Buffer,
    Copy,
    Dimension,
    DimValue,
    State,
    TensorSpec,
)
from oarlock_compiler.artifact.words import WordWriter
from oarlock_runtime import Error
from oarlock_runtime._sections import read_sections

# LLVM's names, and Linux's.
X86_FEATURES = {
    **{name: name for name in ("avx", "avx2", "fma", "f16c", "bmi2", "movbe", "popcnt")},
    **{f"avx512{part}": f"avx512{part}" for part in ("f", "bw", "cd", "dq", "vl")},
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
}


@pytest.mark.parametrize("read", [oarlock_runtime.load, read_sections])
def test_files_that_are_not_artifacts(tmp_path, read):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("An oar needs a lock, but this is not one.")
    safetensors.numpy.save_file({"w": np.ones(100)}, tmp_path / "weights")
    os.mkfifo(tmp_path / "fifo")
    for name, message in {
        "missing": "missing: No such file",
        "\udcff": "No such file",
        "a\0b": "NUL",
        ".": "not a regular file",
        "fifo": "not a regular file",
        "empty": "empty",
        "text": "not an Oarlock artifact",
        "weights": "not an Oarlock artifact",
    }.items():
        with pytest.raises(Error, match=message):
            read(tmp_path / name)
    with pytest.raises(Error, match="must be a string or a path"):
        read(None)


@pytest.mark.parametrize("read", [oarlock_runtime.load, read_sections])
def test_damage_is_named(save, read):
    path = save(affine())
    whole = path.read_bytes()
    for data, message in [
        (whole[:-1], f"truncated: it has {len(whole) - 1} of its {len(whole)} bytes"),
        (whole + b"\0", "bytes follow its end"),
        (whole[:-1] + b"\1", "the weight bias fails its checksum"),
        (whole.replace(b"needs a lock", b"needs a sock"), "the section note fails its checksum"),
        (whole.replace(b"\x7fELF", b"\x7fELK"), "the code fails its checksum"),
    ]:
        path.write_bytes(data)
        with pytest.raises(Error, match=message):
            read(path)


def test_a_newer_format_is_refused_by_name(load, monkeypatch):
    monkeypatch.setattr(writer, "FORMAT_VERSION", FORMAT_VERSION + 1)
    with pytest.raises(Error, match=f"format version {FORMAT_VERSION + 1}, which is newer"):
        load(affine())


@pytest.mark.parametrize(
    ("known", "what"),
    [
        ("launch", "kind of step"),
        ("mul", "operator"),
        ("arena", "memory space"),
        ("float32", "dtype"),
        ("divisor", "check"),
        ("section", "region"),
    ],
)
def test_an_unknown_construct_is_refused_by_name(load, monkeypatch, known, what):
    write = WordWriter.string
    monkeypatch.setattr(
        WordWriter, "string", lambda self, text: write(self, "novel" if text == known else text)
    )
    with pytest.raises(Error, match=f"uses the {what} 'novel', which this runtime lacks"):
        load(affine())


def test_a_step_on_another_device_is_refused(load, monkeypatch):
    encode = writer.encode_plan
    kind = b"launch\0\0"
    monkeypatch.setattr(
        writer, "encode_plan", lambda plan: encode(plan).replace(kind + b"\0", kind + b"\2")
    )
    with pytest.raises(Error, match="several devices"):
        load(affine())


def steps(*given):
    return {"steps": given}


def one_launch(*buffers, work=1):
    return steps(launch("add", buffers, [], work))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (one_launch(Buffer("weight", 0, 4, 12)), r"step 0 .*add layer.* outside its memory"),
        (one_launch(Buffer("input", 0, 0, 25)), "outside its memory"),
        (one_launch(Buffer("output", 0, -4, 8)), "outside its memory"),
        (one_launch(Buffer("arena", 0, 8, -4)), "outside its memory"),
        (one_launch(Buffer("arena", 0, 2**63 - 1, 2**63 - 1)), "outside its memory"),
        (one_launch(Buffer("weight", 1, 0, 4)), "names no tensor"),
        (one_launch(Buffer("state", 0, 0, 4)), "names no tensor"),
        (one_launch(work=-1), "negative size"),
        (one_launch(work=DimValue(1)), "names no dimension"),
        (one_launch(work=Arithmetic("floordiv", -(2**63), -1)), "overflows"),
        (steps(replace(launch("add", [], [], 1), kernel=99)), "names no kernel"),
        (steps(Copy(Buffer("arena", 0, 0, 4), Buffer("weight", 0, 0, 4))), "read-only"),
        (steps(Copy(Buffer("arena", 0, 0, 4), Buffer("input", 0, 0, 4))), "read-only"),
        (steps(Copy(Buffer("arena", 0, 0, 4), Buffer("output", 0, 0, 8))), "different sizes"),
        (steps(plan.Test(Buffer("arena", 0, 0, 4))), "does not read one byte"),
        (steps(plan.Jump(0, True, 1)), "names no earlier test"),
        (steps(plan.Commit(), plan.Jump(0, True, 2)), "names no earlier test"),
        (steps(plan.Test(Buffer("arena", 0, 0, 1)), plan.Jump(0, True, 3)), "leads to no step"),
        (steps(plan.Test(Buffer("arena", 0, 0, 1)), plan.Jump(0, True, 1)), "repeat its test"),
        ({"arena_bytes": -1}, "arena a negative size"),
        ({"outputs": (TensorSpec("y", "int64", (2**31, 2**31)),)}, "output 'y' .* too large"),
        ({"outputs": (TensorSpec("y", "bool", (1,) * 17),)}, "too many axes"),
        ({"dimensions": (Dimension("n", 0, 9, 2, input=1, axis=0),)}, "required input"),
        ({"dimensions": (Dimension("n", 0, 9, 2, input=0, axis=2),)}, "required input"),
        ({"dimensions": (Dimension("n", 0, 9, 2, 0, 0, scale=0),)}, "scale is not positive"),
    ],
)
def test_a_bad_plan_with_good_checksums_is_refused(load, changes, message):
    with pytest.raises(Error, match=message):
        load(with_entry_point(affine(), **changes))


def test_a_buffer_that_fits_only_the_example_is_refused_at_the_call(load):
    model = load(with_entry_point(affine(), arena_bytes=Arithmetic("add", 86, N)))
    model(np.zeros((2, 3), np.float32))
    for _ in range(2):
        with pytest.raises(Error, match=r"step 1 .* outside its memory"):
            model(np.zeros((3, 3), np.float32))


def test_bad_code_and_bad_tables(load):
    code = affine().code
    for contents, message in [
        (replace(affine(), code=b"not code"), "not a whole ELF"),
        (replace(affine(), code=code[: len(code) // 3]), "not a whole ELF"),
        (replace(affine(), code=code[:18] + b"\xff\x7f" + code[20:]), "code cannot be loaded"),
        (with_plan(affine(), kernels=("add", "absent")), "lacks the kernel 'absent'"),
        (with_plan(affine(), states=(State("s", "int8", (), 5),)), "names no weight"),
        (with_plan(affine(), states=(State("s", "int8", (), 0),)), "does not fit its weight"),
        (with_plan(affine(), states=(State("s", "int8", (-1,), None),)), "negative or too large"),
        (with_plan(affine(), entry_points=()), "no entry point"),
    ]:
        with pytest.raises(Error, match=message):
            load(contents)


def test_a_plan_of_copies_needs_no_code(load):
    contents = with_plan(hand_built.identity(np.dtype(np.int64), (2,)), kernels=())
    assert load(replace(contents, code=b""))(np.array([4, 5])).tolist() == [4, 5]


def test_the_processor_is_checked_before_the_code(load, save):
    unloadable = replace(affine(), code=b"not code")
    for changes, message in [
        ({"architecture": "riscv64"}, f"for riscv64, but this processor is {platform.machine()}"),
        ({"features": ("amx-int9",)}, "feature 'amx-int9'"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"device": "./library.so"}, "no device './library.so'"),
    ]:
        with pytest.raises(Error, match=message):
            load(with_plan(unloadable, **changes))
        assert read_sections(save(with_plan(unloadable, **changes))) == unloadable.sections


@pytest.mark.hardware
@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 features")
@pytest.mark.parametrize("feature", X86_FEATURES)
def test_features_agree_with_linux(load, feature):
    contents = with_plan(affine(), features=(feature,))
    if X86_FEATURES[feature] in Path("/proc/cpuinfo").read_text().split():
        load(contents)
    else:
        with pytest.raises(Error, match=rf"instructions that this processor lacks \({feature}\)"):
            load(contents)


@pytest.mark.parametrize("threads", [0, -1, 2**40, 1.5, "2"])
def test_a_wrong_thread_count(load, threads):
    with pytest.raises(Error, match="threads must be an integer from 1 to 1024"):
        load(affine(), threads=threads)


def test_a_model_outlives_its_file(save):
    path = save(affine())
    model = oarlock_runtime.load(path, device="cpu")
    writer.write_artifact(hand_built.accumulator(), path)
    assert model(np.zeros((1, 3), np.float32)).tolist() == [[22, 42, 62]]
