"""Runs each .mlir file's RUN lines with this environment's oarlock, FileCheck and not."""

import os
import sysconfig
from pathlib import Path

import lit.formats

from oarlock_compiler.targets.cpu.toolchain import llvm_tool

config = globals()["config"]
config.name = "oarlock"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(Path(__file__).parent.parent / "build" / "lit")
folders = [sysconfig.get_path("scripts"), str(Path(llvm_tool("FileCheck")).parent)]
config.environment["PATH"] = os.pathsep.join([*folders, os.environ["PATH"]])
