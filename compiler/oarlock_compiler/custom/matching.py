"""Finds a pattern in a graph, whatever the sizes.

The pattern is traced on its example, and that is compared with the graph while views are ignored,
to find the values that may be its operands. It is then traced on their own types, and only an exact
copy of that graph is a match.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from mlir import ir

from oarlock_compiler.custom.kernel import Kernel, Traceable
from oarlock_compiler.passes.graph.differentiate import Differentiate
from oarlock_compiler.passes.graph.fuse_attention import FuseAttention
from oarlock_compiler.passes.graph.recognize_norms import RecognizeNorms
from oarlock_compiler.passes.graph.recognize_rotary import RecognizeRotary
from oarlock_compiler.passes.graph.simplify import Simplify
from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import producer
from oarlock_dialects.program import Program, returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import Kind, kind_of

_COMMUTATIVE = {f"oar.{name}" for name in ("add", "mul", "max", "min", "and", "or", "xor")}
# What the model's graph has been through.
_PASSES = (Simplify(), RecognizeNorms(), RecognizeRotary(), FuseAttention(), Differentiate())

# For values of a pattern, those of the graph that they stand for.
_Pairs = dict[ir.Value, ir.Value]


class Matcher:
    def __init__(self, pattern: Traceable, ranges: Ranges) -> None:
        self._pattern, self._ranges = pattern, ranges
        self._traces: dict[tuple[ir.Type, ...], Program | None] = {}
        try:
            self._example = self._simplified(pattern._trace(pattern._example_types(), Ranges()))
        except CompileError as error:
            raise CompileError(
                f"the pattern {pattern._name} fails on its example operands: {error}"
            ) from error.__cause__
        main = self._example.main()
        self._parameters, (self._root,) = _parameters(self._example), returned(main)
        kinds = {kind_of(op) for op in operations.ops_in(operations.body(main))}
        if Kind.STORED in kinds:
            raise CompileError(f"the pattern {pattern._name} uses an array; make that an operand")
        is_computed = producer(_views_of(self._root)[-1]) is not None
        if not is_computed or not all(map(operations.is_used, self._parameters)):
            raise CompileError(f"the pattern {pattern._name} must compute on each of its operands")

    def matches(self, value: ir.Value) -> Iterator[list[ir.Value]]:
        """Each list of operands from which the pattern computes the value."""
        for rough in _align(self._root, value, {}, exactly=False):
            choices = (_views_from(rough[p], value) for p in self._parameters)
            for operands in itertools.product(*choices):
                traced = self.traced([operand.type for operand in operands])
                if traced is None or not self._broadcasts_alike(traced):
                    continue
                pairs = dict(zip(_parameters(traced), operands, strict=True))
                if any(_align(returned(traced.main())[0], value, pairs, exactly=True)):
                    yield list(operands)

    def traced(self, types: Sequence[ir.Type]) -> Program | None:
        """None if the pattern has no meaning for these types."""
        if (key := tuple(types)) not in self._traces:
            described = list(map(tensors.describe_type, types))
            try:
                self._traces[key] = self._simplified(self._pattern._trace(described, self._ranges))
            except CompileError:
                self._traces[key] = None
        return self._traces[key]

    def _simplified(self, program: Program) -> Program:
        for step in _PASSES:
            step.apply(program)
        return program

    def _broadcasts_alike(self, traced: Program) -> bool:
        """A kernel for `x + y` would read past the end of a `y` that is smaller than it expects."""
        for example, found in zip(self._parameters, _parameters(traced), strict=True):
            if _is_broadcast(example):
                ones = ([size == 1 for size in tensors.shape(v)] for v in (example, found))
                if next(ones) != next(ones):
                    return False
            elif _is_broadcast(found):
                return False
        return True


def matcher_for(kernel: Kernel, program: Program) -> Matcher | None:
    """None for a kernel that is bound to one op."""
    return Matcher(kernel.op, program.ranges()) if isinstance(kernel.op, Traceable) else None


def _parameters(program: Program) -> list[ir.Value]:
    return list(operations.body(program.main()).arguments)


def _is_broadcast(value: ir.Value) -> bool:
    views = (user for user in operations.users(value) if kind_of(user) == Kind.VIEW)
    return any(view.name == "oar.broadcast" or _is_broadcast(view.result) for view in views)


def _views_of(value: ir.Value) -> list[ir.Value]:
    """The value, and each one behind it up to the first that is no view."""
    op = producer(value)
    return [value, *_views_of(op.operands[0])] if op and kind_of(op) == Kind.VIEW else [value]


def _views_from(source: ir.Value, end: ir.Value) -> list[ir.Value]:
    """A value, and the views of it that come before another."""
    views = [
        user.result
        for user in operations.users(source)
        if kind_of(user) == Kind.VIEW and user.is_before_in_block(end.owner)
    ]
    return [source, *(each for view in views for each in _views_from(view, end))]


def _align(wanted: ir.Value, found: ir.Value, pairs: _Pairs, exactly: bool) -> Iterator[_Pairs]:
    if not exactly:
        wanted, found = _views_of(wanted)[-1], _views_of(found)[-1]
    model, op = producer(wanted), producer(found)
    # With other sizes, one constant of the pattern may be several.
    if wanted in pairs and (model is None or model.operands):
        yield from [pairs] * (pairs[wanted] == found)
    elif model is None:
        yield pairs | {wanted: found}
    elif op is not None and _are_alike(model, op, exactly):
        orders = {tuple(op.operands): None}
        if op.name in _COMMUTATIVE:
            orders[tuple(op.operands)[::-1]] = None
        for order in orders:
            options = [pairs | {wanted: found}]
            for pair in zip(model.operands, order, strict=True):
                options = [new for old in options for new in _align(*pair, old, exactly)]
            yield from options


def _are_alike(model: ir.Operation, op: ir.Operation, exactly: bool) -> bool:
    if model.name != op.name or len(model.operands) != len(op.operands):
        return False
    return not exactly or (
        model.result.type == op.result.type and own_attributes(model) == own_attributes(op)
    )


def own_attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    """Without what passes have noted on it."""
    return {name: value for name, value in operations.attributes_of(op).items() if "." not in name}
