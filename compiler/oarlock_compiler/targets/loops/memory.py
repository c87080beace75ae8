"""Pointers to elements. Bools are bytes in memory, and narrow floats are integers everywhere."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from mlir import ir
from mlir.dialects import llvm

from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes, Operand, lanes_type
from oarlock_dialects import dtypes, scalars
from oarlock_dialects.dtypes import BOOL, I32, DType

# How LLVM's dialect marks an index of a getelementptr that is an operand.
_DYNAMIC_INDEX = -(2**31)
# The most bytes that a GPU thread moves at once, and so the most alignment that is of any use.
WIDEST_ACCESS = 16


def held_as(dtype: DType) -> DType:
    """The type of the registers that hold these values."""
    if dtypes.is_narrow_float(dtype):
        return np.dtype(f"int{8 * dtype.itemsize}")
    return dtypes.signless(dtype)


def pointer_type(space: int = 0) -> ir.Type:
    return llvm.PointerType.get(space)


def vector_alignment(dtype: DType, width: int | None) -> int:
    return min(WIDEST_ACCESS, dtype.itemsize * (width or 1))


@dataclass(frozen=True, eq=False)
class Pointer:
    """An access that is `aligned` has its `vector_alignment`; any other, that of one element."""

    address: ir.Value
    dtype: DType

    @property
    def _stored(self) -> DType:
        return np.dtype(np.int8) if self.dtype == BOOL else held_as(self.dtype)

    def __add__(self, offset: Operand) -> Pointer:
        """A vector of offsets gives a vector of pointers, for `gather`."""
        if not isinstance(offset, Lanes):
            offset = lanes.constant(offset)
        kind = self.address.type
        kind = ir.VectorType.get([offset.width], kind) if offset.width else kind
        attributes = {
            "rawConstantIndices": ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
            "elem_type": ir.TypeAttr.get(lanes_type(self._stored)),
        }
        operands = [self.address, offset.value]
        op = ir.Operation.create("llvm.getelementptr", [kind], operands, attributes)
        return Pointer(op.result, self.dtype)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.address, dtype)

    def differs(self, other: Pointer) -> Lanes:
        return Lanes(llvm.icmp(llvm.ICmpPredicate.ne, self.address, other.address), BOOL)

    def unless(self, condition: Lanes, other: Pointer) -> Pointer:
        return Pointer(scalars.select(condition.value, other.address, self.address), self.dtype)

    def load(
        self, width: int | None = None, mask: Lanes | None = None, aligned: bool = False
    ) -> Lanes:
        """Lanes that the mask leaves out are zero, and their memory is not touched."""
        if mask is not None:
            return self._masked("llvm.intr.masked.load", mask)
        kind = lanes_type(self._stored, width)
        alignment = vector_alignment(self.dtype, width if aligned else None)
        return self._held(llvm.load(kind, self.address, alignment=alignment), width)

    def gather(self, offsets: Lanes, mask: Lanes | None) -> Lanes:
        mask = lanes.constant(True, BOOL, offsets.width) if mask is None else mask
        return (self + offsets)._masked("llvm.intr.masked.gather", mask)

    def store(self, value: Lanes, mask: Lanes | None = None, aligned: bool = False) -> None:
        value = value.cast("arith.extui", self._stored) if self.dtype == BOOL else value
        if mask is None:
            alignment = vector_alignment(self.dtype, value.width if aligned else None)
            llvm.store(value.value, self.address, alignment=alignment)
        else:
            operands = [value.value, self.address, mask.value]
            ir.Operation.create("llvm.intr.masked.store", [], operands, self._alignment())

    def prefetch(self) -> None:
        """Into the second-level cache. Any address will do, mapped or not."""
        for_reading, second_level, of_data = (lanes.constant(n, I32).value for n in (0, 2, 1))
        arguments = [self.address, for_reading, second_level, of_data]
        llvm.call_intrinsic(None, "llvm.prefetch.p0", arguments, [], ir.DenseI32ArrayAttr.get([]))

    def _masked(self, name: str, mask: Lanes) -> Lanes:
        zeros = lanes.constant(0, self._stored, mask.width).value
        op = ir.Operation.create(
            name, [zeros.type], [self.address, mask.value, zeros], self._alignment()
        )
        return self._held(op.result, mask.width)

    def _alignment(self) -> dict[str, ir.Attribute]:
        return {"alignment": ir.IntegerAttr.get(lanes_type(I32), self._stored.itemsize)}

    def _held(self, value: ir.Value, width: int | None) -> Lanes:
        stored = Lanes(value, self._stored, width)
        return stored.compare("ne", 0) if self.dtype == BOOL else stored
