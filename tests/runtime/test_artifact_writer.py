"""The file that the writer makes, and what an interrupted write leaves."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import hand_built
import ml_dtypes
import numpy as np
import pytest
import safetensors

from oarlock_compiler.artifact import FORMAT_VERSION, writer
from oarlock_compiler.artifact.plan import Weight
from oarlock_runtime._sections import read_sections


def with_weights(**arrays):
    base = hand_built.affine()
    extra = [Weight(name, data, {}) for name, data in arrays.items()]
    return replace(base, weights=[*base.weights, *extra])


def test_safetensors_reads_every_weight_and_each_is_aligned(save):
    weights = {
        "odd": np.arange(7, dtype=np.int8),
        "empty": np.zeros((0, 4), np.float32),
        "scalar": np.array(2.5),
        "narrow": np.arange(6).astype(ml_dtypes.bfloat16),
        "scales": np.array([0.5, 4]).astype(ml_dtypes.float8_e8m0fnu),
        "codes": np.array([0.5, -6, 3]).astype(ml_dtypes.float4_e2m1fn),
        "transposed": np.arange(3_000_000, dtype=np.int32).reshape(1, 1500, 2000).mT,
    }
    path = save(with_weights(**weights))
    data = path.read_bytes()
    stored = dict(safetensors.deserialize(data))
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, array in weights.items():
        assert stored[name]["shape"] == list(array.shape)
        assert stored[name]["data"] == array.tobytes()
        assert (start + header[name]["data_offsets"][0]) % 64 == 0
    assert header["__metadata__"]["format_version"] == str(FORMAT_VERSION)
    assert json.loads(header["__metadata__"]["sources"])["bias"] == {"linear.bias": [3]}
    assert read_sections(path)


def test_the_runtime_agrees_on_checksums_of_every_length(save):
    sections = {f"assets/{size}": os.urandom(size) for size in range(100)}
    assert read_sections(save(replace(hand_built.affine(), sections=sections))) == sections


def test_equal_contents_give_equal_files(save):
    assert save(hand_built.affine()).read_bytes() == save(hand_built.affine()).read_bytes()


@pytest.mark.parametrize(("layout", "limit"), [(np.asarray, 4 << 20), (np.transpose, 24 << 20)])
def test_weights_are_not_copied(save, layout, limit):
    contents = with_weights(large=layout(np.zeros((3000, 4000), np.float32)))
    tracemalloc.start()
    try:
        save(contents)
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"bias": np.zeros(1)}, "two tensors are named 'bias'"),
        ({"w": np.zeros(1, np.complex64)}, "'w' has the dtype complex64"),
        ({"w": np.zeros(1, ">f4")}, "'w' has the dtype >f4"),
    ],
)
def test_weights_that_cannot_be_stored(save, tmp_path, weights, message):
    with pytest.raises(ValueError, match=message):
        save(with_weights(**weights))
    assert not list(tmp_path.iterdir())


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "model.oar"
    path.write_bytes(b"old")
    return path


def assert_untouched(path):
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_an_interrupted_write_keeps_the_old_file(old_file, monkeypatch, has_unnamed_files):
    def interrupt(data, pages):
        raise KeyboardInterrupt

    if not has_unnamed_files:
        # What a kernel without O_TMPFILE sees.
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "_stream", interrupt)
        writer.write_artifact(hand_built.affine(), old_file)
    assert_untouched(old_file)
    writer.write_artifact(hand_built.affine(), old_file)
    assert list(old_file.parent.iterdir()) == [old_file]
    assert read_sections(old_file)


@pytest.mark.hardware
def test_a_killed_write_keeps_the_old_file(old_file):
    try:
        os.close(os.open(old_file.parent, os.O_WRONLY | os.O_TMPFILE))
    except OSError:
        pytest.skip("this file system has no O_TMPFILE")
    script = """if True:
        import os, signal, sys, hand_built
        from oarlock_compiler.artifact import writer
        os.fsync = lambda descriptor: signal.raise_signal(signal.SIGKILL)
        writer.write_artifact(hand_built.affine(), sys.argv[1])
    """
    result = subprocess.run([sys.executable, "-c", script, old_file], cwd=Path(__file__).parent)
    assert result.returncode == -signal.SIGKILL
    assert_untouched(old_file)


def test_a_full_disk_keeps_the_old_file(old_file):
    contents = with_weights(large=np.zeros(4 << 20))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            writer.write_artifact(contents, old_file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert_untouched(old_file)


def test_the_destination_may_be_a_link_but_not_a_special_file(old_file, tmp_path):
    (tmp_path / "link").symlink_to(old_file)
    writer.write_artifact(hand_built.affine(), tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and read_sections(old_file)
    os.mkfifo(tmp_path / "fifo")
    for path in (tmp_path / "fifo", tmp_path, tmp_path / "missing" / "model.oar"):
        with pytest.raises(OSError):
            writer.write_artifact(hand_built.affine(), path)
