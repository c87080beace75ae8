"""A small training step with all that a checkpoint must hold, and batches for it."""

import glob

import torch
from stepping import batches
from torch import nn

import oarlock
from oarlock.optim import AdamW

RATE = 0.01


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(6, 12).requires_grad_(False)
        self.norm = nn.BatchNorm1d(12)
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(12, 3)

    def forward(self, x, y):
        return (self.head(self.drop(self.norm(self.frozen(x)).relu())) - y).square().mean()


def save_small(path, optimizer=None, **options):
    examples = tuple(torch.from_numpy(data[0]) for data in batches(1).values())
    oarlock.compile(Small(), examples, optimizer=optimizer or AdamW(RATE), **options).save(path)
    return path


def train(model, begin, end):
    data = batches(32)
    return [float(model(data["x"][step], data["y"][step])) for step in range(begin, end)]


def is_being_saved(folder):
    # Path.glob fails on a folder that vanishes.
    return bool(glob.glob(".*/shard*", root_dir=folder))


def listing(folder):
    return sorted(path.name for path in folder.iterdir())
