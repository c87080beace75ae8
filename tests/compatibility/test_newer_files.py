"""What this release does with the files of a later one, as docs/compatibility.md has it.

Device libraries and backends are in tests/backends, traces and the inspection section in tests/cli,
and GPU images in tests/devices.
"""

import json
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import hand_built
import numpy as np
import pytest
import xxhash
from first_release import source

import oarlock
from oarlock_compiler.artifact.writer import write_artifact

FOLDER = Path(source.__file__).parent
SECOND_VERSION = struct.pack("<q", 2) + b"in a layout that nobody knows yet"
X = np.zeros((1, 3), np.float32)


def with_section(name, data, base=hand_built.affine):
    write_artifact(replace(base(), sections={name: data}), "newer.oar")
    return "newer.oar"


@pytest.fixture(scope="module")
def step_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("step") / "step.oar"
    source.compile_step("cpu").save(path)
    return path


def add_checkpoint(**changes):
    """To a copy of the first release's run, as its newest."""
    (oldest,) = Path(shutil.copytree(FOLDER / "run", "run")).iterdir()
    index = shutil.copytree(oldest, Path("run/checkpoint-000002-step-9")) / "index.json"
    blank = "0" * 16
    text = json.dumps(json.loads(index.read_text()) | {"checksum": blank, "position": 9} | changes)
    index.write_text(text.replace(blank, xxhash.xxh64_hexdigest(text.encode()), 1))


def test_a_newer_artifact_is_refused_by_every_reader(oarlock_command, oar_run):
    start, magic, _ = (FOLDER / "model.oar").read_bytes().partition(b"OARLOCK\0")
    Path("newer.oar").write_bytes(start + magic + SECOND_VERSION)
    message = "format version 2, which is newer than this runtime's version 1; upgrade Oarlock"
    with pytest.raises(oarlock.Error, match=message):
        oarlock.load("newer.oar")
    for command in ("inspect", "run"):
        status, printed, errors = oarlock_command(command, "newer.oar")
        assert (status, printed) == (1, "") and message in errors
    result = oar_run("newer.oar")
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr


@pytest.mark.parametrize("name", ["binding", "corruption", "fallback", "pipeline", "variants"])
def test_a_newer_section_that_a_call_needs_is_refused(name):
    with pytest.raises(oarlock.Error, match=r"newer .* this runtime lacks; upgrade Oarlock"):
        oarlock.load(with_section(name, SECOND_VERSION))


def test_a_newer_training_step_is_refused():
    path = with_section("training", b'{"version": 2}', hand_built.accumulator)
    with pytest.raises(oarlock.Error, match=r"training step has version 2.*upgrade Oarlock"):
        oarlock.load(path)


def test_a_newer_way_to_nest_results_is_refused():
    path = with_section("signature", b'{"parameters": [], "result": {"set": []}}')
    with pytest.raises(oarlock.Error, match=r"nests result in a 'set'.*upgrade Oarlock"):
        oarlock.load(path)


def test_a_newer_way_to_generate_leaves_the_plain_call():
    model = oarlock.load(with_section("generation", SECOND_VERSION))
    assert model(X).tolist() == [[22, 42, 62]]
    with pytest.raises(oarlock.Error, match="needs a newer runtime"):
        model.generate(np.array([[1]]))


def test_an_unknown_section_is_ignored():
    assert oarlock.load(with_section("novel", SECOND_VERSION))(X).tolist() == [[22, 42, 62]]


def test_a_newer_checkpoint_is_refused_and_not_passed_over(step_path, oarlock_command):
    add_checkpoint(version=2, tensors="in a layout that nobody knows yet")
    message = "of version 2, but this runtime reads only up to version 1; upgrade Oarlock"
    step = oarlock.load(step_path)
    with pytest.raises(oarlock.Error, match=message):
        step.load_state("run")
    np.testing.assert_array_equal(step.state_dict()["SLOPE"], source.SLOPE)
    with pytest.raises(oarlock.Error, match=message):
        oarlock.load(step_path, weights="run")
    status, _, errors = oarlock_command("checkpoint", "convert", "run", "copy")
    assert status == 1 and message in errors and not Path("copy").exists()


def test_an_unknown_key_of_a_checkpoint_is_ignored(step_path):
    add_checkpoint(novel=True)
    assert oarlock.load(step_path).load_state("run") == 9


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"version": 2, "novel": 1}, "version 2, and this Oarlock reads 1; upgrade Oarlock"),
        ({"version": 1, "novel": 1}, "unknown key 'novel'"),
    ],
)
def test_a_newer_plan_is_refused(plan, message):
    Path("plan.json").write_text(json.dumps(plan | {"mesh": {"tp": 2}}))
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(source.loss, kwargs=source.batch(0), mesh={"tp": 2}, sharding="plan.json")
