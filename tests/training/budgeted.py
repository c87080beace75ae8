"""A small residual network, and its training step under memory limits."""

import dataclasses
import functools
import re

import numpy as np
import pytest
import torch
from torch import nn

import oarlock
from oarlock.api import compile_source
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock_compiler.contents import summary
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.sharding.request import ShardingRequest
from oarlock_dialects.errors import CompileError

ROWS, TOKENS, WIDTH = 96, 50, 16


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, 4 * WIDTH),
                nn.Tanh(),
                nn.Linear(4 * WIDTH, WIDTH),
                nn.Dropout(0.2),
            )
            for _ in range(4)
        )

    def forward(self, tokens):
        hidden = self.table(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden.square().mean()


def batch(rows=ROWS, seed=0):
    return {"tokens": np.random.default_rng(seed).integers(TOKENS, size=rows)}


BATCHES = [batch(rows, seed) for seed, rows in enumerate((ROWS, 8, ROWS, 40))]


@functools.cache
def _source(accumulation_steps):
    example = (torch.from_numpy(batch()["tokens"]),)
    examples = Examples.checked(example, None, [{0: torch.export.Dim("rows", max=4096)}])
    optimizer = oarlock.optim.AdamW(1e-2, accumulation_steps=accumulation_steps)
    return import_model(Residual(), examples, Trust(), training=Training(optimizer))


def _fresh(limit, mesh=None, sharding=None, sizes=None, accumulation_steps=1):
    source = _source(accumulation_steps)
    request = ShardingRequest.checked(mesh, sharding, limit, sizes)
    return dataclasses.replace(source, program=source.program.copy()), request


def build(target, limit, **options):
    source, request = _fresh(limit, **options)
    return compile_source(source, target, None, request=request)


def planned(target, limit, **options):
    """The summary's variants, with no code generated."""
    source, request = _fresh(limit, **options)
    request.record(source.program)
    pipeline.emit(source.program, target, "plan")
    return summary.summarize(source.program)["memory"]["variants"]


def least(target, **options):
    with pytest.raises(CompileError, match="the least that would do") as refusal:
        planned(target, 1, **options)
    return int(re.search(r"would do is (\d+) bytes", str(refusal.value))[1])
