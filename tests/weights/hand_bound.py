"""Writes the files that runtime/tests/test_weights.c reads, without the compiler."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import hand_built
import numpy as np
import safetensors.numpy

from oarlock_compiler.artifact import binding
from oarlock_compiler.artifact.binding import Binding, FixedLaunch, Parameter, Piece, View
from oarlock_compiler.artifact.plan import AbsentWeight, Contents
from oarlock_compiler.artifact.writer import write_artifact


def weightless_affine() -> Contents:
    """Its bias is twice `half`, which a checkpoint holds whole or scattered over two tensors."""
    pieces = [
        Piece(["old.ends", "ends"], [2, 2], [2], View(0, [3]), View(0, [2])),
        Piece(["middle\U0001f6f6"], [], [], View(0, []), View(1, [])),
    ]
    half = Parameter("half", "float32", (3,), False, [binding.whole("half", [3]), pieces])
    double = FixedLaunch(hand_built.KERNELS.index("scale"), [1, 0], [2], 3, 1, 4)
    section = binding.encode_binding(Binding([half], ["deeper"], [12], [1], [double]))
    weights = [AbsentWeight("bias", 12)]
    return replace(hand_built.affine(), weights=weights, sections={binding.SECTION: section})


def write_files(folder: Path) -> None:
    write_artifact(weightless_affine(), folder / "weightless.oar")
    remote = hand_built.with_plan(weightless_affine(), device="remote")
    write_artifact(remote, folder / "weightless_remote.oar")
    tensors = {"half": hand_built.BIAS / 2}
    safetensors.numpy.save_file(tensors, folder / "whole.safetensors", {"note": '"a"\n\\'})

    shards = folder / "shards"
    shards.mkdir(exist_ok=True)
    parts = {"ends": np.float16([[5, 0], [0, 15]]), "middle\U0001f6f6": np.array(10, np.float32)}
    files = {name: f"{number}.safetensors" for number, name in enumerate(parts)}
    for name, data in parts.items():
        safetensors.numpy.save_file({name: data}, shards / files[name])
    (shards / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
