"""Calls of functions that a user supplies, and the einsum-like rules that say how they split."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mlir import ir

from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.sources import full
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.signatures import Factor, Role, Signature, signature, unsplit
from oarlock_dialects.sizes import Shape, format_shape

CUSTOM = "oar.custom"
_TENSOR = r"(\.\.\.)?[A-Za-z_]*"
_WHOLE = "_"


def custom(
    origin: str, inputs: Sequence[ir.Value], results: Sequence[ir.Type], **attributes: object
) -> list[ir.Value]:
    """An op for each result."""
    if len(results) == 1:
        return [operations.create(CUSTOM, inputs, results, origin=origin, **attributes).result]
    # As operands, the types follow every change that a pass makes to sizes and shares.
    operands = [
        *inputs,
        *(full(shape, 0, dtype) for shape, dtype in map(tensors.describe_type, results)),
    ]
    attributes |= {"origin": origin, "count": len(results)}
    return [
        operations.create(CUSTOM, operands, [kind], index=index, **attributes).result
        for index, kind in enumerate(results)
    ]


def inputs_of(op: ir.Operation) -> list[ir.Value]:
    return list(op.operands)[: len(op.operands) - attribute(op, "count", 0)]


def result_types(op: ir.Operation) -> list[ir.Type]:
    """Of all the function's results, and not just this op's."""
    return [value.type for value in list(op.operands)[len(inputs_of(op)) :] or [op.result]]


def parse_rule(rule: str) -> tuple[list[str], list[str]]:
    """The letters of each operand and of each result."""
    given, arrow, made = rule.replace(" ", "").partition("->")
    operands, results = given.split(",") if given else [], made.split(",")
    problem = f"the sharding rule {rule!r}"
    if not arrow or not all(re.fullmatch(_TENSOR, term) for term in (*operands, *results)):
        raise CompileError(
            f'{problem} must be like "mk,kn->mn" or "..._,_->..._": a letter for each axis that '
            "may be split, _ for one that may not, and ... for leading axes"
        )
    for term in (*operands, *results):
        if any(term.count(letter) > 1 for letter in term if letter.isalpha()):
            raise CompileError(f"{problem} repeats a letter in {term}")
    first, *others = (set(term) - {_WHOLE} for term in results)
    if any(letters != first for letters in others):
        raise CompileError(f"{problem} must give every result the same letters; write _ for others")
    if not first <= set(given):
        raise CompileError(f"{problem} splits an axis of a result that no operand has")
    return operands, results


def rule_factors(
    rule: str, inputs: Sequence[Shape], results: Sequence[Shape]
) -> list[list[Factor]]:
    """For each operand and then each result. A letter that the results lack is summed over."""
    given, made = parse_rule(rule)
    problem = f"the sharding rule {rule!r} does not suit " + " -> ".join(
        ", ".join(map(format_shape, shapes)) for shapes in (inputs, results)
    )
    if (len(given), len(made)) != (len(inputs), len(results)):
        raise CompileError(f"{problem}: it needs a term for each tensor")
    shapes = [*inputs, *results]
    labels = [_labels(term, len(shape)) for term, shape in zip(given + made, shapes, strict=True)]
    known: dict[str, Factor] = {}
    factors = []
    for names, shape in zip(labels, shapes, strict=True):
        if len(names) != len(shape):
            raise CompileError(f"{problem}: a rank differs")
        for name, size in zip(names, shape, strict=True):
            role = Role.PARALLEL if name in labels[-1] else Role.REDUCED
            if name != _WHOLE and known.setdefault(name, Factor(size, role)).size != size:
                raise CompileError(
                    f"{problem}: one axis has the sizes {known[name].size} and {size}"
                )
        factors.append(
            [known.get(n) or unsplit(size) for n, size in zip(names, shape, strict=True)]
        )
    return factors


def _labels(term: str, rank: int) -> list[str]:
    letters = term.removeprefix("...")
    leading = range(len(letters) - rank, 0) if letters != term else ()
    return [*map(str, leading), *letters]


def _signature(op: ir.Operation) -> Signature:
    inputs = [tensors.shape(value) for value in inputs_of(op)]
    results = [tensors.describe_type(kind)[0] for kind in result_types(op)]
    if (rule := attribute(op, "rule")) is None:
        factors = [list(map(unsplit, shape)) for shape in (*inputs, *results)]
    else:
        factors = rule_factors(rule, inputs, results)
    return signature(*factors[: len(op.operands)], factors[len(inputs) + attribute(op, "index", 0)])


define("custom", Rules(Kind.CUSTOM, signature=_signature))
