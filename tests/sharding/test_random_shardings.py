"""Random graphs under random shardings. Their sizes from 1 up leave shares uneven and empty."""

import numpy as np
import pytest
from compiled import assert_close, finish
from mpi_jobs import shared_job
from random_programs import random_program
from random_shardings import MESHES, assert_partition_matches, shard_at_random

from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.recipes import SCHEMES
from oarlock_dialects import dtypes, ops
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.ops.scaled_products import Factor
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.sizes import evaluate
from oarlock_dialects.tensors import dtype, shape


def check(mesh, seed):
    program, calls = random_program(seed, steps=16)
    assert_partition_matches(program, calls, MESHES[mesh], seed, density=(0.15, 0.5)[seed % 2])


@pytest.mark.parametrize("mesh", MESHES)
def test_random_graphs(mesh):
    for seed in range(6):
        check(mesh, 100 * list(MESHES).index(mesh) + seed)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES)
def test_many_random_graphs(mesh):
    for seed in range(1000, 1100):
        check(mesh, seed)


def attention_program(random):
    """With any of the op's options, and some rows that are all hidden."""
    with ProgramBuilder() as builder:
        keys = builder.dimension("keys", 1, 20, 5)
        queries = keys if random.random() < 0.7 else 3
        sizes = [(queries, 4), (keys, 4), (keys, 3)]
        factors = [builder.input(f"x{n}", [3, *dims], dtypes.F32) for n, dims in enumerate(sizes)]
        noise = builder.input("noise", [3, queries, keys], dtypes.F32)
        terms = {"bias": noise, "mask": ops.compare("gt", noise, ops.full_like(noise, -0.2))}
        terms = {name: term for name, term in terms.items() if random.random() < 0.6}
        if "mask" in terms and random.random() < 0.5:
            terms["fill"] = ops.full_like(noise, -3)
        flags = {name: random.random() < 0.4 for name in ("causal", "empty_is_nan", "partial")}
        turned = ops.rotary(factors[0], *(ops.elementwise(f, factors[0]) for f in ("cos", "sin")))
        result = ops.attention(turned, *factors[1:], 0.5, **terms, **flags)
        return finish(builder, [result]), [*factors, noise], {"keys": (1, 7, 12)}


def codes_program(random):
    scheme = SCHEMES[str(random.choice(list(SCHEMES)))]
    with ProgramBuilder() as builder:
        terms, columns = (int(random.choice([6, 70, 256, 600])) for _ in range(2))
        x = builder.input("x", [builder.dimension("rows", 1, 9, 4), terms], dtypes.F32)
        weight = builder.weight("w", random.standard_normal((terms, columns), np.float32))
        right = ops.quantize_as(weight, scheme.weights, 0, must_be_finite=True)
        left = ops.quantize_as(x, scheme.activations or scheme.weights)
        product = ops.scaled_matmul(Factor.of(left), Factor.of(right))
        codes = left.codes
        codes = ops.through_bytes(codes) if dtype(codes) == dtypes.F4E2M1FN else codes
        outputs = [product, ops.bitcast(codes, dtypes.U8), left.wide()]
        return finish(builder, outputs), [x], {"rows": (1, 5)}


def check_family(build, mesh, seed):
    random = np.random.default_rng(seed)
    program, inputs, bindings = build(random)
    ((name, values),) = bindings.items()
    calls = [
        [
            random.standard_normal([evaluate(n, {name: value}) for n in shape(x)], np.float32)
            for x in inputs
        ]
        for value in values
    ]
    assert_partition_matches(program, calls, MESHES[mesh], seed, density=0.7)


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("build", [attention_program, codes_program])
@pytest.mark.parametrize("seeds", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_ops_that_pytorch_lacks(build, mesh, seeds):
    for seed in range(seeds):
        check_family(build, mesh, 1000 * list(MESHES).index(mesh) + seed)


def check_compiled(mesh, seed, folder, target="cpu"):
    program, calls = random_program(seed, steps=14)
    expected = [Interpreter(program)(*inputs) for inputs in calls]
    shard_at_random(program, MESHES[mesh], seed, density=0.4)
    write_artifact(pipeline.compile_program(program, target), path := folder / f"{seed}.oar")
    job = shared_job(np.prod(list(MESHES[mesh].values())))
    for inputs, wanted in zip(calls, expected, strict=True):
        outputs = job.run(path, *inputs)
        for pair in zip(outputs if isinstance(outputs, tuple) else [outputs], wanted, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize(("mesh", "target"), [("3", "cpu"), ("2x2", "cpu"), ("2", "simt")])
@pytest.mark.parametrize("seeds", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_random_graphs_on_real_ranks(mesh, target, seeds, tmp_path):
    for seed in range(seeds):
        check_compiled(mesh, 100 * list(MESHES).index(mesh) + seed, tmp_path, target)
