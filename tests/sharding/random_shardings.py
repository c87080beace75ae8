"""Gives a program random shardings, and compares its partitioned form with the whole one."""

import random

from compiled import assert_close
from mlir import ir

from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.merge_collectives import MergeCollectives
from oarlock_compiler.passes.sharding.partition import Partition
from oarlock_compiler.passes.sharding.propagate import PropagateShardings
from oarlock_dialects import operations, ops, shardings
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.ranks import simulate
from oarlock_dialects.tensors import rank

MESHES = {
    "2": {"x": 2},
    "3": {"x": 3},
    "2x2": {"x": 2, "y": 2},
    "2x2x2": {"x": 2, "y": 2, "z": 2},
}


def random_sharding(generator, value, mesh):
    spec = [[] for _ in range(rank(value))]
    for axis in generator.sample(list(mesh), len(mesh)):
        if spec and generator.random() < 0.8:
            generator.choice(spec).append(axis)
    return shardings.spell(axes or (None if generator.random() < 0.3 else ()) for axes in spec)


def shard_at_random(program, mesh, seed, density):
    """`density` is the share of the tensors that get an annotation or a constraint."""
    generator, body = random.Random(seed), operations.body(program.main())
    annotating.declare_mesh(program, annotating.check_mesh(mesh))
    results = [op.result for op in operations.ops_in(body) if op.results]
    with CONTEXT, ir.Location.unknown():
        for value in (*body.arguments, *results):
            if generator.random() >= density:
                continue
            sharding, op = random_sharding(generator, value, mesh), operations.producer(value)
            if (op is None or op.name in ("oar.weight", "oar.state")) and generator.random() < 0.6:
                annotating.note(value, sharding)
                continue
            uses = [(use.owner, use.operand_number) for use in value.uses]
            with ir.InsertionPoint.after(op) if op else ir.InsertionPoint.at_block_begin(body):
                constrained = ops.shard(value, sharding)
            for user, position in uses:
                if (user.name, position) != ("oar.update", 0):
                    user.operands[position] = constrained


def simulated_at_random(program, mesh, seed, density):
    """A function like the interpreter. All devices must give the same bits."""
    program, state = program.copy(), {}
    shard_at_random(program, mesh, seed, density)
    for step in (PropagateShardings(), Partition(), MergeCollectives()):
        step.apply(program)

    def call(*inputs):
        outputs = simulate(program, *inputs, state=state)
        assert all(len({part.tobytes() for part in each.parts}) == 1 for each in outputs)
        return [each.parts[0] for each in outputs]

    return call


def assert_partition_matches(program, calls, mesh, seed, density, tolerance=2e-5):
    sharded = simulated_at_random(program, mesh, seed, density)
    for inputs in calls:
        for actual, expected in zip(sharded(*inputs), Interpreter(program)(*inputs), strict=True):
            assert_close(actual, expected, tolerance)
