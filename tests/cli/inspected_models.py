"""Small models with one of each thing that `inspect` must find."""

import functools

import numpy as np
import torch
from torch import nn

import oarlock
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.remarks import remark
from oarlock_dialects import operations, ops
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.dtypes import F32
from oarlock_dialects.locations import Source
from oarlock_dialects.program import ProgramBuilder

WIDTH, HIDDEN, BLOCKS, TOKENS = 32, 96, 12, 10
# It ends a script, opens an element, clears a terminal, forges a line and reverses text.
HOSTILE = '</script><img src=x onerror="alert(1)"> loc(#loc1) $data\x1b[2J\x9b\r\n\x7f\u202eé'


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(WIDTH, HIDDEN), nn.Tanh()
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        hidden = self.act(self.up(x))
        return x + self.down(hidden)


class Attention(nn.Module):
    def forward(self, x):
        return torch.softmax(x @ x.mT, -1) @ x


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.attention = nn.Embedding(1000, WIDTH), Attention()
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))

    def forward(self, ids):
        return self.blocks(self.attention(self.table(ids)))


@functools.cache
def exported_network():
    torch.manual_seed(0)
    ids, tokens = torch.zeros(1, TOKENS, dtype=torch.int64), torch.export.Dim("tokens", max=4096)
    return torch.export.export(Network().eval(), (ids,), dynamic_shapes=({1: tokens},))


@functools.cache
def compiled_network(**options):
    return oarlock.compile(exported_network(), **options)


def save_hostile(path, source_file="model.py"):
    with ProgramBuilder() as builder:
        x = builder.input(f"in{HOSTILE}", [4, 8], F32)
        with Source(f"outer.{HOSTILE}", f"op{HOSTILE}", str(source_file), 1).location():
            y = ops.matmul(x, builder.weight(f"w{HOSTILE}", np.ones((8, 8), np.float32)))
        with Source("__proto__.constructor", "tanh", f"{HOSTILE}.py", 1).location():
            program = builder.finish({f"out{HOSTILE}": ops.elementwise("tanh", y)})
    with CONTEXT:
        remark(program, "simplify", operations.producer(y), f"says {HOSTILE}")
    write_artifact(pipeline.compile_program(program, "cpu", inspected=True), path)
    return path
