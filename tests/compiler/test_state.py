"""Where state starts from, and what that costs."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from compiled import finish

import oarlock_runtime
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_dialects import dtypes, ops
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.ops.sources import state
from oarlock_dialects.program import ProgramBuilder

COUNT = 1 << 21
START = np.arange(COUNT, dtype=np.float32)


def counters():
    """Returns the first elements of three states, and adds its input to them."""
    with ProgramBuilder() as builder:
        step = builder.input("step", [], dtypes.F32)
        states = [
            builder.state("trained", START),
            builder.state("#own", START[5:9]),
            state("trained#moment", [COUNT], dtypes.F32, zeroed=True),
        ]
        for each in states:
            ops.update(each, ops.elementwise("add", each, ops.broadcast(step, each.type.shape, [])))
        return finish(builder, [ops.slice(each, [0], [4], [1]) for each in states])


@pytest.fixture(scope="module", params=["cpu", "simt"])
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "counters.oar"
    write_artifact(pipeline.compile_program(counters(), request.param), path)
    return path


def test_the_interpreter_starts_from_zeros():
    call = Interpreter(counters())
    assert [call(np.array(2, np.float32))[2][0] for _ in range(3)] == [0, 2, 4]


def test_zeros_take_no_room(path):
    assert path.stat().st_size < 1.1 * START.nbytes
    model = oarlock_runtime.load(path)
    for done in range(2):
        expected = np.array([START[:4], START[5:9], np.zeros(4)]) + 2 * done
        np.testing.assert_array_equal(model(np.array(2, np.float32)), expected)


def test_a_checkpoint_gives_only_the_models_own_state(path, tmp_path):
    weights = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"trained": -START}, weights)
    outputs = oarlock_runtime.load(path, weights=weights)(np.array(2, np.float32))
    np.testing.assert_array_equal(outputs, [-START[:4], START[5:9], np.zeros(4)])


def test_the_initial_weights_do_not_stay_in_memory(path):
    model = oarlock_runtime.load(path)
    _, *mappings = Path("/proc/self/smaps").read_text().split(str(path))
    kilobytes = [int(each.split("Rss:")[1].split()[0]) for each in mappings]
    assert kilobytes
    assert sum(kilobytes) * 1024 < START.nbytes / 2
    del model
