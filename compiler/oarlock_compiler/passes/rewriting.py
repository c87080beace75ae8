"""Rewrites a graph in one forward sweep, so that a pass stays linear in the size of the graph."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from oarlock_compiler.passes.base import run_upstream
from oarlock_dialects import operations
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES

# Builds and returns a value that equals the op's result, or returns None and builds nothing.
Pattern = Callable[[ir.Operation], ir.Value | None]


def rewrite(program: Program, *patterns: Pattern) -> None:
    """Tries the patterns on each graph op, its operands first. New ops are tried in their turn."""
    for function in program.functions().values():
        for block in function.regions[0]:
            _rewrite_block(block, patterns)
    clean_up(program)


def rewrite_if_any(program: Program, name: str, pattern: Pattern) -> None:
    """A pattern for the ops of one name, which most programs lack."""
    if has_op(program, name):
        rewrite(program, lambda op: pattern(op) if op.name == name else None)


def has_op(program: Program, name: str) -> bool:
    """Whether a function has a graph op of that name."""
    bodies = (block for function in program.functions().values() for block in function.regions[0])
    return any(op.name == name for block in bodies for op in operations.ops_in(block))


def clean_up(program: Program) -> None:
    """Erases the `oar` ops that nothing uses, and merges those that are equal."""
    program.erase_unused()
    run_upstream("cse", program.module.operation)


def _rewrite_block(block: ir.Block, patterns: tuple[Pattern, ...]) -> None:
    pending = [op for op in reversed(operations.ops_in(block)) if op.name in RULES]
    known = {op.result for op in pending}
    while pending:
        op = pending.pop()
        if not operations.is_used(op.result):
            continue
        with ir.InsertionPoint(op), op.location:
            for pattern in patterns:
                if (replacement := pattern(op)) is not None:
                    break
            else:
                continue
        assert replacement.type == op.result.type, f"a pattern changed the type of {op}"
        pending += reversed(_new_producers(replacement, known))
        op.result.replace_all_uses_with(replacement)
        _erase_unused(op, known)


def _new_producers(value: ir.Value, known: set[ir.Value]) -> list[ir.Operation]:
    """The ops behind a value that a pattern has just built, operands first."""
    op = operations.producer(value)
    if op is None or value in known or op.name not in RULES:
        return []
    known.add(value)
    return [new for operand in op.operands for new in _new_producers(operand, known)] + [op]


def _erase_unused(op: ir.Operation, known: set[ir.Value]) -> None:
    """Patterns count users, so dead ops must go at once."""
    dead = [op]
    while dead:
        op = dead.pop()
        operands = set(op.operands)
        known.discard(op.result)
        op.erase()
        for operand in operands:
            if operand in known and not operations.is_used(operand):
                dead.append(operand.owner.operation)
