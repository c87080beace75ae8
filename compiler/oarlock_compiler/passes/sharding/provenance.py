"""Finds the values that a device can have in any sharding without asking the others."""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.sharding.annotating import is_given
from oarlock_dialects import dtypes, operations, tensors
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.shardings import TRAINED

_SMALL = 1 << 16
# It bounds the work that is done again for each sharding, and the depth of the recursion.
_LONGEST_DERIVATION = 48
_COSTLY = (None, Kind.STORED, Kind.CONTRACTION, Kind.CONSTRAINT, Kind.CUSTOM)
_REFORMING = (Kind.VIEW, Kind.ELEMENTWISE, Kind.FUSED, Kind.CONSTRAINT, Kind.BARRIER)


def is_trained(op: ir.Operation | None) -> bool:
    return op is not None and TRAINED in op.attributes


class Provenance:
    def __init__(self, function: ir.Operation) -> None:
        # Computed whole, ahead of time. A device stores only its share.
        self.constants: set[ir.Value] = set()
        # Trained states, and other forms of them. Like weights they stay put, but are not whole.
        self.parameters: set[ir.Value] = set()
        # Inputs and other state, all of which every device is given.
        self.given_whole: set[ir.Value] = set()
        # Of these kinds, those of which a device may use only the share that the user has chosen.
        self.pinned: set[ir.Value] = set()
        # Cheap work on neither, such as masks and positions, with the length of each derivation.
        self.derived: dict[ir.Value, int] = {}
        self._static = find_constants(function)
        for value in operations.body(function).arguments:
            if not any(user.name == "oar.append" for user in operations.users(value)):
                self._add_given(value)
        for op in operations.ops_in(operations.body(function)):
            self.add(op)

    def is_weight(self, value: ir.Value) -> bool:
        return value in self.constants or value in self.parameters

    def is_free(self, value: ir.Value) -> bool:
        is_whole = value in self.constants or value in self.given_whole
        return value in self.derived or (is_whole and value not in self.pinned)

    def add(self, op: ir.Operation) -> None:
        kind, operands = kind_of(op), list(op.operands)
        if is_trained(op) or self._is_parameter(op):
            self.parameters.add(op.result)
            is_pinned = is_given(op.result) if is_trained(op) else op.operands[0] in self.pinned
            self.pinned |= {op.result} if is_pinned else set()
        elif op.name == "oar.state":
            self._add_given(op.result)
        elif op.name == "oar.weight":
            self.constants.add(op.result)
            self.pinned |= {op.result} if is_given(op.result) else set()
        elif kind not in (None, Kind.CONSTRAINT) and self._is_constant(op):
            self.constants.add(op.result)
            count = tensors.element_count(op.result)
            behind = (value for value in operands if value in self.pinned)
            if any(kind == Kind.VIEW or tensors.element_count(v) == count for v in behind):
                self.pinned.add(op.result)
        elif (
            kind not in _COSTLY
            and op.name not in attending.FUSED
            and not has_factors(op)
            and all(map(self._is_light, operands))
        ):
            length = 1 + max((self.derived.get(value, 0) for value in operands), default=0)
            if length <= _LONGEST_DERIVATION:
                self.derived[op.result] = length

    def _add_given(self, value: ir.Value) -> None:
        self.given_whole.add(value)
        # Tokens and masks are too small to be worth sending.
        if is_given(value) and dtypes.is_float(tensors.dtype(value)):
            self.pinned.add(value)

    def _is_parameter(self, op: ir.Operation) -> bool:
        if (
            kind_of(op) not in _REFORMING
            or not op.operands
            or op.operands[0] not in self.parameters
        ):
            return False
        others = (v in self.parameters or self.is_free(v) for v in op.operands)
        counts = map(tensors.element_count, (op.operands[0], op.result))
        return all(others) and next(counts) == next(counts)

    def _is_constant(self, op: ir.Operation) -> bool:
        stored = [value in self.constants for value in op.operands]
        is_plain = all(value in self.constants or value in self.derived for value in op.operands)
        return op.result in self._static and any(stored) and is_plain

    def _is_light(self, value: ir.Value) -> bool:
        if value not in self.constants:
            return self.is_free(value)
        while (view := operations.producer(value)) and view.name == "oar.broadcast":
            value = view.operands[0]
        count = tensors.element_count(value)
        return value not in self.pinned and isinstance(count, int) and count <= _SMALL
