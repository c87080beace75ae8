"""Each limit of docs/limits.md is refused by name, before the work that it guards."""

import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import hand_built
import numpy as np
import pytest
from compiled import finish, load, program_of

import oarlock
from oarlock.files.npz import read_npz
from oarlock.files.safetensors_file import read_safetensors
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_dialects import dtypes, limits, ops, parsing
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import ProgramBuilder


def through_axes(count, x):
    """Reverses the order of a vector's bits' positions, by way of so many axes."""
    dims = [2] * 4 + [1] * (count - 4)
    return [ops.reshape(ops.transpose(ops.reshape(x, dims), range(count)[::-1]), [16])]


def test_a_tensor_may_have_32_axes():
    x = np.arange(16, dtype=np.float32)
    (actual,) = load(program_of(lambda x: through_axes(32, x), x))(x)
    np.testing.assert_array_equal(actual, x.reshape(2, 2, 2, 2).T.ravel())
    with pytest.raises(CompileError, match="33 axes, and the limit for a tensor is 32"):
        load(program_of(lambda x: through_axes(33, x), x))


def test_an_input_or_output_may_have_16_axes():
    x = np.full([1] * 16, 3, np.float32)
    assert load(program_of(lambda x: [ops.elementwise("neg", x)], x))(x)[0] == -3
    for function, example in ((lambda x: [ops.reshape(x, [1] * 17)], x), (lambda x: [x], x[None])):
        with pytest.raises(CompileError, match="17 axes, and the limit for an input or output"):
            load(program_of(function, example))


def test_too_many_ops_are_refused_by_the_first_pass(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPS", 10)
    with ProgramBuilder() as builder:
        program = finish(builder, [ops.full([], n, dtypes.I64) for n in range(11)])
    with pytest.raises(CompileError, match="11 ops, and the limit is 10"):
        pipeline.emit(program, "cpu", "graph")


def test_too_many_ops_in_a_file_are_refused_before_it_is_parsed():
    with pytest.raises(CompileError, match="500,001 ops, and the limit is 500,000"):
        parsing.parse_text("%0 = oar.neg\n" * (limits.MOST_OPS + 1), "model.mlir")


def sparse_file(path, start, size):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def test_a_vast_file_of_ir_is_not_read(tmp_path):
    with pytest.raises(oarlock.Error, match="larger than the limit of 500,000,000 bytes"):
        oarlock.compile(sparse_file(tmp_path / "model.mlir", b"", 1 << 40))


def test_a_vast_header_is_not_read(tmp_path):
    start = struct.pack("<Q", limits.MOST_HEADER_BYTES + 1) + b"{"
    path = sparse_file(tmp_path / "vast.safetensors", start, 2 * limits.MOST_HEADER_BYTES)
    with pytest.raises(oarlock.Error, match="100000001 bytes, and the limit is 100000000"):
        oarlock.load(path)
    with pytest.raises(CompileError, match="header is larger than the limit of 100,000,000"):
        read_safetensors(path)
    with ProgramBuilder() as builder:
        program = finish(builder, [builder.weight("w", np.ones(2, np.float32))])
    write_artifact(pipeline.compile_program(program, "cpu"), tmp_path / "model.oar")
    with pytest.raises(oarlock.Error, match="header is larger than the limit of 100 MB"):
        oarlock.load(tmp_path / "model.oar", weights=path)


def test_a_vast_header_of_an_array_is_refused(tmp_path):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (1, 3)}".ljust(10_001)
    with zipfile.ZipFile(path := tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\1\0" + struct.pack("<H", 10_001) + header + bytes(12))
    with pytest.raises(oarlock.Error, match=r"Header info length \(10001\) is large"):
        read_npz(path, {})
    write_artifact(hand_built.affine(), tmp_path / "model.oar")
    command = [Path(sys.executable).with_name("oar-run"), tmp_path / "model.oar", "--inputs", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "header of more than 10000 bytes" in done.stderr
