"""Splits an imported model, and compares it with the whole one."""

import dataclasses

import numpy as np
import torch
from mpi_jobs import shared_job

from oarlock.api import compile_source
from oarlock_compiler.contents import summary
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.sharding.request import ShardingRequest
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.ranks import simulate

RANDOM = np.random.default_rng(0)


def tokens(batch, length):
    """The first row is padded on the left."""
    mask = np.ones((batch, length), np.int64)
    mask[0, : length // 3] = 0
    return {"input_ids": RANDOM.integers(3, 101, (batch, length)), "attention_mask": mask}


def graph_of(source, mesh=None, sharding=None, precision=None):
    program = source.program.copy()
    if mesh:
        ShardingRequest.checked(mesh, sharding).record(program)
    pipeline.emit(program, "cpu", "graph", precision=precision)
    return program


def build(source, mesh, sharding, path, target="cpu", precision=None):
    copy = dataclasses.replace(source, program=source.program.copy())
    request = ShardingRequest.checked(mesh, sharding)
    artifact = compile_source(copy, target, precision, request=request)
    artifact.save(path)
    return artifact.summary()


def assert_simulation_matches(source, mesh, sharding, calls, precision=None):
    whole, split = (graph_of(source, *how, precision) for how in ((None, None), (mesh, sharding)))
    for inputs in calls:
        for shards, expected in zip(
            simulate(split, *inputs), Interpreter(whole)(*inputs), strict=True
        ):
            for actual in shards.parts:
                np.testing.assert_allclose(actual, expected, atol=1e-5)
    return summary.summarize(split)


def assert_ranks_match(model, mesh, path):
    """In the plain call and in generation."""
    job = shared_job(np.prod(list(mesh.values())))
    for size in ((3, 11), (1, 1), (2, 70)):
        inputs = tokens(*size)
        with torch.no_grad():
            expected = model(**{k: torch.from_numpy(v) for k, v in inputs.items()}).logits.numpy()
        seen = inputs["attention_mask"].astype(bool)
        np.testing.assert_allclose(
            job.run(path, **inputs)["logits"][seen], expected[seen], atol=1e-4
        )
    prompt = RANDOM.integers(3, 101, (3, 5))
    expected = model.generate(torch.from_numpy(prompt), max_new_tokens=6, do_sample=False)
    np.testing.assert_array_equal(job.generate(path, prompt, max_new_tokens=6), expected)
