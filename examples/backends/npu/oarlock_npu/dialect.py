"""Loads dialect/, which is C++, and gives Python its pass and its ops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import NativePass
from oarlock_dialects import operations, sizes
from oarlock_dialects.extensions import load_extension
from oarlock_dialects.operations import attribute
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import sizes_attribute
from oarlock_npu.chip import CHIP, TILE

load_extension("oarlock_npu", "npu_dialect")

_SIZES = ("extent", "offset", "strides", "extents")


@dataclass(frozen=True)
class Allocate(NativePass):
    """Gives each tile an address in the scratchpad, or fails if they do not fit."""

    name = "npu-allocate"
    capacity: int = CHIP.memories["scratchpad"]
    tile_bytes: int = 4 * TILE * TILE


def new_tile(name: str, *operands: ir.Value, **attributes: object) -> ir.Value:
    kind = ir.Type.parse("!npu.tile")
    return operations.create(f"npu.{name}", operands, [kind], **attributes).result


def with_body(name: str, **attributes: object) -> ir.Operation:
    held = operations.to_attributes(attributes)
    op = ir.Operation.create(f"npu.{name}", attributes=held, regions=1).operation
    op.regions[0].blocks.append()
    return op


@contextmanager
def loop(variable: str, extent: Size, step: int) -> Iterator[None]:
    op = with_body("loop", variable=variable, extent=sizes_attribute([extent]), step=step)
    with ir.InsertionPoint(operations.body(op)):
        yield


def names_used(op: ir.Operation) -> frozenset[str]:
    """The dimensions and loops in an op's sizes."""
    return sizes.names_in(size for name in _SIZES for size in attribute(op, name, ()))
