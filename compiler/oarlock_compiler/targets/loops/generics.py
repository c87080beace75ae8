"""Reads a kernel's `linalg.generic` ops as loop nests over named loops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import BLOCKS, CONTRACTION, TF32, loop_name, rename
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.dtypes import F4E2M1FN, U8, DType, Number
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size


@dataclass(frozen=True, eq=False)
class Access:
    """An element of a kernel's operand, in terms of the loops. It is 0 if a guard is negative."""

    source: ir.Value
    offset: Size
    guards: tuple[Size, ...]
    # The operand's bytes hold two 4-bit codes each, and the offset counts those.
    is_packed: bool = False

    @staticmethod
    def of(op: ir.Operation, loops: list[str] | None = None) -> Access:
        """From an `oar.read`, or an `oar.load` whose axes are the given loops."""
        offset, *guards = attribute(op, "offset") + attribute(op, "guards")
        if loops is not None:
            axes = [loop_name(axis) for axis in range(len(loops))]
            offset, *guards = (rename(size, axes, loops) for size in (offset, *guards))
        element = getattr(op.result.type, "element_type", op.result.type)
        is_packed = tensors.dtype(op.operands[0]) == U8 and element == dtypes.to_mlir(F4E2M1FN)
        return Access(op.operands[0], offset, tuple(guards), is_packed)

    @property
    def dtype(self) -> DType:
        return F4E2M1FN if self.is_packed else tensors.dtype(self.source)

    @property
    def loops(self) -> frozenset[str]:
        return sizes.names_in((self.offset, *self.guards))


@dataclass(frozen=True)
class BlockScales:
    """The scales of a factor of a scaled matmul."""

    access: Access
    # How many of the factor's rows or columns share one (0 for all), and how many terms.
    lines: int
    terms: int


class LoopNest:
    """Parallel loops around some that are reduced, and what they read."""

    def __init__(
        self,
        op: ir.Operation,
        dtype: DType,
        inputs: Sequence[Access | None],
        ranges: Ranges,
        parallel: list[str],
        reduced: list[str],
    ) -> None:
        self.op, self.dtype, self.ranges = op, dtype, ranges
        # For each input, where it is in memory, or None if it is not there.
        self.inputs = list(inputs)
        self.parallel, self.reduced = parallel, reduced
        self.is_scaled = BLOCKS in op.attributes

    @property
    def scales(self) -> tuple[BlockScales | None, BlockScales | None]:
        """Of the left factor and the right."""
        blocks = attribute(self.op, BLOCKS, (0, 0, 0, 0))
        accesses = (access for access in self.inputs[2:] if access is not None)
        left, right = (
            BlockScales(next(accesses), lines, terms) if terms else None
            for lines, terms in (blocks[:2], blocks[2:])
        )
        return left, right

    def extent(self, loop: str) -> Size:
        return self.ranges.extents[loop]

    def count(self, loops: list[str]) -> Size:
        return sizes.product(map(self.extent, loops))


class Generic(LoopNest):
    def __init__(self, op: ir.Operation, ranges: Ranges) -> None:
        self.body = operations.body(op)
        self.is_contraction = CONTRACTION in op.attributes
        self.is_tf32 = TF32 in op.attributes
        # Which of the kernel's results it gives, unless it is a reduction.
        self.result_number = _result_number(op.result)
        identity = ops.splat_value(op.operands[len(op.operands) - 1])
        assert identity is not None
        self.identity: Number = identity

        extents: dict[str, Size] = {}
        inputs = []
        for operand, indexing in zip(op.operands, op.attributes["indexing_maps"], strict=True):
            loops = [loop_name(axis.position) for axis in indexing.value.results]
            extents.update(zip(loops, tensors.shape(operand), strict=True))
            load = producer(operand, "oar.load")
            inputs.append(Access.of(load, loops) if load else None)
        loops = [loop_name(position) for position in range(len(extents))]
        rank, dtype = tensors.rank(op.result), tensors.dtype(op.result)
        ranges = ranges.with_loops(extents)
        super().__init__(op, dtype, inputs[:-1], ranges, loops[:rank], loops[rank:])

    def accesses(self) -> list[Access]:
        reads = [Access.of(op) for op in operations.ops_in(self.body) if op.name == "oar.read"]
        return [access for access in self.inputs if access is not None] + reads

    def result_offset(self) -> Size:
        index = [sizes.dimension(loop) for loop in self.parallel]
        return sizes.flatten_index(index, tensors.shape(self.op.result))


def _result_number(value: ir.Value) -> int | None:
    for use in value.uses:
        if use.owner.name == "func.return":
            return int(use.operand_number)
        if use.owner.name in ("oar.reshape", "oar.cast"):
            return _result_number(use.owner.result)
    return None


@dataclass(frozen=True)
class Level:
    """What runs inside some parallel loops: reductions, then deeper levels and stores."""

    # Those that it adds to the levels around it.
    loops: list[str]
    reductions: list[Generic]
    results: list[Generic]


def levels_of(generics: Sequence[Generic]) -> list[Level]:
    """Outermost first. There are more than two only in a kernel that quantizes."""
    depths = sorted({len(generic.parallel) for generic in generics})
    levels = []
    for outer, depth in itertools.pairwise([0, *depths]):
        inside = [generic for generic in generics if len(generic.parallel) == depth]
        reductions = [generic for generic in inside if generic.result_number is None]
        results = [generic for generic in inside if generic.result_number is not None]
        levels.append(Level(generics[-1].parallel[outer:depth], reductions, results))
    return levels


def first_op(kernel: ir.Operation, *names: str) -> ir.Operation | None:
    return next((op for op in operations.ops_in(operations.body(kernel)) if op.name in names), None)


def generics_of(kernel: ir.Operation, ranges: Ranges) -> list[Generic]:
    """Each after those that it needs. The last gives the last result."""
    body = operations.ops_in(operations.body(kernel))
    generics = [Generic(op, ranges) for op in body if op.name == "linalg.generic"]
    if not generics:
        raise CompileError(f"{operations.where(kernel)} must be lowered to linalg first")
    return generics


def outer_and_inner_loops(generics: Sequence[Generic]) -> tuple[list[str], list[str]]:
    """The result's loops that are around all of the generics, and the others."""
    outer = min((generic.parallel for generic in generics), key=len)
    return outer, generics[-1].parallel[len(outer) :]


def goes_by_rows(generics: Sequence[Generic]) -> bool:
    """Whether lanes should run along the reductions, and not across the last outer loop."""
    *reductions, last = generics
    outer, inner = outer_and_inner_loops(generics)
    if inner or not outer:
        return True
    # The gathers that each way needs.
    along = across = 0
    for generic in reductions:
        if not generic.reduced:
            continue
        short = generic.ranges.at_most(generic.extent(generic.reduced[-1]), 3)
        for access in generic.accesses():
            along += short or sizes.slope(access.offset, generic.reduced[-1]) not in (0, 1)
            across += sizes.slope(access.offset, outer[-1]) not in (0, 1)
    narrow = last.ranges.at_most(last.extent(outer[-1]), 3)
    return along < across + (narrow and bool(reductions))
