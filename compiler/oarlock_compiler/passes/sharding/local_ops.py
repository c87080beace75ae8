"""Builds one device's part of an op. Most are the same op on smaller tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Protocol

from mlir import ir

from oarlock_compiler.passes.sharding import halos, shares
from oarlock_compiler.passes.sharding.projection import Assignment, sharding_from
from oarlock_dialects import dtypes, layouts, ops, tensors
from oarlock_dialects.dtypes import F32, I8, I64, Number
from oarlock_dialects.layouts import Layout
from oarlock_dialects.mesh import Axes, Axis
from oarlock_dialects.operations import attribute, producer, rebuild
from oarlock_dialects.ops import reductions
from oarlock_dialects.ops.sources import fill_value
from oarlock_dialects.rules import RULES
from oarlock_dialects.shardings import Sharding
from oarlock_dialects.signatures import Blocks, Role, Signature, Window, factors_in
from oarlock_dialects.sizes import Shape, Size

# What no check fails on.
_HARMLESS = {"index": 0, "divisor": 1, "finite": 0}


class Supplier(Protocol):
    def local(self, value: ir.Value, sharding: Sharding, fill: Number | None = None) -> ir.Value:
        """A device's share. Its padding is `fill`, or else anything at all."""

    def wish(self, value: ir.Value) -> Sharding | None:
        """The sharding in which a value is best had."""

    def cost(self, value: ir.Value, sharding: Sharding) -> float:
        """The traffic that it would take to get a share."""

    def in_mesh_order(self, axes: Container[Axis]) -> Axes: ...


@dataclass(frozen=True)
class Split:
    """An op, and how its factors are split."""

    op: ir.Operation
    signature: Signature
    assignment: Assignment
    supplier: Supplier
    # The op is done on the terms of a reduction that is pending on these axes.
    pending: Axes = ()
    combiner: str = "sum"
    # The one operand that is pending, if the others are not.
    only_term: int | None = None

    def sharding(self, number: int) -> Sharding:
        """Of an operand, or with -1 of the result."""
        value = [*self.op.operands, self.op.result][number]
        found = sharding_from(self.signature.tensors[number], self.assignment, value)
        is_pending = self.pending and (self.only_term is None or number in (self.only_term, -1))
        return Sharding(found.dimensions, self.pending, self.combiner) if is_pending else found

    @property
    def shape(self) -> Shape:
        return self.sharding(-1).local_shape(tensors.shape(self.op.result))

    def windows(self, number: int = 0) -> dict[int, Window]:
        """The operand's dimensions that are read through windows, and split."""
        listed = enumerate(self.signature.tensors[number])
        return {n: d for n, d in listed if isinstance(d, Window) and d.factor in self.assignment}

    def operand(self, number: int) -> ir.Value:
        value, sharding, fill = self.op.operands[number], self.sharding(number), self._fill(number)
        if not (windows := self.windows(number)):
            return self.supplier.local(value, sharding, fill)
        reaches = {n: halos.Reach.of(w, self.assignment[w.factor][0]) for n, w in windows.items()}
        return _fetch(self.supplier, value, sharding, reaches, fill)

    def operands(self) -> list[ir.Value]:
        return [self.operand(number) for number in range(len(self.op.operands))]

    def _fill(self, number: int) -> Number | None:
        """Padding must not reach a sum or a block's maximum, nor fail a check."""
        check, element = RULES[self.op.name].check(self.op), tensors.dtype(self.op.operands[number])
        if check and (number > 0 or check == "finite"):
            return _HARMLESS[check] if check != "index" or element == I64 else None
        result = self.signature.tensors[-1]
        in_blocks = {each.factor for each in result if isinstance(each, Blocks)}
        for dimension in () if check else self.signature.tensors[number]:
            for factor in factors_in(dimension):
                is_combined = factor.role == Role.REDUCED or factor in in_blocks
                # A user's function may fail on a stray value, or index memory with it.
                is_read = is_combined or self.op.name == "oar.custom"
                if is_read and layouts.is_padded(self.assignment.get(factor, ())):
                    is_plain = self.op.name == "oar.reduce"
                    return reductions.identity(factor.combiner, element) if is_plain else 0
        return None


def _fetch(
    supplier: Supplier,
    value: ir.Value,
    sharding: Sharding,
    reaches: Mapping[int, halos.Reach],
    fill: Number | None,
) -> ir.Value:
    if (pad := producer(value, "oar.pad")) and _can_read_through(pad, sharding, reaches):
        # Pooling pads first. One exchange then serves both ops.
        low, high = attribute(pad, "low"), attribute(pad, "high")
        inner = {
            n: dataclasses.replace(
                r, offset=r.offset - low[n], end=r.end - low[n], fill=fill_value(pad)
            )
            for n, r in reaches.items()
        }
        if fill is None and not sharding.pending:
            share = _fetch(supplier, pad.operands[0], sharding, inner, None)
            return ops.pad(share, _zeroed(low, reaches), _zeroed(high, reaches), fill_value(pad))

    unsplit = functools.reduce(lambda each, axis: each.with_layout(axis, ()), reaches, sharding)
    is_free, wish = supplier.cost(value, unsplit) == 0, supplier.wish(value)
    for axis, reach in reaches.items():
        own = wish.dimensions[axis] if wish else ()
        if len(own) != 1 or own[0].axes != reach.axes or own[0].folded:
            own = layouts.evenly(tensors.shape(value)[axis], reach.axes)
        sharding = sharding.with_layout(axis, () if is_free else own)
    share = supplier.local(value, sharding, fill)
    for axis, reach in reaches.items():
        held = sharding.dimensions[axis]
        share = (
            halos.exchange(share, axis, held[0], reach)
            if held
            else halos.from_whole(share, axis, reach)
        )
    return share


def _can_read_through(
    pad: ir.Operation, sharding: Sharding, reaches: Mapping[int, halos.Reach]
) -> bool:
    lengths = zip(tensors.shape(pad.operands[0]), tensors.shape(pad.result), strict=True)
    for axis, (before, after) in enumerate(lengths):
        reach, low = reaches.get(axis), attribute(pad, "low")[axis]
        if reach is None:
            if before != after and sharding.dimensions[axis]:
                return False
        elif (
            not (isinstance(before, int) and isinstance(after, int) and isinstance(low, int))
            or reach.offset < 0
            or reach.end > after
            or before == 0
        ):
            return False
    return not any(attribute(pad, "interior"))


def _zeroed(
    amounts: tuple[Size, ...], axes: Mapping[int, object], first: int = 0
) -> tuple[Size, ...]:
    return tuple(0 if axis in axes else amount for axis, amount in enumerate(amounts, first))


def same_op(split: Split) -> ir.Value:
    return rebuild(split.op, split.operands(), split.shape)


def _iota(split: Split) -> ir.Value:
    axis = attribute(split.op, "axis")
    layout = split.sharding(-1).dimensions[axis]
    if not layout:
        return same_op(split)
    return ops.broadcast(shares.positions(layout, 0), split.shape, [axis])


def _slice(split: Split) -> ir.Value:
    starts = list(_zeroed(attribute(split.op, "starts"), split.windows()))
    for axis, layout in enumerate(split.sharding(-1).dimensions):
        if layout and axis not in split.windows():
            starts[axis] = starts[axis] // tensors.shape(split.op.result)[axis] * split.shape[axis]
    return ops.slice(split.operand(0), starts, split.shape, attribute(split.op, "steps"))


def _pad(split: Split) -> ir.Value:
    low, high = (_zeroed(attribute(split.op, side), split.windows()) for side in ("low", "high"))
    return ops.pad(
        split.operand(0), low, high, fill_value(split.op), attribute(split.op, "interior")
    )


def _conv(split: Split) -> ir.Value:
    image, kernel = split.operands()
    sides = {
        side: _zeroed(attribute(split.op, side), split.windows(), 1) for side in ("low", "high")
    }
    groups = attribute(split.op, "groups")
    if groups > 1:
        groups = layouts.local_size(
            split.assignment.get(factors_in(split.signature.tensors[-1][-1])[0], ()), groups
        )
    return rebuild(split.op, [image, kernel], split.shape, groups=groups, **sides)


def _gather(split: Split) -> ir.Value:
    op, (source, *indices) = split.op, split.operands()
    indexed = [axis for axis, follows in enumerate(attribute(op, "axes")) if follows == -1]
    held = []
    for number, axis in enumerate(indexed):
        if layout := split.sharding(0).dimensions[axis]:
            size = tensors.shape(op.operands[0])[axis]
            indices[number], is_held = _in_share(
                indices[number], layout, size, attribute(op, "wrap", False)
            )
            held.append(is_held)
    result = rebuild(op, [source, *indices], split.shape)
    if not held:
        return result
    # No library adds 8-bit floats, and E8M0 has no zero.
    is_code = dtypes.is_float(tensors.dtype(result)) and tensors.dtype(result).itemsize == 1
    result = ops.cast(result, F32) if is_code else result
    is_held = functools.reduce(functools.partial(ops.elementwise, "and"), held)
    return ops.select(is_held, result, ops.full_like(result, 0))


def _scatter(split: Split) -> ir.Value:
    """Devices that share the updates each make a term of the sum. Only one term has the base."""
    op, own = split.op, split.sharding(0)
    reduced = (each for f, each in split.assignment.items() if f.role == Role.REDUCED)
    pending = split.supplier.in_mesh_order({a for each in reduced for a in layouts.axes_of(each)})
    base = split.supplier.local(op.operands[0], Sharding(own.dimensions, pending))
    updates = split.supplier.local(op.operands[1], split.sharding(1), 0 if pending else None)
    indices = [split.operand(number) for number in range(2, len(op.operands))]
    indexed = [axis for axis, follows in enumerate(attribute(op, "axes")) if follows == -1]
    for number, axis in enumerate(indexed):
        if layout := own.dimensions[axis]:
            size, wraps = tensors.shape(op.result)[axis], attribute(op, "wrap", False)
            indices[number], is_held = _in_share(indices[number], layout, size, wraps)
            updates = ops.select(is_held, updates, ops.full_like(updates, 0))
    return rebuild(op, [base, updates, *indices], split.shape)


def _in_share(index: ir.Value, layout: Layout, size: Size, wrap: bool) -> tuple[ir.Value, ir.Value]:
    # Reading a zero at each index makes a bad one fail the call as it would on one device.
    zeros = ops.materialize(ops.full([size], 0, I8))
    index = ops.elementwise("add", index, ops.cast(ops.gather(zeros, [index], wrap), I64))
    if wrap:
        from_end = ops.elementwise("add", index, ops.size(size, tensors.shape(index)))
        index = ops.select(ops.compare("lt", index, ops.full_like(index, 0)), from_end, index)
    local, is_held = shares.local_index(index, layout)
    return ops.select(is_held, local, ops.full_like(local, 0)), is_held


# The ops whose attributes, or whose meaning, depend on where a share lies.
LOCAL_OPS: Mapping[str, Callable[[Split], ir.Value]] = {
    "oar.iota": _iota,
    "oar.slice": _slice,
    "oar.pad": _pad,
    "oar.conv": _conv,
    "oar.gather": _gather,
    "oar.scatter": _scatter,
}
