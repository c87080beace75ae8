"""Writes the artifacts from which `make fuzz` starts: one for each part of the format.

Their modules are cut down to an ELF header, since the fuzzer never loads code.
"""

import struct
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gpu_built
import hand_bound
import hand_built
import sharded_plans
from picky_backend import picky
from tiny_models import DECODER, Tiny, save_tiny

import oarlock
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.targets.cpu import toolchain
from oarlock_compiler.targets.cuda import host_compiler

# With one empty segment.
_ELF = struct.pack("<4s28xQ16xH62x", b"\x7fELF", 64, 1)
_READ_BY_LOADER = ("binding", "generation", "fallback", "fallback/code")


def by_hand():
    built = {
        "affine": hand_built.affine(),
        "accumulator": hand_built.accumulator(),
        "weightless": hand_bound.weightless_affine(),
        "every_kind": sharded_plans.every_kind(),
        "bound_by_rank": sharded_plans.bound_by_rank(),
        "dispatch": sharded_plans.dispatch(3, overlapped=True),
    }
    small = {name: replace(contents, code=_ELF) for name, contents in built.items()}
    return small | {"tensor_map": gpu_built.for_cuda(gpu_built.load_box())}


def compiled(folder):
    def llama(**options):
        contents = oarlock.compile(folder, weights=False, **options)._contents
        sections = {k: v for k, v in contents.sections.items() if k in _READ_BY_LOADER}
        return replace(contents, sections=sections)

    save_tiny(Tiny("LlamaForCausalLM", {**DECODER, "num_hidden_layers": 1}), folder)
    with (
        mock.patch.object(toolchain, "assembly", return_value=""),
        mock.patch.object(toolchain, "shared_object", return_value=_ELF),
        mock.patch.object(host_compiler, "compile_for_host", return_value=_ELF),
        picky(["sin", "gather"], on_gpu=True) as refusing,
        warnings.catch_warnings(action="ignore"),
    ):
        return {
            "llama_falling_back": llama(target=refusing, precision="bf16"),
            "llama_sharded": llama(mesh={"tp": 2}, sharding="tensor"),
        }


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, contents in (by_hand() | compiled(Path(scratch))).items():
            write_artifact(contents, destination / f"{name}.oar")
