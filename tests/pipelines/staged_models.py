"""Small models with all that a pipeline must get right, and batches for them."""

import numpy as np
import torch
from torch import nn

import oarlock
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.passes.sharding.request import ShardingRequest

WORDS, WIDTH, LENGTH = 23, 16, 6
IGNORED = -100


class Words(nn.Module):
    """Its head is its embedding, and its last block also reads its first one's result."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head, self.dropout = nn.Linear(WIDTH, WORDS), nn.Dropout(dropout)
        self.head.weight = self.embedding.weight

    def forward(self, ids, labels, importance):
        states = [self.embedding(ids)]
        for block in self.blocks:
            states.append(states[-1] + self.dropout(block(states[-1]).tanh()))
        logits = self.head(states[-1] * states[1].sigmoid()).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED)
        return loss + (states[2].square().mean((1, 2)) * importance).sum() / importance.sum()


class Normalized(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def forward(self, x):
        return super().forward(x).square().mean()


def word_batches(sizes):
    """The rows have very different numbers of labels, so a mean of means would be wrong."""
    generator, batches = np.random.default_rng(0), []
    for size in sizes:
        ids, labels = generator.integers(WORDS, size=(2, size, LENGTH))
        labels[np.arange(LENGTH) > np.arange(size)[:, None]] = IGNORED
        importance = generator.uniform(size=size).astype(np.float32)
        batches.append({"ids": ids, "labels": labels, "importance": importance})
    return batches


def export(model, batch):
    size, inputs = torch.export.Dim("batch", max=64), as_tensors(batch)
    return {"model": model, "kwargs": inputs, "dynamic_shapes": {n: {0: size} for n in inputs}}


def as_tensors(batch):
    return {name: torch.from_numpy(data) for name, data in batch.items()}


def save(path, *args, **options):
    artifact = oarlock.compile(*args, **options, inspection=False)
    artifact.save(path)
    return artifact.summary()


def request_for(mesh, sharding=None, schedule=None, micro_batches=None, stage_starts=None):
    settings = Pipelining.checked(schedule, micro_batches, None, stage_starts)
    return ShardingRequest.checked(mesh, sharding, pipelining=settings)


def save_imported(path, program, *request, **options):
    """From a model that has been imported once."""
    write_artifact(compile_imported(program, *request, **options), path)
    return path


def compile_imported(program, *request, target="cpu", precision=None, **settings):
    program = program.copy()
    if request:
        request_for(*request, **settings).record(program)
    return pipeline.compile_program(program, target, precision=precision)


def assert_same_training(outcomes, expected, tolerance=1e-4):
    """`outcomes` has what `on_stage.train` returns on each rank."""
    for history, tensors in outcomes:
        assert history.tobytes() == outcomes[0][0].tobytes()
        np.testing.assert_allclose(history, expected[0], rtol=0, atol=tolerance)
        assert tensors.keys() == expected[1].keys()
        for name, tensor in tensors.items():
            np.testing.assert_allclose(tensor, expected[1][name], 0, tolerance, err_msg=name)
