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
    "--iree-llvmcpu-stack-allocation-limit=1048576",
]


def main(source: str, destination: str) -> None:
    importer = FxImporter()
    # It has no lowering for the batch norm that PyTorch leaves.
    aten = torch.ops.aten
    batch_norms = [aten._native_batch_norm_legit_no_training, aten._native_batch_norm_legit]
    table = torch.export.default_decompositions()
    table.update(torch._decomp.get_decompositions(batch_norms))
    importer.import_frozen_program(torch.export.load(source).run_decompositions(table))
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
