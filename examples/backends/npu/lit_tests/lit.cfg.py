"""Runs each .mlir file's RUN lines with this environment's oarlock and FileCheck."""

import os
import sysconfig
from pathlib import Path

import lit.formats
import llvm

config = globals()["config"]
config.name = "npu"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(Path(__file__).parent.parent / "build" / "lit")
folders = [sysconfig.get_path("scripts"), *(f"{folder}/bin" for folder in llvm.__path__)]
config.environment["PATH"] = os.pathsep.join([*folders, os.environ["PATH"]])
