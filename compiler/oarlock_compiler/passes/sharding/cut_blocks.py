"""Rewrites an op on blocks of codes, where devices share a block, as one on parts of the blocks.

Each part keeps its block's scale, so the codes are those of one device.
"""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.passes.sharding.projection import Assignment, cut_blocks
from oarlock_dialects import layouts, ops, tensors
from oarlock_dialects.formats import WHOLE, Block, block_counts
from oarlock_dialects.operations import attribute, rebuild
from oarlock_dialects.ops.blocks import Blocking
from oarlock_dialects.signatures import Blocks, Dimension, Signature


def in_smaller_blocks(op: ir.Operation, found: Signature, assignment: Assignment) -> ir.Value:
    parts = {}
    for blocks in cut_blocks(found, assignment):
        layout = assignment[blocks.factor]
        divisors = (n for n in range(blocks.extent, 1, -1) if blocks.extent % n == 0)
        parts[blocks] = next((n for n in divisors if layouts.in_blocks(layout, n)), 1)

    def finer(block: Block, scales: tuple[Dimension, ...]) -> tuple[Block, Block]:
        """The smaller block, and how many of those make one of the old."""
        pairs = list(zip(block, scales, strict=True))
        new = tuple(parts.get(d, n) if isinstance(d, Blocks) else n for n, d in pairs)
        return new, tuple(1 if n == WHOLE else old // n for old, n in zip(block, new, strict=True))

    if op.name == "oar.amax":
        block, ratios = finer(attribute(op, "block"), found.tensors[-1])
        return ops.amax(ops.amax(op.operands[0], block), ratios)

    operands, changed = list(op.operands), {}
    sides = [
        (side, name) for side, name in enumerate(("lhs_block", "rhs_block")) if attribute(op, name)
    ]
    first = 2 if op.name in ("oar.scaled_matmul", "oar.quantize_randomly") else 1
    for position, (side, name) in enumerate(sides or [(0, "block")], first):
        changed[name], ratios = finer(attribute(op, name), found.tensors[position])
        repeats = Blocking(block_counts(tensors.shape(operands[side]), changed[name]), ratios)
        operands[position] = repeats.join(repeats.repeat(operands[position]))
    return rebuild(op, operands, tensors.shape(op.result), **changed)
