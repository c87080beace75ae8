from __future__ import annotations

import math
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.placement import DevicePass, is_fallback
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

_FEWEST_ELEMENTS = 1 << 16
_PART_ELEMENTS = 1 << 14
_PART_TERMS = 192
# Fewer parts of a matmul do not pay for the launch that joins them.
_FEWEST_PRODUCTS = 4


@dataclass(frozen=True)
class SplitSums(DevicePass):
    """Cuts a long reduction or matmul with few results into equal parts, for threads to share.

    A second reduction joins the parts. Their number follows from the sizes alone, so the result
    does not depend on the threads. Only a static factor of the length is split off.
    """

    name = "split-sums"
    most_parts: int = 64
    # With more results than these, a reduction and a matmul keep all threads busy as they are.
    most_sums: int = 256
    most_products: int = 96 * 96

    def run(self, program: Program) -> None:
        changed, ranges = False, program.ranges()
        for function in program.entry_points():
            found = list(filter(self._has_few_results, self.own_ops(function)))
            constants = find_constants(function) if found else set()
            for op in (op for op in found if list(op.operands)[-1] not in constants):
                split = self._split_reduction if op.name == "oar.reduce" else self._split_matmul
                with ir.InsertionPoint(op), op.location:
                    if (joined := split(op, ranges)) is not None:
                        op.result.replace_all_uses_with(ops.cast(joined, tensors.dtype(op.result)))
                        changed = True
        if changed:
            clean_up(program)

    def _has_few_results(self, op: ir.Operation) -> bool:
        most = {"oar.reduce": self.most_sums, "oar.matmul": self.most_products}.get(op.name)
        # The backend would be asked anew about the parts of an op that it has refused.
        if most is None or is_fallback(op):
            return False
        count = tensors.element_count(op.result)
        return isinstance(count, int) and count <= most

    def _count_parts(self, length: Size, most: int) -> int:
        """The largest divisor up to `most`."""
        factor = math.gcd(*(coefficient for coefficient, _ in sizes.terms(length)))
        counts = range(min(most, self.most_parts), 1, -1)
        return next((count for count in counts if factor % count == 0), 1)

    def _split_reduction(self, op: ir.Operation, ranges: Ranges) -> ir.Value | None:
        source, kind, axes = op.operands[0], attribute(op, "kind"), attribute(op, "axes")
        elements, element = ranges.example(tensors.element_count(source)), tensors.dtype(source)
        reduced, kept = tensors.shape(source)[: len(axes)], tensors.shape(op.result)
        # Rows that are reduced apart are shared out as they are, and narrow parts would be rounded.
        is_leading = axes == tuple(range(len(axes)))
        if elements < _FEWEST_ELEMENTS or not is_leading or dtypes.is_narrow_float(element):
            return None
        # Parts of whole rows keep the addresses of what is broadcast along them simple.
        for cut in [len(reduced)] if kept else [len(reduced) - 1, len(reduced)]:
            length = sizes.product(reduced[:cut])
            if (count := self._count_parts(length, elements // _PART_ELEMENTS)) > 1:
                shape = [count, length // count, *reduced[cut:], *kept]
                inner = range(1, len(shape) - len(kept))
                parts = ops.reduce(kind, ops.reshape(source, shape), inner)
                is_rounded = kind == "sum" and element == dtypes.F32
                return ops.reduce(kind, ops.cast(parts, dtypes.F64) if is_rounded else parts, [0])
        return None

    def _split_matmul(self, op: ir.Operation, ranges: Ranges) -> ir.Value | None:
        left, right = op.operands
        if tensors.rank(left) != 2:
            return None
        (rows, depth), columns = tensors.shape(left), tensors.shape(right)[1]
        count = self._count_parts(depth, ranges.example(depth) // _PART_TERMS)
        if count < _FEWEST_PRODUCTS:
            return None
        left = ops.transpose(ops.reshape(left, [rows, count, depth // count]), [1, 0, 2])
        factors = [left, ops.reshape(right, [count, depth // count, columns])]
        wide = dtypes.widened(tensors.dtype(left))
        return ops.reduce("sum", operations.rebuild(op, factors, [count, rows, columns], wide), [0])
