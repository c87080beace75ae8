"""What an artifact says of the variants of a training step under a memory limit."""

from __future__ import annotations

from typing import Any

from mlir import ir

from oarlock_compiler.artifact import plan
from oarlock_compiler.artifact.words import WordWriter
from oarlock_compiler.passes.budget.holdings import (
    Holdings,
    Variant,
    budgeted_sizes,
    holdings_of,
    variants_of,
)
from oarlock_compiler.passes.budget.writing import choices_in
from oarlock_compiler.passes.sharding.auto.goal import Evaluate, Goal
from oarlock_dialects import sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program

SECTION = "variants"
_VERSION = 1


def encode_variants(program: Program, whole: plan.Plan) -> bytes | None:
    """The section by which the runtime picks a variant: runtime/src/variants.c reads it."""
    evaluate, limit = budgeted_sizes(program), Goal.of(program).memory_limit
    if evaluate is None or limit is None:
        return None
    variants = variants_of(program)
    held = [_planned_holdings(function, evaluate) for group in variants for function in group]
    if not held or max(each.total for each in held) > limit:
        raise CompileError(f"the plan has not been fitted to the memory limit of {limit} bytes")
    words = WordWriter()
    for number in (_VERSION, limit, len(variants)):
        words.integer(number)
    for entry, holdings in zip(whole.entry_points, held, strict=True):
        words.integer(holdings.weights + holdings.state)
        for dimension in entry.dimensions:
            words.integer(evaluate(sizes.dimension(dimension.name)))
    return bytes(words.data)


def summarize_memory(program: Program) -> dict[str, Any] | None:
    """The summary's `memory`. In a pipeline, a variant's figures are its fullest position's."""
    evaluate, variants, goal = budgeted_sizes(program), variants_of(program), Goal.of(program)
    if evaluate is None or not variants or "oar.arena" not in program.main().attributes:
        return None
    described = ([_describe(function, evaluate) for function in group] for group in variants)
    return {
        "limit": goal.memory_limit,
        "sizes": goal.all_sizes(program),
        "variants": [max(group, key=lambda each: each["bytes"]) for group in described],
    }


def _planned_holdings(function: ir.Operation, evaluate: Evaluate) -> Holdings:
    return holdings_of(function, evaluate, evaluate(attribute(function, "oar.arena")[0]))


def _describe(function: ir.Operation, evaluate: Evaluate) -> dict[str, Any]:
    holdings, variant = _planned_holdings(function, evaluate), Variant.of(function)
    assert variant is not None
    choices: dict[str, list[object]] = {"recomputed": [], "offloaded": [], "offloaded_states": []}
    for choice in choices_in(function):
        count = sum(evaluate(tensors.byte_count(result)) for result in choice.op.results)
        choices[choice.kind].append({"where": choice.subject, "bytes": count})
    return {
        "bytes": holdings.total,
        "weight_bytes": holdings.weights,
        "state_bytes": holdings.state,
        "arena_bytes": holdings.arena,
        "argument_bytes": holdings.arguments,
        "relative_time": variant.seconds / variant.plain_seconds if variant.plain_seconds else 1.0,
        **choices,
    }
