"""Reads a kernel's `linalg.generic` ops as loop nests over named loops."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.kernels.loops import loop_name, rename
from oarlock_compiler.passes.kernels.lower_to_linalg import CONTRACTION
from oarlock_dialects import operations, ops, sizes, tensors
from oarlock_dialects.dtypes import DType, Number
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size


@dataclass(frozen=True, eq=False)
class Access:
    """An element of a kernel's operand, in terms of the loops. It is 0 if a guard is negative."""

    source: ir.Value
    offset: Size
    guards: tuple[Size, ...]

    @staticmethod
    def of(op: ir.Operation, loops: list[str] | None = None) -> Access:
        """From an `oar.read`, or an `oar.load` whose axes are the given loops."""
        offset, *guards = attribute(op, "offset") + attribute(op, "guards")
        if loops is not None:
            axes = [loop_name(axis) for axis in range(len(loops))]
            offset, *guards = (rename(size, axes, loops) for size in (offset, *guards))
        return Access(op.operands[0], offset, tuple(guards))

    @property
    def dtype(self) -> DType:
        return tensors.dtype(self.source)

    @property
    def loops(self) -> frozenset[str]:
        return sizes.names_in((self.offset, *self.guards))


class Generic:
    def __init__(self, op: ir.Operation, ranges: Ranges) -> None:
        self.op = op
        self.body = operations.body(op)
        self.is_contraction = CONTRACTION in op.attributes
        self.dtype = tensors.dtype(op.result)
        identity = ops.splat_value(op.operands[len(op.operands) - 1])
        assert identity is not None
        self.identity: Number = identity

        extents: dict[str, Size] = {}
        # For each input, where it is in memory, or None if it is not there.
        self.inputs: list[Access | None] = []
        for operand, indexing in zip(op.operands, op.attributes["indexing_maps"], strict=True):
            loops = [loop_name(axis.position) for axis in indexing.value.results]
            extents.update(zip(loops, tensors.shape(operand), strict=True))
            load = producer(operand, "oar.load")
            self.inputs.append(Access.of(load, loops) if load else None)
        self.inputs.pop()
        self.ranges = ranges.with_loops(extents)
        loops = [loop_name(position) for position in range(len(extents))]
        self.parallel = loops[: tensors.rank(op.result)]
        self.reduced = loops[tensors.rank(op.result) :]

    def extent(self, loop: str) -> Size:
        return self.ranges.extents[loop]

    def count(self, loops: list[str]) -> Size:
        return sizes.product(map(self.extent, loops))

    def accesses(self) -> list[Access]:
        reads = [Access.of(op) for op in operations.ops_in(self.body) if op.name == "oar.read"]
        return [access for access in self.inputs if access is not None] + reads

    def result_offset(self) -> Size:
        index = [sizes.dimension(loop) for loop in self.parallel]
        return sizes.flatten_index(index, tensors.shape(self.op.result))
