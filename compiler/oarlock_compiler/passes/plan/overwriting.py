"""Finds the operands that a linalg kernel can overwrite with a result as it goes."""

from __future__ import annotations

from collections.abc import Iterable

from mlir import ir

from oarlock_compiler.passes.kernels.loops import loop_name
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import returned

_SHARED_BUFFERS = "oar.shared_buffers"


def shared_buffers(kernel: ir.Operation) -> tuple[int, ...]:
    """The numbers of the operands and results that some launch gives the same memory."""
    numbers: tuple[int, ...] = attribute(kernel, _SHARED_BUFFERS, ())
    return numbers


def share_buffers(kernel: ir.Operation, numbers: Iterable[int]) -> None:
    merged = tuple(sorted({*shared_buffers(kernel), *numbers}))
    kernel.attributes[_SHARED_BUFFERS] = operations.to_attribute(merged)


def is_scatter(kernel: ir.Operation) -> bool:
    return operations.producer(returned(kernel)[-1], "oar.scatter") is not None


def overwritable(kernel: ir.Operation) -> set[tuple[int, int]]:
    """Pairs of an operand's number and a result's.

    Either the kernel is elementwise and reads the operand only where it writes, or the operand is
    the base of a scatter.
    """
    block, results = operations.body(kernel), returned(kernel)
    generics = [op for op in operations.ops_in(block) if op.name == "linalg.generic"]
    if len({tensors.shape(op.result) for op in generics}) > 1 or any(map(_reduces, generics)):
        return set()
    return {
        (position, number)
        for position, argument in enumerate(block.arguments)
        if operations.is_used(argument) and all(map(_reads_in_step, operations.users(argument)))
        for number, result in enumerate(results)
        if (tensors.dtype(argument), tensors.element_count(argument))
        == (tensors.dtype(result), tensors.element_count(result))
    }


def _reduces(generic: ir.Operation) -> bool:
    return len(generic.attributes["iterator_types"]) > tensors.rank(generic.result)


def _reads_in_step(load: ir.Operation) -> bool:
    if load.name != "oar.load" or attribute(load, "guards"):
        return False
    shape = tensors.shape(load.result)
    index = [0 if size == 1 else sizes.dimension(loop_name(n)) for n, size in enumerate(shape)]
    if attribute(load, "offset")[0] != sizes.flatten_index(index, shape):
        return False
    return all(
        _follows_the_result(use.owner.operation, use.operand_number) for use in load.result.uses
    )


def _follows_the_result(user: ir.Operation, position: int) -> bool:
    if user.name != "linalg.generic":
        return user.name == "oar.scatter" and position == 0
    maps = user.attributes["indexing_maps"]
    return bool(maps[position] == maps[len(maps) - 1])
