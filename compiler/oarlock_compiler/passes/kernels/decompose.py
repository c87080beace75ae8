from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import ops, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES, Kind, kind_of

# With fewer features than this in each group, most of a register tile would be empty.
_FEWEST_FEATURES = 4


@dataclass(frozen=True)
class Decompose(Pass):
    """Replaces fused ops by primitives, and contractions too thin for tiles by reductions.

    Those are depthwise convolutions, products with one column, and batches of single rows.
    """

    name = "decompose"

    def run(self, program: Program) -> None:
        rewrite(program, *SIMPLIFICATIONS, _decompose)


def _decompose(op: ir.Operation) -> ir.Value | None:
    rules = RULES[op.name]
    if rules.decompose is None or not (rules.kind == Kind.FUSED or _is_thin(op)):
        return None
    if op.name == "oar.conv" and kind_of(producer(op.operands[1])) not in (None, Kind.STORED):
        # Every pixel reads the whole kernel, with its lanes along the channels.
        op.operands[1] = ops.materialize(op.operands[1])
    return rules.decompose(op)


def _is_thin(contraction: ir.Operation) -> bool:
    *_, rows, columns = tensors.shape(contraction.result)
    if contraction.name != "oar.conv":
        return columns == 1 or (rows == 1 and tensors.rank(contraction.operands[1]) > 2)
    groups = attribute(contraction, "groups")
    assert isinstance(columns, int)
    return columns == 1 or (groups > 1 and columns // groups < _FEWEST_FEATURES)
