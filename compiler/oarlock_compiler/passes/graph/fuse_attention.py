from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.scores import NearMissError, Scores
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.remarks import explain, remark
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import dtypes, operations, ops, tensors
from oarlock_dialects.program import Program
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import Kind, kind_of

# Each op, and which of its operands is the result of the one before.
Chain = list[tuple[ir.Operation, int]]
_LONGEST_CHAIN = 24
# The last three are followed only to give a remark.
_REARRANGING = ("oar.reshape", "oar.transpose", "oar.slice", "oar.concat", "oar.pad")


@dataclass(frozen=True)
class FuseAttention(Pass):
    """Makes one `oar.attention` of each softmax that stands between two matmuls.

    Between them may be views, casts, scales, a soft cap, biases, masks and dropout, in any order
    that means the same as the op. Anything else is left as it is, with a remark that says why.
    """

    name = "fuse-attention"

    def run(self, program: Program) -> None:
        ranges, is_changed = program.ranges(), False
        causes = []
        for op in operations.ops_in(operations.body(program.main())):
            if cause := _not_the_pattern(op):
                causes.append((operations.where(op), f"not fused as attention: {cause}"))
            elif op.name == "oar.softmax":
                try:
                    is_changed |= _fuse(op, ranges)
                except NearMissError as miss:
                    remark(program, self.name, op, f"attention is not fused: {miss}")
                    is_changed = True
        explain(program, self.name, causes)
        if is_changed:
            rewrite(program, *SIMPLIFICATIONS)


def _carries_scores(op: ir.Operation) -> bool:
    return kind_of(op) == Kind.ELEMENTWISE or op.name in _REARRANGING


def _upstream(chain: Chain, seen: set[ir.Value]) -> Iterator[tuple[ir.Operation, Chain]]:
    """Each matmul from which such ops lead to the start of a chain."""
    user, position = chain[0]
    op = operations.producer(user.operands[position])
    if op is None or op.result in seen or len(chain) > _LONGEST_CHAIN:
        return
    seen.add(op.result)
    if op.name == "oar.matmul":
        yield op, chain
    elif _carries_scores(op):
        for position in range(len(op.operands)):
            yield from _upstream([(op, position), *chain], seen)


def _downstream(value: ir.Value, chain: Chain, seen: set[ir.Value]) -> Chain | None:
    for use in value.uses:
        op, longer = use.owner.operation, [*chain, (use.owner.operation, use.operand_number)]
        if op.name == "oar.matmul":
            return longer
        if _carries_scores(op) and op.result not in seen and len(chain) < _LONGEST_CHAIN:
            seen.add(op.result)
            if found := _downstream(op.result, longer, seen):
                return found
    return None


def _not_the_pattern(op: ir.Operation) -> str | None:
    """For what a user may take for attention, though it is no softmax between two matmuls."""
    if op.name not in ("oar.softmax", "oar.exp"):
        return None
    has_first, has_second = any(_upstream([(op, 0)], set())), _downstream(op.result, [], set())
    if op.name == "oar.exp":
        is_summed = any(user.name == "oar.reduce" for user in operations.users(op.result))
        is_like = has_first and has_second and is_summed
        return "its softmax is written out with exp and a sum; call softmax" if is_like else None
    steps = f"at most {_LONGEST_CHAIN} elementwise ops and views"
    if not has_first:
        return f"no matmul leads to the softmax through {steps}"
    return None if has_second else f"the softmax leads to no matmul through {steps}"


def _fuse(softmax: ir.Operation, ranges: Ranges) -> bool:
    after = _downstream(softmax.result, [], set())
    if after is None:
        return False
    misses = []
    for first, before in _upstream([(softmax, 0)], set()):
        try:
            _replace(first, before, after, ranges)
        except NearMissError as miss:
            misses.append(miss)
        else:
            return True
    if misses:
        raise misses[0]
    return False


def _replace(first: ir.Operation, before: Chain, after: Chain, ranges: Ranges) -> None:
    for what, chain in (("scores", before), ("weights", after)):
        if any(len(operations.users(op.operands[position])) > 1 for op, position in chain):
            raise NearMissError(f"its {what} have another use, so they must be stored")
    element = tensors.dtype(first.operands[0])
    if not dtypes.is_float(element) or element.itemsize not in (2, 4):
        raise NearMissError(f"it computes in {element}")
    *between, (second, position) = before + after
    softmax = before[-1][0]
    with ir.InsertionPoint(second), softmax.location:
        scores = Scores(first)
        for step in between:
            scores.absorb(*step)
        result = scores.attend(second, position)
        keys = tensors.shape(second.operands[0])[-1]
        if not ranges.at_most(1, keys):
            # A sum over no keys is 0, unlike one over keys that are all hidden.
            count = ops.size(keys, tensors.shape(result))
            has_keys = ops.compare("gt", count, ops.full_like(count, 0))
            result = ops.select(has_keys, result, ops.full_like(result, 0))
    second.result.replace_all_uses_with(result)
