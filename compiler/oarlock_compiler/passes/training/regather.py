from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_compiler.passes.sharding.provenance import is_trained
from oarlock_compiler.passes.sharding.strategies import zero_stages
from oarlock_dialects import operations, tensors
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of

# On an all-gather: it keeps the op from being merged with an equal one.
TURN = "oar.turn"
_CHEAP = (Kind.VIEW, Kind.PIECEWISE, Kind.ELEMENTWISE, Kind.FUSED, Kind.BARRIER, Kind.REDUCTION)

# An op, and the position of one of its operands.
_Use = tuple[ir.Operation, int]


@dataclass(frozen=True)
class Regather(Pass):
    """Under ZeRO 3, gathers a parameter just before it is used, and again for the backward pass.

    The cheap work on it, such as quantizing, is then done again too.
    """

    name = "regather"
    # With more products than this between two uses, the parameter is not kept for the second.
    most_products: int = 2

    def run(self, program: Program) -> None:
        if 3 in zero_stages(program).values():
            for function in program.entry_points():
                self._regather(operations.ops_in(operations.body(function)))
            clean_up(program)

    def _regather(self, body: list[ir.Operation]) -> None:
        times = {op.results[0]: time for time, op in enumerate(body) if op.results}
        products = [time for time, op in enumerate(body) if has_factors(op)]
        for gather in [op for op in body if op.name == "oar.all_gather" and _reads_state(op)]:
            derived, uses = _follow(gather, times)
            if uses and all(user.results for user, _ in uses):
                for turn, run in enumerate(self._runs(uses, times, products)):
                    _rebuild_before(run, derived, turn)

    def _runs(
        self, uses: list[_Use], times: dict[ir.Value, int], products: Sequence[int]
    ) -> list[list[_Use]]:
        def products_before(use: _Use) -> int:
            return bisect.bisect(products, times[use[0].results[0]])

        uses = sorted(uses, key=lambda use: times[use[0].results[0]])
        runs = [uses[:1]]
        for earlier, use in itertools.pairwise(uses):
            if products_before(use) - products_before(earlier) > self.most_products + 1:
                runs.append([])
            runs[-1].append(use)
        return runs


def _reads_state(op: ir.Operation) -> bool:
    source = operations.producer(op.operands[0])
    while source is not None and len(source.operands) == 1 and not is_trained(source):
        source = operations.producer(source.operands[0])
    return source is not None and is_trained(source)


def _follow(gather: ir.Operation, times: dict[ir.Value, int]) -> tuple[set[ir.Value], list[_Use]]:
    """The values that come cheaply from its result alone, and the uses that others make of them."""
    derived, pending = {gather.result}, [gather.result]
    while pending:
        for user in operations.users(pending.pop()):
            is_own = all(v in derived or _is_generated(v) for v in user.operands)
            if is_own and kind_of(user) in _CHEAP and user.result not in derived:
                derived.add(user.result)
                pending.append(user.result)
    uses = (
        (use.owner.operation, use.operand_number)
        for value in sorted(derived, key=times.__getitem__)
        for use in value.uses
    )
    return derived, [use for use in uses if derived.isdisjoint(use[0].results)]


def _is_generated(value: ir.Value) -> bool:
    return kind_of(operations.producer(value)) == Kind.GENERATED


def _rebuild_before(uses: Sequence[_Use], derived: set[ir.Value], turn: int) -> None:
    copies: dict[ir.Value, ir.Value] = {}

    def copy(value: ir.Value) -> ir.Value:
        is_needed = value in derived or _is_generated(value)
        if is_needed and value not in copies:
            op = value.owner.operation
            is_gather = op.name == "oar.all_gather"
            operands = list(op.operands) if is_gather else list(map(copy, op.operands))
            with op.location:
                copies[value] = operations.rebuild(op, operands, tensors.shape(value))
            if is_gather:
                copies[value].owner.attributes[TURN] = operations.to_attribute(turn + 1)
        return copies.get(value, value)

    with ir.InsertionPoint(uses[0][0]):
        for user, position in uses:
            user.operands[position] = copy(user.operands[position])
