"""Computes the tensors that an artifact stores, by running `@prepare`."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from mlir import ir

from oarlock_compiler.artifact.plan import AbsentWeight, Weight
from oarlock_compiler.features.parameters import (
    BIND,
    PREPARE,
    WEIGHTLESS,
    Naming,
    entry_points_stored_ops,
    parameter_ops,
    stored_ops,
)
from oarlock_compiler.passes.kernels.derive_bind import extract_function
from oarlock_dialects import operations, tensors
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.dtypes import Array
from oarlock_dialects.interpreter import stored_value
from oarlock_dialects.mesh import Axes
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program, output_names, returned
from oarlock_dialects.ranks import Shards, run_on_mesh

_Sources = dict[str, tuple[int, ...]]


def prepare_weights(program: Program) -> list[Weight | AbsentWeight]:
    """In the order of first use, and then the constants that only `@bind` reads.

    None shares memory with the source model, which may change. The interpreter does the work, so
    that it needs no machine that can run the target's code.
    """
    functions = program.functions()
    prepare, bind = functions.get(PREPARE), functions.get(BIND)
    required = parameter_ops(program).keys() - set(Naming.of(program).optional)
    needed = entry_points_stored_ops(program)
    if bind:
        needed |= {name: op for name, op in stored_ops(bind).items() if name not in required}
    absent: set[str] = set()
    if program.get(WEIGHTLESS):
        absent = required | set(output_names(bind) if bind else ())
    prepared = _run_prepare(program, prepare, absent) if prepare else {}
    sources = _sources(prepare) if prepare else {}

    mesh = program.mesh()
    weights: list[Weight | AbsentWeight] = []
    for name, op in needed.items():
        shape = tuple(op.result.type.shape)
        if name in absent:
            weights.append(AbsentWeight(name, math.prod(shape) * tensors.dtype(op.result).itemsize))
        elif name in prepared:
            axes, data = prepared[name]
            weights.append(Weight(name, data, sources[name], tuple(map(mesh.index, axes))))
        else:
            data = np.array(stored_value(program, op), order="C")
            weights.append(Weight(name, data, {name: shape}))
    return weights


def _run_prepare(
    program: Program, prepare: ir.Operation, left_out: Collection[str]
) -> dict[str, tuple[Axes, Array]]:
    """One that differs along some mesh axes has a first axis that counts its shards."""
    results = zip(output_names(prepare), returned(prepare), strict=True)
    wanted = {name: value for name, value in results if name not in left_out}
    function = prepare
    if left_out:
        with CONTEXT, ir.Location.unknown():
            scratch = ir.Module.create()
            with ir.InsertionPoint(scratch.body):
                function = extract_function(PREPARE, wanted)
    computed = run_on_mesh(program, function, [], {})
    given = set(map(id, program.weights.values()))

    def dense_and_own(shards: Shards) -> Array:
        if shards.axes:
            return np.ascontiguousarray(np.stack(shards.parts))
        (data,) = shards.parts
        is_fresh = data.flags.owndata and id(data) not in given
        return data if is_fresh and data.flags.c_contiguous else np.array(data, order="C")

    # One at a time, so that the shards are not all held twice.
    computed.reverse()
    return {name: (computed[-1].axes, dense_and_own(computed.pop())) for name in wanted}


def _sources(prepare: ir.Operation) -> dict[str, _Sources]:
    sources: dict[ir.Value, _Sources] = {}
    for op in operations.ops_in(operations.body(prepare))[:-1]:
        own = (
            {attribute(op, "name"): tuple(op.result.type.shape)} if op.name == "oar.weight" else {}
        )
        sources[op.result] = own | {n: s for v in op.operands for n, s in sources[v].items()}
    results = zip(output_names(prepare), returned(prepare), strict=True)
    return {name: sources[value] for name, value in results}
