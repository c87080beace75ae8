"""The `gpu.func` that a kernel becomes. docs/artifact-format.md gives its parameters."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from mlir import ir

from oarlock_compiler.backend import LaunchShape, shared_buffers
from oarlock_compiler.targets.gpu.description import Gpu
from oarlock_compiler.targets.gpu.image import KernelInfo, TensorMap
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.frame import record_failure
from oarlock_compiler.targets.loops.lanes import Lanes, lanes_type
from oarlock_compiler.targets.loops.memory import WIDEST_ACCESS, Pointer, held_as, pointer_type
from oarlock_compiler.targets.loops.position import Position
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.dtypes import BOOL, I64, DType
from oarlock_dialects.mesh import is_coordinate
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

# Address spaces, by LLVM's numbers. A parameter in the last is a tensor map, passed by value.
PRIVATE, GLOBAL, SHARED, CONSTANT = 0, 1, 3, 4
# The function of the source language that gives the start of a block's shared memory.
SHARED_MEMORY = "shared_memory"
# Attributes of a parameter.
NAME, ELEMENT, MAY_ALIAS = "oar.name", "oar.element", "oar.may_alias"
_BYTE: DType = np.dtype(np.int8)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A linalg kernel, from which one or more functions are built."""

    op: ir.Operation
    gpu: Gpu
    ranges: Ranges
    index_dtype: DType

    @property
    def buffers(self) -> list[ir.Value]:
        return [*operations.body(self.op).arguments, *returned(self.op)]


class Frame:
    has_aligned_buffers: ClassVar[bool] = True
    rounds_to_bf16: ClassVar[bool] = True

    def __init__(
        self, kernel: Kernel, threads: int, suffix: str = "", tensor_maps: Sequence[TensorMap] = ()
    ) -> None:
        self.gpu, self.ranges, self.index_dtype = kernel.gpu, kernel.ranges, kernel.index_dtype
        self.threads, self.converts_e4m3 = threads, kernel.gpu.converts_e4m3
        self.has_exp2 = kernel.gpu.has_exp2
        self.shared_bytes = 0
        self.is_persistent = False
        self._symbol = attribute(kernel.op, "sym_name") + suffix
        self._maps = tensor_maps
        self._dimensions: dict[str, Lanes] = {}
        self._reused: dict[tuple[str, int], int] = {}
        self._parameters: list[dict[str, object]] = []
        self._function = ir.Operation.create("gpu.func", regions=1).operation
        self._block = self._function.regions[0].blocks.append()

        operands, (*side_results, result) = (
            operations.body(kernel.op).arguments,
            returned(kernel.op),
        )
        self.operands = {
            value: self._buffer(f"operand{number}", tensors.dtype(value))
            for number, value in enumerate(operands)
        }
        self.results = [
            self._buffer(f"side_result{number}", tensors.dtype(value))
            for number, value in enumerate(side_results)
        ]
        self.result = self._buffer("result", tensors.dtype(result))
        self.results.append(self.result)
        for number in shared_buffers(kernel.op):
            self._parameters[number][MAY_ALIAS] = True
        self.scratch = self._buffer("scratch", _BYTE)
        self._error = self._buffer("error", I64)
        self.tensor_maps = [
            self._parameter(f"map{number}", pointer_type(CONSTANT))
            for number in range(len(tensor_maps))
        ]
        self._first_code = Lanes(self._parameter("first_code", lanes_type(I64)), I64)

    def _parameter(self, name: str, kind: ir.Type) -> ir.Value:
        self._parameters.append({NAME: name})
        return self._block.add_argument(kind, self._function.location)

    def _buffer(self, name: str, dtype: DType) -> Pointer:
        pointer = Pointer(self._parameter(name, pointer_type(GLOBAL)), dtype)
        element = lanes_type(_BYTE if dtype == BOOL else held_as(dtype))
        self._parameters[-1][ELEMENT] = ir.TypeAttr.get(element)
        return pointer

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with ir.InsertionPoint(self._block):
            yield
            ir.Operation.create("gpu.return")
        signature = ir.FunctionType.get([argument.type for argument in self._block.arguments], [])
        attributes = {
            "sym_name": self._symbol,
            "function_type": ir.TypeAttr.get(signature),
            "arg_attrs": self._parameters,
            "gpu.kernel": True,
            "known_block_size": ir.DenseI32ArrayAttr.get([self.threads, 1, 1]),
            "oar.buffers": len(self.operands) + len(self.results),
            "oar.shared_bytes": self.shared_bytes,
            "oar.persistent": self.is_persistent,
            "oar.tensor_maps": [dataclasses.asdict(entry) for entry in self._maps] or None,
        }
        for name, value in operations.to_attributes(attributes).items():
            self._function.attributes[name] = value

    def launch(
        self, blocks: Size, scratch_bytes: Size = 0, map_scalars: Sequence[Size] = ()
    ) -> LaunchShape:
        scalars = (*map(sizes.dimension, self._dimensions), *map_scalars)
        return LaunchShape(self._symbol, scalars, blocks, 1, scratch_bytes)

    def dimension(self, name: str) -> Lanes:
        if name not in self._dimensions:
            with ir.InsertionPoint.at_block_begin(self._block):
                spelled = name.replace(".", "_") if is_coordinate(name) else f"dim_{name}"
                given = Lanes(self._parameter(spelled, lanes_type(I64)), I64)
                self._dimensions[name] = given.resize(self.index_dtype)
        return self._dimensions[name]

    def zeros(self, dtype: DType, count: int) -> None:
        return None

    def report(self, failed: Lanes, number: int, value: Lanes, bound: Lanes) -> None:
        record_failure(self._error, self._first_code + number, failed, value, bound)

    def index(self, number: int) -> Lanes:
        return lanes.constant(number, self.index_dtype)

    def thread(self) -> Lanes:
        return self._along_x("gpu.thread_id")

    def grid(self) -> Lanes:
        return self._along_x("gpu.grid_dim")

    def _along_x(self, name: str) -> Lanes:
        axis = {"dimension": ir.Attribute.parse("#gpu<dim x>")}
        value = ir.Operation.create(name, [ir.IndexType.get()], attributes=axis).result
        return Lanes(value, I64).cast("arith.index_castui", self.index_dtype)

    def for_each_block(self, count: Lanes, body: Callable[[Lanes], object]) -> None:
        def step(block: Lanes, _: list[Lanes]) -> None:
            body(block)

        lanes.loop(self._along_x("gpu.block_id"), count, self.grid(), step)

    def for_each_item(self, count: Size, body: Callable[[Lanes], object]) -> None:
        """One item for each thread, in `ceil_div(count, threads)` blocks."""
        total = self.size(count)

        def block(number: Lanes) -> None:
            item = number * self.threads + self.thread()
            lanes.when(item < total, lambda: body(item))

        self.for_each_block((total + (self.threads - 1)) // self.threads, block)

    def size(self, size: Size) -> Lanes:
        return Position(self, self.ranges).size(size)

    def shared(self, dtype: DType, count: int, reused_as: str | None = None) -> Pointer:
        """An array in the block's shared memory, aligned to 16 bytes.

        It is new, unless one of its size was given the same name.
        """
        size, offset = (
            -(-count * dtype.itemsize // WIDEST_ACCESS) * WIDEST_ACCESS,
            self.shared_bytes,
        )
        if reused_as is not None:
            offset = self._reused.setdefault((reused_as, size), offset)
        self.shared_bytes = max(self.shared_bytes, offset + size)
        start = operations.create("oar.extern", [], [pointer_type(SHARED)], callee=SHARED_MEMORY)
        return (Pointer(start.result, _BYTE) + offset).to(dtype)

    def barrier(self) -> None:
        ir.Operation.create("gpu.barrier")


def describe(function: ir.Operation) -> KernelInfo:
    """What a device must know of a function that a `Frame` has built."""
    buffers = attribute(function, "oar.buffers")
    maps = tuple(TensorMap(**entry) for entry in attribute(function, "oar.tensor_maps", ()))
    scratch_and_error = 2
    return KernelInfo(
        attribute(function, "sym_name"),
        function.attributes["known_block_size"][0],
        attribute(function, "oar.shared_bytes"),
        attribute(function, "oar.persistent", False),
        buffers,
        len(operations.body(function).arguments) - buffers - scratch_and_error - len(maps),
        maps,
    )
