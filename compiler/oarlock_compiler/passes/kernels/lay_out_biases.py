from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from oarlock_compiler.passes.placement import DevicePass
from oarlock_dialects import ops
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.attending import named_operands
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.tensors import rank


@dataclass(frozen=True)
class LayOutBiases(DevicePass):
    """Stores a bias that is looked up for each query and key with its queries adjacent.

    That suits a kernel with a lane for each query. Such a bias is in memory anyway, but it is
    slower to write this way, so several attentions must share it.
    """

    name = "lay-out-biases"

    def run(self, program: Program) -> None:
        own = self.own_ops(program.main())
        # A gradient's kernel has a lane for each key.
        if any(op.name == "oar.flash_gradient" for op in own):
            return
        biases = (named_operands(op).get("bias") for op in own if op.name == "oar.flash")
        readers = Counter(term for bias in biases if bias for term in _looked_up(bias))
        for term, count in readers.items():
            if count > 1:
                _store_transposed(term)


class _Term(NamedTuple):
    value: ir.Value
    # Its axes over the keys and over the queries.
    axes: tuple[int, ...]


def _looked_up(bias: ir.Value) -> list[_Term]:
    """The gathers that it is computed from, element by element."""
    found, pending, seen = [], [_Term(bias, (rank(bias) - 1, rank(bias) - 2))], set()
    while pending:
        value, axes = term = pending.pop()
        if (op := producer(value)) is None or term in seen:
            continue
        seen.add(term)
        if op.name == "oar.transpose":
            order = attribute(op, "permutation")
            pending.append(_Term(op.operands[0], tuple(order[axis] for axis in axes)))
        elif op.name == "oar.broadcast" and set(axes) <= set(kept := attribute(op, "axes")):
            pending.append(_Term(op.operands[0], tuple(map(kept.index, axes))))
        elif kind_of(op) == Kind.ELEMENTWISE:
            pending += [_Term(operand, axes) for operand in op.operands]
        elif producer(op.operands[0] if op.name == "oar.reshape" else value, "oar.gather"):
            found.append(term)
    return found


def _store_transposed(term: _Term) -> None:
    value, axes = term
    uses = [(use.owner.operation, use.operand_number) for use in value.uses]
    order, op = [*(n for n in range(rank(value)) if n not in axes), *axes], value.owner.operation
    with ir.InsertionPoint.after(op), op.location:
        stored = ops.transpose(ops.materialize(ops.transpose(value, order)), inverse(order))
    for user, position in uses:
        user.operands[position] = stored
