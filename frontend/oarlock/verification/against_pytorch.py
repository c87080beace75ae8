"""Compares the imported graph with PyTorch, op by op."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from mlir import ir

from oarlock.verification import errors
from oarlock.verification.calls import Call
from oarlock.verification.errors import Difference, Tolerance
from oarlock.verification.excerpts import cone, cut_out
from oarlock.verification.findings import DivergenceError
from oarlock.verification.interpreting import Results, interpret
from oarlock_dialects import operations, tensors
from oarlock_dialects.dtypes import F8E4M3FN, Array
from oarlock_dialects.interpreter import Interpreter, stored_value
from oarlock_dialects.ops.control import CONTROL
from oarlock_dialects.program import Program

if TYPE_CHECKING:
    from oarlock.torch_import.witness import Witness


def check_import(program: Program, call: Call, witness: Witness) -> tuple[Results, int]:
    """Each op gets PyTorch's own operands, so errors do not add up. Random ones are not compared.

    Returns the results that follow from PyTorch's values, and how many of its ops were compared.
    """
    nodes = witness.take_marks(program)
    theirs, drawn = witness.run(call.inputs, _weights(program))
    values: dict[ir.Value, Array] = {}

    def observe(
        op: ir.Operation, operands: Sequence[Array], results: list[Array], _: Mapping[str, int]
    ) -> None:
        if op.name in CONTROL:
            return
        values.update(zip(op.operands, operands, strict=True))
        if op.results[0] in nodes:
            members = cone([op.result], lambda other: other == op or _is_part(other, nodes))
            expected = theirs[nodes[op.result]]
            difference = errors.compare(results[0], expected, Tolerance.of(members))
            if difference.is_too_large and nodes[op.result] not in drawn:
                raise _divergence(program, members, values, call, expected, difference)
            results[0] = expected

    results, compared = interpret(program, call, observe), set(nodes.values()) - drawn
    # Under other random numbers, the results say nothing of how far ours may move.
    return interpret(program, call) if drawn else results, len(compared)


def _is_part(op: ir.Operation, nodes: Mapping[ir.Value, str]) -> bool:
    return (
        len(op.results) == 1 and op.result not in nodes and op.name not in ("oar.state", *CONTROL)
    )


def _divergence(
    program: Program,
    members: list[ir.Operation],
    values: Mapping[ir.Value, Array],
    call: Call,
    expected: Array,
    difference: Difference,
) -> DivergenceError:
    excerpt = cut_out(program, members, [members[-1].result], values, call.dimensions)
    return DivergenceError(
        "The import differs from PyTorch.",
        {"in": operations.where(members[-1]), "result": difference.description},
        dataclasses.replace(excerpt, expected={"output0": expected}),
    )


def _weights(program: Program) -> dict[str, Array]:
    """As the PyTorch model would hold them. Those of an FP8 checkpoint are widened."""
    weights = dict(program.weights)
    interpreter = Interpreter(program)
    for op in operations.ops_in(operations.body(program.main())):
        if op.name != "oar.dequantize" or tensors.dtype(op.operands[0]) != F8E4M3FN:
            continue
        checks = [operations.producer(value, "oar.finite") for value in op.operands]
        stored = [
            check and operations.producer(check.operands[0], "oar.weight") for check in checks
        ]
        if (codes := stored[0]) and (scales := stored[1]):
            operands = [stored_value(program, codes), stored_value(program, scales)]
            weights[operations.attribute(codes, "name")] = interpreter.evaluate(op, operands, {})
    return weights
