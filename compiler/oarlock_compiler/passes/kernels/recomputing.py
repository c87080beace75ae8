"""Finds the elementwise results that are better computed again than stored.

A backward sweep needs many steps of an activation or a norm. All are functions of one tensor, so
only that is kept.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from mlir import ir

from oarlock_dialects import operations
from oarlock_dialects.ops.arithmetic import ARITHMETIC
from oarlock_dialects.rules import RULES, Kind, kind_of

_LONGEST_FORMULA = 12
_MOST_KERNELS = 6
# These take tens of instructions, so only a forward and a backward kernel compute one.
_MOST_KERNELS_IF_COSTLY = 2
_MATHS = [name for name, op in ARITHMETIC.items() if op.is_approximated]
_COSTLY = frozenset(f"oar.{name}" for name in (*_MATHS, "rem", "threefry"))


def is_worth_recomputing(op: ir.Operation, kernels: int, times: Mapping[ir.Operation, int]) -> bool:
    """Whether it follows from at most one tensor of its size, which others need as well.

    `times` has each op's position in the block.
    """
    # Equal layers share arithmetic on positions, which any number of kernels had better repeat.
    reads_nothing = all(kind_of(operations.producer(v)) == Kind.GENERATED for v in op.operands)
    most = kernels if reads_nothing else _MOST_KERNELS
    if kernels > (_MOST_KERNELS_IF_COSTLY if op.name in _COSTLY else most):
        return False
    # What the formula reads, and how often.
    uses: Counter[ir.Value] = Counter()
    step: ir.Operation | None = op
    for _ in range(_LONGEST_FORMULA):
        if step is None or kind_of(step) != Kind.ELEMENTWISE or RULES[step.name].check(step):
            return False
        del uses[step.result]
        uses.update(value for value in step.operands if not _takes_no_room(value))
        if len(uses) <= 1 and all(len(operations.users(v)) > count for v, count in uses.items()):
            return True
        producers = filter(None, map(operations.producer, uses))
        step = max(producers, key=times.__getitem__, default=None)
    return False


def _takes_no_room(value: ir.Value) -> bool:
    op = operations.producer(value)
    return op is not None and (op.name == "oar.broadcast" or kind_of(op) == Kind.GENERATED)
