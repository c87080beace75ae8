"""Replaces each `oar.gradient` by the ops of a backward sweep, from the ops' own rules."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NoReturn

from mlir import ir

from oarlock_dialects import dtypes, operations, ops, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.rules import RULES, Kind, kind_of

Cotangents = dict[ir.Value, ir.Value]


def differentiate(function: ir.Operation) -> bool:
    """Returns whether there was anything to do. It leaves unused ops behind."""
    body = operations.ops_in(operations.body(function))
    # Those with the same outputs and cotangents share a sweep. An inner derivative comes first.
    sweeps: dict[tuple[ir.Value, ...], list[ir.Operation]] = defaultdict(list)
    for op in body:
        if op.name == "oar.gradient":
            sweeps[tuple(op.operands)[1:]].append(op)
    for requests in sweeps.values():
        _, *operands = requests[0].operands
        half = len(operands) // 2
        variables = {request.operands[0] for request in requests}
        with ir.InsertionPoint(requests[0]), requests[0].location:
            found = pull_back(zip(operands[:half], operands[half:], strict=True), variables)
            for request in requests:
                result = found.get(request.operands[0])
                request.result.replace_all_uses_with(result or ops.full_like(request.result, 0))
    markers = [op for op in body if kind_of(op) == Kind.DERIVATIVE]
    for op in reversed(markers):
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
    return bool(markers)


def pull_back(
    seeds: Iterable[tuple[ir.Value, ir.Value]],
    sources: Collection[ir.Value],
    constants: Collection[ir.Value] = (),
) -> Cotangents:
    """The cotangents of `sources`, from those of some outputs. One that is zero is left out.

    The sweep goes no further back than the sources and the `constants`.
    """
    cotangents: Cotangents = {}
    for output, cotangent in seeds:
        _accumulate(cotangents, output, cotangent)
    active = set(sources)
    between = []
    for op in _ops_behind(list(cotangents), {*sources, *constants}):
        carries = any(dtypes.is_float(tensors.dtype(result)) for result in op.results)
        if carries and op.name != "oar.stop_gradient" and not active.isdisjoint(op.operands):
            active.update(op.results)
            between.append(op)
    for op in reversed(between):
        if any(result in cotangents for result in op.results):
            with op.location:
                for operand, cotangent in _through(op, cotangents, active):
                    _accumulate(cotangents, operand, cotangent)
    return {source: cotangents[source] for source in sources if source in cotangents}


def _through(
    op: ir.Operation, cotangents: Cotangents, active: Collection[ir.Value]
) -> Iterable[tuple[ir.Value, ir.Value]]:
    rules = RULES.get(op.name)
    if rules is None or not (rules.gradient or rules.has_smooth_decomposition):
        _refuse(op, f"{op.name} has no rule for one")
    cotangent = cotangents.pop(op.result)
    wanted = [
        (position, operand)
        for position, operand in enumerate(op.operands)
        if operand in active and tensors.element_count(operand) != 0
    ]
    for _, operand in wanted:
        if tensors.dtype(operand).itemsize == 1:
            _refuse(op, f"{tensors.dtype(operand)} cannot hold one")
    if tensors.element_count(cotangent) == 0:
        return []
    if rules.gradient is None:
        assert rules.decompose is not None
        sources = dict.fromkeys(operand for _, operand in wanted)
        return pull_back([(rules.decompose(op), cotangent)], sources, list(op.operands)).items()
    found = ((operand, rules.gradient(op, cotangent, position)) for position, operand in wanted)
    return [(operand, part) for operand, part in found if part is not None]


def _refuse(op: ir.Operation, reason: str) -> NoReturn:
    raise CompileError(
        f"{operations.where(op)} has no gradient: {reason}; "
        "keep it out of the derivative with stop_gradient"
    )


def _accumulate(cotangents: Cotangents, value: ir.Value, part: ir.Value) -> None:
    assert part.type == value.type, f"a gradient has the type {part.type}, and not {value.type}"
    cotangents[value] = (
        ops.elementwise("add", cotangents[value], part) if value in cotangents else part
    )


def _ops_behind(outputs: Sequence[ir.Value], ends: Collection[ir.Value]) -> list[ir.Operation]:
    """In the order of the block."""
    found: set[ir.Operation] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value not in ends and (op := operations.producer(value)) and op not in found:
            found.add(op)
            pending += op.operands
    return sorted(found, key=functools.cmp_to_key(_block_order))


def _block_order(first: ir.Operation, second: ir.Operation) -> int:
    return -1 if first.is_before_in_block(second) else 1
