from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.rewriting import clean_up, rewrite
from oarlock_dialects import dtypes, operations, ops, tensors
from oarlock_dialects.control_flow import confine
from oarlock_dialects.ops import control
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.scopes import Scopes, can_fail, conditions_in, has_control_flow


@dataclass(frozen=True)
class SimplifyControl(Pass):
    """Folds constant predicates, and drops the variables that a loop does not need or change.

    Weights, positions and what follows from them alone lose their `oar.enter`, so that later passes
    know them inside a branch as they do outside. An op that can fail stays where it was.
    """

    name = "simplify-control"

    def run(self, program: Program) -> None:
        main = program.main()
        if not has_control_flow(main):
            return
        _fold_known_branches(main)
        clean_up(program)
        while any(map(_drop_variables, _named(main, control.REPEAT)[::-1])):
            clean_up(program)
        _expose_constants(main)
        rewrite(program, *SIMPLIFICATIONS)


def _named(function: ir.Operation, *names: str) -> list[ir.Operation]:
    return [op for op in operations.ops_in(operations.body(function)) if op.name in names]


def _fold_known_branches(function: ir.Operation) -> None:
    for op in _named(function, control.ENTER, control.MERGE):
        *sources, predicate = op.operands
        if (known := ops.splat_value(predicate)) is not None:
            op.result.replace_all_uses_with(sources[0 if known else -1])


def _drop_variables(loop: ir.Operation) -> bool:
    carried, following, predicate = control.parts_of(loop)
    leaves = []
    for index, op in control.leaves_of(loop):
        if following[index] == carried[index]:
            op.result.replace_all_uses_with(carried[index].owner.operands[0])
            op.erase()
        else:
            leaves.append((index, op))
    for index, value in enumerate(carried):
        if following[index] == value:
            for user, position in [(use.owner, use.operand_number) for use in value.uses]:
                if user.operation != loop or position != index:
                    user.operands[position] = value.owner.operands[0]

    carried, following, predicate = control.parts_of(loop)
    needed = _needed(loop, [predicate, *(carried[index] for index, _ in leaves)])
    kept = [index for index, value in enumerate(carried) if value in needed]
    if len(kept) == len(carried):
        return False
    if leaves:
        with ir.InsertionPoint(loop), loop.location:
            limit = operations.attribute(loop, "limit")
            parts = ([values[index] for index in kept] for values in (carried, following))
            smaller = control.repeat(next(parts), next(parts), predicate, limit)
            for index, op in leaves:
                op.result.replace_all_uses_with(control.leave(smaller, kept.index(index)))
    return True


def _needed(loop: ir.Operation, ends: list[ir.Value]) -> set[ir.Value]:
    """Those values, and what they follow from in this iteration or an earlier one."""
    following = dict(zip(*control.parts_of(loop)[:2], strict=True))
    found: set[ir.Value] = set()
    while ends:
        if (value := ends.pop()) not in found and (op := operations.producer(value)):
            found.add(value)
            ends += [following[value]] if value in following else op.operands
    return found


def _expose_constants(function: ir.Operation) -> None:
    body, before = operations.ops_in(operations.body(function)), Scopes(function)
    fallible = [(op, conditions_in(before.of(op))) for op in body if can_fail(op)]
    constants: set[ir.Value] = set()
    for op in body:
        if op.name == control.ENTER and op.operands[0] in constants:
            if not _may_be_predicate(op.result):
                op.result.replace_all_uses_with(op.operands[0])
        elif _adds_no_data(op) and constants.issuperset(op.operands):
            constants.update(op.results)
    after = Scopes(function)
    order = {op.operands[1]: place for place, op in enumerate(body) if op.name == control.ENTER}
    for op, lost in [(op, had - after.of(op)) for op, had in fallible]:
        for condition in sorted(lost, key=lambda each: (order[each.predicate], each.holds)):
            confine(op, *condition)


def _may_be_predicate(value: ir.Value) -> bool:
    return tensors.describe_type(value.type) == ((), dtypes.BOOL)


def _adds_no_data(op: ir.Operation) -> bool:
    return kind_of(op) not in (None, Kind.DERIVATIVE, Kind.CUSTOM) and op.name != "oar.state"
