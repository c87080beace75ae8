"""Traces a NaN or an infinity in the results back to where it began."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from mlir import ir

from oarlock.verification.calls import Call
from oarlock.verification.excerpts import cut_out, whole
from oarlock.verification.findings import DivergenceError
from oarlock.verification.interpreting import Results, every_value, interpretable
from oarlock_dialects import dtypes, operations
from oarlock_dialects.dtypes import Array
from oarlock_dialects.program import Program, named_inputs, returned
from oarlock_dialects.rules import RULES, Kind, kind_of

_Test = Callable[[Array], bool]


def has_nan(data: Array) -> bool:
    return dtypes.is_float(data.dtype) and bool(np.isnan(data).any())


def has_infinity(data: Array) -> bool:
    return dtypes.is_float(data.dtype) and bool(np.isinf(data).any())


def any_result(test: _Test, results: Results) -> bool:
    return any(test(part) for parts in results.values() for part in parts)


def trace_origin(program: Program, call: Call, test: _Test, occasion: str) -> DivergenceError:
    """`test` holds of some result. Only what reaches one counts, and not what a mask discards."""
    program = interpretable(program)
    function, values = program.functions()[call.function], every_value(program, call)
    body = operations.ops_in(operations.body(function))
    order = {result: place for place, op in enumerate(body) for result in op.results}
    ends = [*returned(function), *(op.operands[1] for op in body if op.name == "oar.update")]
    origin = _earliest(ends, values, test, order)
    headline = f"The first {'NaN' if test is has_nan else 'infinity'} appears {occasion}."
    op = operations.producer(origin) if origin is not None else None
    if origin is None or op is None or op.name not in RULES:
        place = {} if origin is None else {"in": _describe(origin, function)}
        return DivergenceError(headline, place, whole(program, call))

    data = values[origin]
    bad = np.isnan(data) if test is has_nan else np.isinf(data)
    first = np.argwhere(bad)[0].tolist()
    details = {
        "in": _describe(origin, function),
        "result": f"{bad.sum()} of {bad.size} elements of {op.name}, the first at {first}",
    }
    if kind_of(op) == Kind.ELEMENTWISE:
        details["operands"] = ", ".join(str(values[v][tuple(first)]) for v in op.operands)
    if test is has_nan and (cause := _earliest(list(op.operands), values, has_infinity, order)):
        details["infinite since"] = _describe(cause, function)
    members = [] if op.name == "oar.state" else [op]
    return DivergenceError(
        headline, details, cut_out(program, members, [origin], values, call.dimensions)
    )


def _earliest(
    ends: list[ir.Value],
    values: Mapping[ir.Value, Array],
    test: _Test,
    order: Mapping[ir.Value, int],
) -> ir.Value | None:
    """Follows the latest of the affected values back, as far as it has affected operands."""
    found, candidates = None, ends
    while affected := [value for value in candidates if value in values and test(values[value])]:
        found = max(affected, key=lambda value: order.get(value, -1))
        op = operations.producer(found)
        candidates = list(op.operands) if op else []
    return found


def _describe(value: ir.Value, function: ir.Operation) -> str:
    op = operations.producer(value)
    if op is None:
        name = next(name for name, other in named_inputs(function).items() if other == value)
        return f"the input {name}"
    if kind_of(op) == Kind.STORED:
        return f"the {op.name.removeprefix('oar.')} {operations.attribute(op, 'name')}"
    return operations.where(op)
