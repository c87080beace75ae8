"""The constraint on a tensor's sharding, and the exchanges between devices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock_dialects import dtypes, signatures
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import Axes, device_count
from oarlock_dialects.operations import attribute, build, create, where
from oarlock_dialects.ops.reductions import UFUNCS
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape

RAGGED = "oar.ragged_all_to_all"
# The ends of a message between two stages of a pipeline.
SEND, RECV = "oar.send", "oar.recv"


def shard(value: ir.Value, sharding: ir.Attribute) -> ir.Value:
    return build("shard", [value], shape(value), dtype(value), sharding=sharding)


define(
    "shard",
    Rules(
        Kind.CONSTRAINT,
        lambda op, x, _: x[0],
        gradient=lambda op, cotangent, _: shard(cotangent, op.attributes["sharding"]),
        signature=signatures.alike,
    ),
)


def _exchange(
    name: str, value: ir.Value, axes: Axes, result: Sequence[Size], **settings: object
) -> ir.Value:
    names = [axis.name for axis in axes]
    return build(name, [value], result, dtype(value), axes=names, **settings)


def all_reduce(kind: str, value: ir.Value, axes: Axes) -> ir.Value:
    return _exchange("all_reduce", value, axes, shape(value), kind=kind)


def all_gather(value: ir.Value, axes: Axes, delivery: bool = False) -> ir.Value:
    result = [device_count(axes), *shape(value)]
    return _exchange("all_gather", value, axes, result, delivery=delivery)


def reduce_scatter(kind: str, rows: ir.Value, axes: Axes) -> ir.Value:
    return _exchange("reduce_scatter", rows, axes, shape(rows)[1:], kind=kind)


def all_to_all(rows: ir.Value, axes: Axes) -> ir.Value:
    return _exchange("all_to_all", rows, axes, shape(rows))


def ragged_all_to_all(blocks: ir.Value, counts: ir.Value, axes: Axes) -> tuple[ir.Value, ir.Value]:
    """The blocks and the counts that arrive."""
    names = [axis.name for axis in axes]
    arrived, received = create(
        RAGGED, [blocks, counts], [blocks.type, counts.type], axes=names
    ).results
    return arrived, received


def permute(value: ir.Value, axes: Axes, shift: int, cyclic: bool = False) -> ir.Value:
    return _exchange("permute", value, axes, shape(value), shift=shift, cyclic=cyclic)


def pairs_of(op: ir.Operation, devices: int) -> list[tuple[int, int]]:
    """The senders and receivers of an `oar.permute` or of a message."""
    if op.name in (SEND, RECV):
        return [(attribute(op, "sender"), attribute(op, "receiver"))]
    moves = ((sender, sender + attribute(op, "shift")) for sender in range(devices))
    return [(a, b % devices) for a, b in moves if attribute(op, "cyclic") or 0 <= b < devices]


def _combined(op: ir.Operation, parts: Sequence[Array]) -> Array:
    wide = np.stack(parts).astype(dtypes.widened(parts[0].dtype))
    return dtypes.convert(UFUNCS[attribute(op, "kind")].reduce(wide, 0, wide.dtype), parts[0].dtype)


def _permuted(op: ir.Operation, sent: Sequence[Array], device: int) -> Array:
    senders = [sender for sender, receiver in pairs_of(op, len(sent)) if receiver == device]
    return sent[senders[0]] if senders else np.zeros_like(sent[0])


# What one device receives, from the op, what each device of its group sends, and its own number.
_DENSE: Mapping[str, Callable[[ir.Operation, Sequence[Array], int], Array]] = {
    "oar.all_reduce": lambda op, sent, _: _combined(op, sent),
    "oar.all_gather": lambda op, sent, _: np.stack(sent),
    "oar.reduce_scatter": lambda op, sent, device: _combined(op, [x[device] for x in sent]),
    "oar.all_to_all": lambda op, sent, device: np.stack([x[device] for x in sent]),
    "oar.permute": _permuted,
}
COLLECTIVES = frozenset({*_DENSE, RAGGED, SEND, RECV})


def receive(op: ir.Operation, sent: Sequence[Sequence[Array]], device: int) -> list[Array]:
    """One device's results. `sent` has each operand on every device of its group."""
    if op.name != RAGGED:
        return [np.asarray(_DENSE[op.name](op, sent[0], device))]
    blocks, counts = (np.stack([each[device] for each in operand]) for operand in sent)
    if (counts < 0).any() or (counts.sum(1) > blocks.shape[1]).any():
        raise CompileError(f"a block holds 0 to {blocks.shape[1]} rows, in {where(op)}")
    # What is undefined must not pass for data.
    blocks[np.arange(blocks.shape[1]) >= counts.sum(1)[:, None]] = dtypes.value_range(blocks.dtype)[
        1
    ]
    return [blocks, counts]
