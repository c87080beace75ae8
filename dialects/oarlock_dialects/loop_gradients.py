"""The derivative of a loop: it keeps its variables, and a second loop goes back through them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from mlir import ir

from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.control_flow import in_block_order
from oarlock_dialects.dtypes import I64
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formulas import Term
from oarlock_dialects.ops import control
from oarlock_dialects.scopes import Scopes

Pairs = Iterable[tuple[ir.Value, ir.Value]]
# Takes seeds, sources and constants, and gives the sources' cotangents.
PullBack = Callable[
    [Pairs, Collection[ir.Value], Collection[ir.Value]], Mapping[ir.Value, ir.Value]
]


class LoopBody:
    """What one iteration computes, and from what."""

    def __init__(self, loop: ir.Operation) -> None:
        self._loop, scopes = loop, Scopes(loop.parent)
        self.carried, self.following, self._predicate = control.parts_of(loop)
        found: set[ir.Operation] = set()
        invariants: dict[ir.Value, None] = {}
        own = set(self.carried)
        pending = [*self.following, self._predicate]
        while pending:
            value = pending.pop()
            op = operations.producer(value)
            # A branch of the body counts as a part of it, even if no iteration changes it.
            if op is None or scopes.of(op) <= scopes.of(loop):
                invariants[value] = None
            elif value not in own and op not in found:
                found.add(op)
                pending += op.operands
        self.ops = in_block_order(found)
        self.invariants = list(invariants)
        self.starts = [value.owner.operands[0] for value in self.carried]

    def pull_back(
        self, cotangents: Mapping[ir.Value, ir.Value], active: Collection[ir.Value], sweep: PullBack
    ) -> Pairs:
        """`cotangents` are those of the variables after the last iteration."""
        limit = operations.attribute(self._loop, "limit")
        if limit is None:
            raise CompileError(
                f"{operations.where(self._loop)} has no gradient unless its length is bounded; "
                "give while_loop max_iterations, or put its inputs through stop_gradient"
            )
        indices = [index for index, value in enumerate(self.carried) if value in active]
        varied = [value for value in self.invariants if value in active]
        count, histories = self._keep_histories(limit)

        left = control.carry(count)
        ends = (
            cotangents.get(self.carried[i]) or ops.full_like(self.carried[i], 0) for i in indices
        )
        flowing = [control.carry(value) for value in ends]
        totals = [control.carry(ops.full_like(value, 0)) for value in varied]
        iteration = Term(left) - 1
        variables = [
            ops.gather(history, _row(iteration.value, like))
            for history, like in zip(histories, self.carried, strict=True)
        ]
        following = self._again(variables)
        seeds = zip((following[i] for i in indices), flowing, strict=True)
        found = sweep(
            seeds, [*(variables[i] for i in indices), *varied], [*variables, *self.invariants]
        )
        earlier = [found.get(variables[i]) or ops.full_like(variables[i], 0) for i in indices]
        sums = [
            ops.elementwise("add", total, found[value]) if value in found else total
            for total, value in zip(totals, varied, strict=True)
        ]
        carried = [left, *flowing, *totals]
        loop = control.repeat(
            carried, [iteration.value, *earlier, *sums], (iteration > 0).value, limit
        )
        sources = [*(self.starts[i] for i in indices), *varied]
        return [(x, control.leave(loop, n)) for n, x in enumerate(sources, 1) if x in active]

    def _keep_histories(self, limit: int) -> tuple[ir.Value, list[ir.Value]]:
        """Has the loop count its iterations, and stack the variables that each begins with."""
        old = self._loop
        carried, following = self.carried, list(self.following)
        with ir.InsertionPoint(old):
            count = control.carry(ops.full([], 0, I64))
            stacks = [
                control.carry(ops.full([limit, *tensors.shape(value)], 0, tensors.dtype(value)))
                for value in self.carried
            ]
            grown = [
                ops.scatter("replace", stack, value, _row(count, value))
                for stack, value in zip(stacks, self.carried, strict=True)
            ]
            following += [(Term(count) + 1).value, *grown]
            loop = control.repeat([*carried, count, *stacks], following, self._predicate, limit)
        old.result.replace_all_uses_with(loop.result)
        old.erase()
        total, *histories = (control.leave(loop, n) for n in range(len(carried), len(following)))
        return total, histories

    def _again(self, variables: Sequence[ir.Value]) -> list[ir.Value]:
        """The next values, from a copy of the body on other variables."""
        copies = dict(zip(self.carried, variables, strict=True))
        for op in self.ops:
            copy = op.clone(ir.InsertionPoint.current).operation
            for position, operand in enumerate(op.operands):
                copy.operands[position] = copies.get(operand, operand)
            copies.update(zip(op.results, copy.results, strict=True))
        return [copies.get(value, value) for value in self.following]


def _row(number: ir.Value, like: ir.Value) -> list[ir.Value | int]:
    return [ops.broadcast(number, tensors.shape(like), []), *range(tensors.rank(like))]
