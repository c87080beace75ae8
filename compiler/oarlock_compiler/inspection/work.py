"""Counts the arithmetic and the traffic of a kernel in linalg, as functions of the sizes."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.kernels.lower_to_linalg import BLOCKS, CONTRACTION, TF32
from oarlock_dialects import dtypes, operations, sizes, tensors
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.experts import GROUPED
from oarlock_dialects.program import returned
from oarlock_dialects.sizes import Size

_FLOAT_ARITHMETIC = {
    f"arith.{name}f"
    for name in ("add", "sub", "mul", "div", "rem", "neg", "maximum", "minimum", "maxnum", "minnum")
}
_FACTORS = {dtypes.BF16: "bf16", dtypes.F16: "f16"}


@dataclass(frozen=True)
class Work:
    flops: Size
    # The bytes that it needs of each operand, each counted once.
    reads: tuple[Size, ...]
    # What its products multiply: "f32", "tf32", "bf16", "f16" or "codes".
    factors: str


def count_work(kernel: ir.Operation) -> Work | None:
    """None for a kernel that is only declared."""
    if not len(kernel.regions[0].blocks):
        return None
    block = operations.body(kernel)
    arguments = set(block.arguments)
    flops: Size = 0
    factors = "f32"
    reads: dict[ir.Value, list[Size]] = defaultdict(list)
    for op in operations.ops_in(block):
        if op.name == "oar.load":
            reads[op.operands[0]].append(_bytes_needed(op.result))
            continue
        for operand in (value for value in op.operands if value in arguments):
            reads[operand].append(tensors.byte_count(operand))
        if op.name == "linalg.generic":
            steps = _iterations(op)
            body = operations.ops_in(operations.body(op))
            flops += steps * (2 if CONTRACTION in op.attributes else sum(map(_is_flop, body)))
            for read in (inner for inner in body if inner.name == "oar.read"):
                source = read.operands[0]
                reads[source].append(steps * tensors.dtype(source).itemsize)
        elif op.name in attending.TILED and op.result == returned(kernel)[-1]:
            wanted = [attending.result_name(value.owner.operation) for value in returned(kernel)]
            flops += 2 * attending.multiply_adds(op, wanted)
        elif op.name == GROUPED:
            flops += 2 * tensors.element_count(op.result) * tensors.shape(op.operands[0])[-1]
        if op.name in (*attending.TILED, GROUPED) or CONTRACTION in op.attributes:
            factors = _factors(op)
    needed = (
        sizes.minimum(sizes.total(reads[argument]), tensors.byte_count(argument))
        for argument in block.arguments
    )
    return Work(flops, tuple(needed), factors)


def _bytes_needed(loaded: ir.Value) -> Size:
    for use in loaded.uses:
        if use.owner.name == GROUPED and use.operand_number == 1:
            # Each row meets one matrix, so with few rows most of the stack is never read.
            rows, (matrices, *_) = tensors.shape(use.owner.operands[0])[0], tensors.shape(loaded)
            one = sizes.product(tensors.shape(loaded)[1:]) * tensors.dtype(loaded).itemsize
            return sizes.minimum(rows, matrices) * one
    return tensors.byte_count(loaded)


def _iterations(generic: ir.Operation) -> Size:
    extents: dict[int, Size] = {}
    for operand, indexing in zip(
        generic.operands, generic.attributes["indexing_maps"], strict=True
    ):
        extents.update(zip(_loops(indexing), tensors.shape(operand), strict=True))
    return sizes.product(extents.values())


@functools.cache
def _loops(indexing: ir.Attribute) -> tuple[int, ...]:
    return tuple(ir.AffineDimExpr(each).position for each in indexing.value.results)


def _is_flop(op: ir.Operation) -> bool:
    return op.name in _FLOAT_ARITHMETIC or str(op.name).startswith("math.")


def _factors(product: ir.Operation) -> str:
    if BLOCKS in product.attributes:
        return "codes"
    if TF32 in product.attributes or "tf32" in product.attributes:
        return "tf32"
    return _FACTORS.get(tensors.dtype(product.operands[0]), "f32")
