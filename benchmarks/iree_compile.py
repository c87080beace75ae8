"""Compiles a .pt2 file with IREE, whose MLIR cannot share a process with Oarlock's."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import iree.compiler
import torch
from iree.compiler.extras.fx_importer import FxImporter

_FLAGS = [
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
    "--iree-opt-data-tiling",
    # Its own layer norm exceeds the default.
    "--iree-llvmcpu-stack-allocation-limit=131072",
]


def main(source: str, destination: str) -> None:
    importer = FxImporter()
    importer.import_frozen_program(torch.export.load(source).run_decompositions())
    with tempfile.TemporaryDirectory() as folder:
        with open(imported := Path(folder, "model.mlirbc"), "wb") as file:
            importer.module_op.write_bytecode(file)
        iree.compiler.compile_file(
            str(imported),
            input_type="torch",
            target_backends=["llvm-cpu"],
            extra_args=_FLAGS,
            output_file=destination,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
