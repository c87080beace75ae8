"""Dialects and passes in C++, built out of tree and loaded beside Oarlock's."""

import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import oarlock_npu.dialect
import pytest

from oarlock_compiler.backend import CompileError, NativePass, Program
from oarlock_compiler.passes.base import PASSES
from oarlock_dialects.extensions import load_extension

NPU = Path(metadata.distribution("oarlock-npu").locate_file("oarlock_npu"))


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / f"vendor_{tmp_path.name}"
    folder.mkdir()
    (folder / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield folder
    sys.modules.pop(folder.name, None)


def for_another_release(library):
    version = metadata.version("oarlock")
    return library.replace(f"liboar-{version}".encode(), f"liboar-{'9' * len(version)}".encode())


@pytest.mark.parametrize(
    ("source", "change", "message"),
    [
        (None, None, "holds no libextension.so"),
        ("libnpu_device.so", bytes, r"no source of libextension.so says OAR_EXTENSION"),
        ("libnpu_dialect.so", for_another_release, "liboar-9.*build it again"),
        ("libnpu_dialect.so", bytes, "cannot add the dialect npu"),
    ],
    ids=["missing", "no-entry", "other-release", "name-taken"],
)
def test_a_bad_extension_is_refused_and_harms_no_other(source, change, message, package):
    if source:
        (package / "libextension.so").write_bytes(change((NPU / source).read_bytes()))
    with pytest.raises(CompileError, match=message):
        load_extension(package.name, "extension")
    program = Program.parse("module { module @code { npu.kernel @empty [] {} } }")
    oarlock_npu.dialect.Allocate().apply(program)
    assert "scratchpad 0" in program.text()


def test_a_native_pass_that_mlir_lacks_is_an_error(monkeypatch):
    monkeypatch.setitem(PASSES, "absent", None)

    class Absent(NativePass):
        name, on_code = "absent", False

    with pytest.raises(CompileError, match="MLIR cannot make the pass absent"):
        Absent().apply(Program.parse("module {}"))


COUNTING_PASS = """
#include "oar/Extension.h"
#include "oar/Ops.h"

struct Count : mlir::PassWrapper<Count, mlir::OperationPass<mlir::ModuleOp>> {
  Count() = default;
  Count(const Count &other) : PassWrapper(other) {}
  llvm::StringRef getArgument() const override { return "count-terms"; }
  Option<std::string> label{*this, "label"};

  void runOnOperation() override {
    oar::Size terms;
    getOperation().walk([&](oar::MatmulOp op) {
      oar::Shape left = oar::shapeOf(op.getLhs().getType());
      terms = terms + left[0] * left[1] * oar::shapeOf(op.getType())[1];
    });
    getOperation()->setAttr("count." + label, oar::SizesAttr::get(&getContext(), {terms}));
  }
};
OAR_EXTENSION(Count)
"""
COUNTING_PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(counting LANGUAGES C CXX)
find_package(oarlock_dialects CONFIG REQUIRED)
oarlock_add_extension(counting SOURCES count.cpp)
"""
PRODUCT = """
oar.dim n from 1 to 64 example 8
!x = tensor<?x3xf32, #oar.sizes<n, 3>>
!y = tensor<?x5xf32, #oar.sizes<n, 5>>
func.func @forward(%x: !x, %w: tensor<3x5xf32>) -> !y {
  %0 = oar.matmul %x, %w : (!x, tensor<3x5xf32>) -> !y
  return %0 : !y
}
"""


@pytest.mark.slow
def test_a_pass_in_cpp_uses_oarlocks_op_classes_and_sizes(package, monkeypatch):
    (package / "count.cpp").write_text(COUNTING_PASS)
    (package / "CMakeLists.txt").write_text(COUNTING_PROJECT)
    prefix = f"-DCMAKE_PREFIX_PATH={sysconfig.get_path('platlib')}"
    subprocess.run(["cmake", prefix, "."], cwd=package, check=True)
    subprocess.run(["cmake", "--build", "."], cwd=package, check=True)
    load_extension(package.name, "counting")
    monkeypatch.setitem(PASSES, "count-terms", None)

    @dataclass(frozen=True)
    class Count(NativePass):
        name, on_code = "count-terms", False
        label: str = ""

    program = Program.parse(PRODUCT)
    Count("all terms, summed").apply(program)
    assert str(program.get("count.all terms, summed")) == "(15*n,)"
