"""What the tests of memory variants run on each rank. It is quick to import."""

import gc
import os
import warnings
from typing import NamedTuple
from unittest import mock

import mpi_jobs

import oarlock_runtime


class Run(NamedTuple):
    # Of each loss, and then of each state.
    bits: list[bytes]
    variants: list[int]


def train(path, capacities, batches, weights):
    """With each rank's `simt` capped, unless that is None. Returns the refusal if there is one."""
    gc.collect()
    capacity = {"OARLOCK_SIMT_MEMORY": str(capacities[mpi_jobs.rank()] or "")}
    with mock.patch.dict(os.environ, capacity), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the free memory holds only variant")
        try:
            step = oarlock_runtime.load(path, weights=weights)
        except oarlock_runtime.Error as error:
            return str(error)
        steps = [(step(**each).tobytes(), step.variant) for each in batches]
    states = [step._state[name].tobytes() for name in sorted(step._state.shapes)]
    return Run([loss for loss, _ in steps] + states, [variant for _, variant in steps])
