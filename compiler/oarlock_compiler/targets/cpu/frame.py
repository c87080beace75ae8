"""The function that a kernel becomes, with the signature that the runtime calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from mlir import ir
from mlir.dialects import llvm

from oarlock_compiler.backend import shared_buffers
from oarlock_compiler.targets.cpu.processor import Processor
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.frame import record_failure
from oarlock_compiler.targets.loops.lanes import Lanes, lanes_type
from oarlock_compiler.targets.loops.memory import Pointer, pointer_type
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.dtypes import I64, DType
from oarlock_dialects.program import finish_function, new_function, returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

_SCRATCH_ALIGNMENT = 64


class Frame:
    """What a kernel's code can reach: `kernel(buffers, scalars, begin, end, scratch, error)`.

    The code goes into a second function that takes each buffer as an argument, because only there
    can LLVM be told that the result overlaps no operand.
    """

    has_aligned_buffers: ClassVar[bool] = False
    rounds_to_bf16: ClassVar[bool] = False
    converts_e4m3 = has_exp2 = False
    index_dtype = I64

    def __init__(
        self, symbol: str, kernel: ir.Operation, processor: Processor, ranges: Ranges
    ) -> None:
        self.processor = processor
        self.ranges = ranges
        self.scratch_bytes: Size = 0
        # The dimensions that the code has used, in the order of their scalars after the first.
        self.dimensions: dict[str, Lanes] = {}
        self._name = symbol
        self._zero_bytes = 0
        self._shared = shared_buffers(kernel)

        self._body = new_function(f"{self._name}.body", private=True)
        block = operations.body(self._body)
        arguments = list(operations.body(kernel).arguments)
        pointers = [
            Pointer(block.add_argument(pointer_type(), kernel.location), tensors.dtype(value))
            for value in (*arguments, *returned(kernel))
        ]
        self.operands = dict(zip(arguments, pointers, strict=False))
        self.results, self.result = pointers[len(arguments) :], pointers[-1]
        scalars, begin, end, self._scratch, error = (
            block.add_argument(kind, kernel.location) for kind in _signature()[1:]
        )
        self.begin, self.end = Lanes(begin, I64), Lanes(end, I64)
        self._scalars, self._error = Pointer(scalars, I64), Pointer(error, I64)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with ir.InsertionPoint(operations.body(self._body)):
            yield
        finish_function(self._body, [])
        self._body.attributes["llvm.linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
        kinds = [argument.type for argument in operations.body(self._body).arguments]
        exclusive = [
            {"llvm.noalias": kind == pointer_type() and number not in self._shared}
            for number, kind in enumerate(kinds[:-1])
        ]
        self._body.attributes["arg_attrs"] = operations.to_attribute([*exclusive, {}])
        self._build_entry()
        if self._zero_bytes:
            self._build_zeros()

    def dimension(self, name: str) -> Lanes:
        if name not in self.dimensions:
            with ir.InsertionPoint.at_block_begin(operations.body(self._body)):
                self.dimensions[name] = (self._scalars + (1 + len(self.dimensions))).load()
        return self.dimensions[name]

    def for_each_item(self, count: Size, body: Callable[[Lanes], object]) -> None:
        def step(item: Lanes, _: list[Lanes]) -> None:
            body(item)

        lanes.loop(self.begin, self.end, 1, step)

    def lanes_of(self, dtype: DType) -> int:
        return self.processor.vector_bytes // dtype.itemsize

    def scratch(self, dtype: DType, count: int) -> Pointer:
        """Memory of this thread's own. It comes before any block of dynamic size."""
        assert isinstance(self.scratch_bytes, int)
        start = Pointer(self._scratch, np.dtype(np.int8)) + self.scratch_bytes
        self.scratch_bytes += (
            sizes.ceil_div(count * dtype.itemsize, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        )
        return start.to(dtype)

    def last_scratch(self, dtype: DType, count: Size) -> Pointer:
        start = self.scratch(dtype, 0)
        self.scratch_bytes += count * dtype.itemsize
        return start

    def zeros(self, dtype: DType, count: int) -> Pointer:
        self._zero_bytes = max(self._zero_bytes, count * dtype.itemsize)
        return Pointer(llvm.mlir_addressof(pointer_type(), f"{self._name}.zeros"), dtype)

    def report(self, failed: Lanes, number: int, value: Lanes, bound: Lanes) -> None:
        record_failure(self._error, self._scalars.load() + number, failed, value, bound)

    def _build_entry(self) -> None:
        entry = new_function(self._name)
        block = operations.body(entry)
        buffers, *rest = (block.add_argument(kind, entry.location) for kind in _signature())
        with ir.InsertionPoint(block):
            count = len(self.operands) + len(self.results)
            slots = (Pointer(buffers, I64) + slot for slot in range(count))
            pointers = [llvm.load(pointer_type(), slot.address) for slot in slots]
            callee = {"callee": ir.FlatSymbolRefAttr.get(f"{self._name}.body")}
            ir.Operation.create("func.call", [], [*pointers, *rest], callee)
        finish_function(entry, [])

    def _build_zeros(self) -> None:
        kind = f"tensor<{self._zero_bytes}xi8>"
        llvm.GlobalOp(
            ir.Type.parse(f"!llvm.array<{self._zero_bytes} x i8>"),
            f"{self._name}.zeros",
            ir.Attribute.parse("#llvm.linkage<internal>"),
            value=ir.Attribute.parse(f"dense<0> : {kind}"),
            constant=True,
            alignment=_SCRATCH_ALIGNMENT,
        )


def _signature() -> Sequence[ir.Type]:
    pointer, integer = pointer_type(), lanes_type(I64)
    return [pointer, pointer, integer, integer, pointer, pointer]
