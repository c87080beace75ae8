"""Computes the tensors that an artifact stores, by running `@prepare`."""

from __future__ import annotations

import numpy as np
from mlir import ir

from oarlock_compiler.artifact.plan import Weight
from oarlock_compiler.passes.kernels.hoist_weights import PREPARE
from oarlock_dialects import operations
from oarlock_dialects.interpreter import Interpreter, stored_value
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program, output_names, returned
from oarlock_dialects.rules import Kind, kind_of


def stored_ops(function: ir.Operation) -> dict[str, ir.Operation]:
    """The function's weights and states, by name."""
    body = operations.ops_in(operations.body(function))
    return {attribute(op, "name"): op for op in body if kind_of(op) == Kind.STORED}


def prepare_weights(program: Program) -> list[Weight]:
    """In the order of first use. None shares memory with the source model, which may change.

    The interpreter does the work, so that it needs no machine that can run the target's code.
    """
    prepared: dict[str, Weight] = {}
    if prepare := program.functions().get(PREPARE):
        results = Interpreter(program).run(prepare, [], {})
        sources = _sources(prepare)
        for name, value, data in zip(
            output_names(prepare), returned(prepare), results, strict=True
        ):
            is_fresh = data.flags.owndata and data.flags.c_contiguous
            prepared[name] = Weight(
                name, data if is_fresh else np.array(data, order="C"), sources[value]
            )

    weights = []
    available = Program(
        program.module, {**program.weights, **{n: w.data for n, w in prepared.items()}}
    )
    for name, op in stored_ops(program.main()).items():
        data = stored_value(available, op)
        weights.append(
            prepared.get(name) or Weight(name, np.array(data, order="C"), {name: data.shape})
        )
    return weights


def _sources(prepare: ir.Operation) -> dict[ir.Value, dict[str, tuple[int, ...]]]:
    sources: dict[ir.Value, dict[str, tuple[int, ...]]] = {}
    for op in operations.ops_in(operations.body(prepare))[:-1]:
        own = (
            {attribute(op, "name"): tuple(op.result.type.shape)} if op.name == "oar.weight" else {}
        )
        sources[op.result] = own | {n: s for v in op.operands for n, s in sources[v].items()}
    return sources
