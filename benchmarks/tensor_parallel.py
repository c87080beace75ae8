"""Times BERT on two ranks of one thread, against one rank and PyTorch's DTensor, in one job."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from compiling import ImportedModel
from latency import silence_libraries
from pytorch_model import Reference
from timing import interleaved_medians, print_row, processor_name
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from workloads import Workload

import oarlock

_RANKS = 2
_STRATEGY = "tensor+vocabulary"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequence", type=int, default=128, metavar="N")
    parser.add_argument("--rounds", type=int, default=6, metavar="N", help="turns for each engine")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    silence_libraries()
    workload = Workload("bert", sequence=options.sequence)
    if options.folder:
        _on_each_rank(workload, options.folder, options.rounds)
        return
    with tempfile.TemporaryDirectory() as folder:
        imported = ImportedModel(workload.hub_id)
        imported.compile("f32").save(Path(folder, "whole.oar"))
        imported.compile("f32", {"tp": _RANKS}, _STRATEGY).save(Path(folder, "split.oar"))
        launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(_RANKS)]
        command = [*launcher, sys.executable, *sys.argv, "--folder", folder]
        settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        sys.exit(subprocess.run(command, env=os.environ | settings, check=False).returncode)


def _with_the_same_plan(reference: Reference) -> Reference:
    layer = "bert.encoder.layer.*."
    by_columns = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "intermediate.dense",
    )
    plan = {
        **{layer + name: ColwiseParallel() for name in by_columns},
        **{layer + name: RowwiseParallel() for name in ("attention.output.dense", "output.dense")},
        "bert.embeddings.word_embeddings": RowwiseParallel(input_layouts=Replicate()),
        "cls.predictions.decoder": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(reference.model, init_device_mesh("cpu", (_RANKS,)), plan)
    return reference


@torch.no_grad()
def _on_each_rank(workload: Workload, folder: Path, rounds: int) -> None:
    whole, split = (oarlock.load(folder / f"{name}.oar", threads=1) for name in ("whole", "split"))
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=_RANKS, rank=split.rank)
    inputs, eager, peer = (
        workload.inputs(),
        Reference(workload),
        _with_the_same_plan(Reference(workload)),
    )
    engines: dict[tuple[str, int], Callable[[], np.ndarray]] = {
        ("Oarlock", 1): lambda: whole(**inputs)["logits"],
        ("Oarlock", _RANKS): lambda: split(**inputs)["logits"],
        ("PyTorch", 1): lambda: eager(*eager.example)[0].numpy(),
        ("PyTorch DTensor", _RANKS): lambda: peer(*peer.example)[0].numpy(),
    }
    expected = engines["PyTorch", 1]()
    for (name, _), run in engines.items():
        if not abs(run() - expected).max() < 1e-4 * abs(expected).max():
            sys.exit(f"{name} gives wrong logits")

    def in_step(ranks: int, run: Callable[[], object]) -> Callable[[], object]:
        """A rank that takes no part sleeps in the barrier."""
        return lambda: (split.rank < ranks and run(), dist.barrier())

    medians = interleaved_medians(
        {key: in_step(key[1], run) for key, run in engines.items()}, rounds
    )
    dist.destroy_process_group()
    if split.rank == 0:
        print(f"BERT at {workload.size}, {_STRATEGY}, one thread a rank, on {processor_name()}.\n")
        print_row(["engine", "ranks", "median ms", "speed over Oarlock on one rank"])
        print_row(["---", *["---:"] * 3])
        for (name, ranks), seconds in medians.items():
            speed = medians["Oarlock", 1] / seconds
            print_row([name, str(ranks), f"{1000 * seconds:.1f}", f"{speed:.2f}"])


if __name__ == "__main__":
    main()
