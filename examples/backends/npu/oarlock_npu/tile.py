"""From Oarlock's linalg kernels to loops over tiles. What cannot be tiled raises the reason."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import (
    CompileError,
    LaunchShape,
    Pass,
    Program,
    declare_kernel,
    launched_kernels,
    new_code_module,
)
from oarlock_compiler.targets.loops.generics import Access, Generic, generics_of
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.dtypes import F32
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import sizes_attribute
from oarlock_npu import dialect
from oarlock_npu.chip import CHIP, TILE

_VECTOR_FUNCTIONS = {
    "arith.addf": "add",
    "arith.subf": "sub",
    "arith.mulf": "mul",
    "arith.divf": "div",
    "arith.maximumf": "max",
    "arith.minimumf": "min",
}
# The loop along a tile's rows, its columns or the terms of a sum. With None, there is only one.
_Axis = str | None


@dataclass(frozen=True)
class Tile(Pass):
    """Makes an `npu.kernel` of each linalg kernel: a product, elementwise ops, or both."""

    name = "npu-tile"

    def run(self, program: Program) -> None:
        ranges, code = program.ranges(), new_code_module(program, "builtin.module")
        for name, kernel in launched_kernels(program).items():
            with ir.InsertionPoint(operations.body(code)), kernel.location:
                scalars = _Tiling(kernel, ranges).build(name)
                declare_kernel(kernel, [LaunchShape(name, scalars, work=1)])


def tile_alone(kernel: ir.Operation, ranges: Ranges) -> Program:
    """A new program with only this kernel's code."""
    with kernel.context, kernel.location:
        program = Program(ir.Module.create())
        with ir.InsertionPoint(operations.body(new_code_module(program, "builtin.module"))):
            _Tiling(kernel, ranges).build("trial")
    return program


class _Tiling:
    def __init__(self, kernel: ir.Operation, ranges: Ranges) -> None:
        *reductions, self.result = generics = generics_of(kernel, ranges)
        self.product = reductions[0] if reductions else None
        self.buffers = list(operations.body(kernel).arguments)
        self.extents = generics[0].ranges.extents
        accesses = [access for generic in generics for access in generic.accesses()]
        if not all(generic.is_contraction for generic in reductions):
            raise CompileError("the chip reduces only in its matrix unit")
        if {self.result.dtype, *map(tensors.dtype, self.buffers)} != CHIP.dtypes:
            raise CompileError("the chip has only float32")
        if any(access.guards for access in accesses):
            raise CompileError("the DMA engine cannot pad an operand")

        # All rows of a tile share the right factor, and all columns share the left.
        left, right = (f.loops for f in accesses[:2]) if self.product else ((), ())
        outer, self.columns = _split_last(self.result.parallel)
        if self.columns in left:
            raise CompileError("the matrix unit needs the same left factor for all columns")
        rows = [
            loop
            for loop in outer
            if loop not in right and all(sizes.slope(a.offset, loop) is not None for a in accesses)
        ]
        _, self.rows = _split_last(rows)
        self.outer = [loop for loop in outer if loop != self.rows]

    def build(self, name: str) -> tuple[Size, ...]:
        """Returns the dimensions that a launch must pass."""
        kernel = dialect.with_body("kernel", sym_name=name)
        body = ir.InsertionPoint(operations.body(kernel))
        with body, self._loops(self.outer, 1), self._loops([self.columns, self.rows], TILE):
            tile = self._elementwise(self._multiply(self.product) if self.product else None)
            window = self._window(self.result.result_offset(), self.rows, self.columns)
            operations.create("npu.store", [tile], [], buffer=len(self.buffers), **window)
        used = {name for op in operations.nested_ops(kernel) for name in dialect.names_used(op)}
        scalars = sorted(used - self.extents.keys())
        kernel.attributes["scalars"] = operations.to_attribute(scalars)
        return tuple(map(sizes.dimension, scalars))

    def _multiply(self, product: Generic) -> ir.Value:
        left, right = product.accesses()
        taps, terms = _split_last(product.reduced)
        sums = dialect.new_tile("fill", value=operations.scalar_attribute(0, F32))
        with self._loops(taps, 1), self._loops([terms], TILE):
            factors = self._load(left, self.rows, terms), self._load(right, terms, self.columns)
            operations.create("npu.matmul", [sums, *factors], [])
        return sums

    def _elementwise(self, sums: ir.Value | None) -> ir.Value:
        """Runs the scalar body on whole tiles, and makes each only when it is needed."""
        inputs = dict(zip(self.result.body.arguments, self.result.inputs, strict=False))

        @functools.cache
        def tile_of(value: ir.Value) -> ir.Value:
            if (op := operations.producer(value)) is None:
                if (access := inputs[value]) is None:
                    return sums
                return self._load(access, self.rows, self.columns, repeats=True)
            if op.name == "arith.constant":
                return dialect.new_tile("fill", value=op.attributes["value"])
            if op.name not in _VECTOR_FUNCTIONS:
                raise CompileError(f"the vector unit has no {op.name}")
            operands = map(tile_of, op.operands)
            return dialect.new_tile("vector", *operands, function=_VECTOR_FUNCTIONS[op.name])

        return tile_of(operations.ops_in(self.result.body)[-1].operands[0])

    def _load(self, access: Access, *axes: _Axis, repeats: bool = False) -> ir.Value:
        window = self._window(access.offset, *axes, repeats=repeats)
        return dialect.new_tile("load", buffer=self.buffers.index(access.source), **window)

    def _window(self, offset: Size, *axes: _Axis, repeats: bool = False) -> dict[str, object]:
        """With `repeats`, a broadcast axis fills the tile, so that its loop does not change it."""
        strides, extents = [], []
        for loop in axes:
            if (stride := sizes.slope(offset, loop) if loop else 0) is None:
                raise CompileError("the DMA engine needs evenly spaced elements")
            # The last tile of a loop is its tail.
            remaining = self.extents[loop] - sizes.dimension(loop) if loop else 1
            strides.append(stride)
            extents.append(TILE if repeats and stride == 0 else sizes.minimum(remaining, TILE))
        window = {"offset": [offset], "strides": strides, "extents": extents}
        return {name: sizes_attribute(values) for name, values in window.items()}

    @contextmanager
    def _loops(self, loops: Sequence[_Axis], step: int) -> Iterator[None]:
        with ExitStack() as nest:
            for loop in filter(None, loops):
                nest.enter_context(dialect.loop(loop, self.extents[loop], step))
            yield


def _split_last(loops: list[str]) -> tuple[list[str], _Axis]:
    return loops[:-1], loops[-1] if loops else None
