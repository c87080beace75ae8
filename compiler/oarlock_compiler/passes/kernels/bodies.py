"""Builds the scalar code of a fused kernel, by asking each op for one of its elements.

Views cost nothing here: they only change the position that is asked of their operand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from mlir import ir

from oarlock_compiler.passes.kernels.loop_shaping import Formula
from oarlock_compiler.passes.kernels.loops import KernelLoops, enclosing
from oarlock_dialects import dtypes, operations, scalars, sizes, tensors
from oarlock_dialects.dtypes import BOOL, I64, DType, Number
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import reductions
from oarlock_dialects.ops.sources import fill_value
from oarlock_dialects.rules import RULES, Index, Kind, reads_of, scalar_of
from oarlock_dialects.sizes import Size

Guards = tuple[Size, ...]

# An f32 sum that may have more terms than this accumulates in f64.
_LONGEST_F32_SUM = 1 << 14


@dataclass(eq=False)
class Fetch:
    """An element of one of the kernel's operands, or, with no source, the value of a size."""

    source: ir.Value | None
    dtype: DType
    offset: Formula
    guards: list[Formula]
    # Stands for the value until the loops have their final shape.
    placeholder: ir.Operation

    @property
    def formulas(self) -> list[Formula]:
        return [self.offset, *self.guards]


@dataclass(eq=False)
class Stage:
    """The body of one `linalg.generic`: a reduction, or a stage that gives a result."""

    block: ir.Block
    location: ir.Location
    dtype: DType
    # The kernel's parallel loops that it runs inside.
    scope: tuple[str, ...]
    # The kernel's result that it gives, unless it is a reduction.
    result: ir.Value | None = None
    identity: Number = 0
    reduced: list[str] = field(default_factory=list)
    contraction: ir.Operation | None = None
    fetches: list[Fetch] = field(default_factory=list)
    # Placeholders for the results of earlier stages, and for this one's running value.
    earlier: list[tuple[Stage, ir.Operation]] = field(default_factory=list)
    running: ir.Operation | None = None
    elements: dict[tuple[ir.Value, Index, Guards], ir.Value] = field(default_factory=dict)


class Bodies:
    """The stages of a kernel, each after those that it needs. The last gives the last result."""

    def __init__(
        self, function: ir.Operation, results: Sequence[ir.Value], loops: KernelLoops
    ) -> None:
        self.loops = loops
        self.stages: list[Stage] = []
        # The scalars that stand in sizes as variables.
        self.values: dict[str, ir.Value] = {}
        # Owns the blocks until their generics take them.
        self.holder = ir.Operation.create("scf.execute_region", regions=1, ip=False).operation
        self._reductions: dict[tuple[ir.Value, Index], Stage] = {}
        body = operations.ops_in(operations.body(function))
        self._checked = [op for op in body if op.name in RULES and RULES[op.name].check(op)]

        *side_results, root = results
        last = self._result_stage(function.location, root, loops.index, loops.parallel)
        for value in side_results:
            found = (i for v, i, _ in last.elements if v == value and loops.covers(i, value))
            if (index := next(found, None) or loops.walk(value)) is None:
                raise CompileError(f"{operations.where(function)} cannot store all of its results")
            self._result_stage(function.location, value, index, enclosing(loops.parallel, index))
        self.stages.sort(key=lambda stage: (stage.contraction is None, stage is last))

    def _result_stage(
        self, location: ir.Location, value: ir.Value, index: Index, scope: tuple[str, ...]
    ) -> Stage:
        stage = self._stage = self._new_stage(location, tensors.dtype(value), scope)
        stage.result = value
        with ir.InsertionPoint(stage.block):
            self._finish_stage(self._element(value, index, ()))
        return stage

    def _new_stage(self, location: ir.Location, dtype: DType, scope: tuple[str, ...]) -> Stage:
        return Stage(self.holder.regions[0].blocks.append(), location, dtype, scope)

    def _finish_stage(self, result: ir.Value) -> None:
        ir.Operation.create("linalg.yield", operands=[result])
        self.stages.append(self._stage)

    def _element(self, value: ir.Value, index: Index, guards: Guards) -> ir.Value:
        """Where a guard is negative the element may be anything, but nothing may fail."""
        key = (value, index, guards)
        if key not in self._stage.elements:
            op = operations.producer(value)
            if op is None or op.name == "oar.unpack":
                source, offset = locate(value, index, self.loops)
                self._stage.elements[key] = self._fetch(
                    source, offset, guards, tensors.dtype(value)
                )
            else:
                with op.location:
                    self._stage.elements[key] = self._compute(op, index, guards)
        return self._stage.elements[key]

    def _compute(self, op: ir.Operation, index: Index, guards: Guards) -> ir.Value:
        rules = RULES[op.name]
        if rules.kind == Kind.GENERATED:
            if rules.position is None:
                return scalar_of(op, [])
            return self._fetch(None, rules.position(op, index))
        if rules.kind in (Kind.VIEW, Kind.PIECEWISE):
            return self._choose_piece(op, index, guards)
        if rules.kind == Kind.GATHER:
            return self._gather(op, index, guards)
        if rules.kind in (Kind.REDUCTION, Kind.CONTRACTION):
            return self._reduced_element(op, index, guards)
        if rules.scalar is None:
            raise CompileError(f"{operations.where(op)} cannot be part of this kernel")
        operands = [self._element(operand, index, guards) for operand in op.operands]
        if rules.check(op) == "divisor":
            operands[1] = self._checked_divisor(op, operands[1], guards)
        elif rules.check(op) == "finite":
            self._check_finite(op, operands[0], guards)
        return scalar_of(op, operands)

    def _fetch(
        self, source: ir.Value | None, offset: Size, guards: Guards = (), dtype: DType = I64
    ) -> ir.Value:
        placeholder = _placeholder(dtype)
        formulas = [Formula(self.loops.ranges.simplify(size)) for size in (offset, *guards)]
        self._stage.fetches.append(Fetch(source, dtype, formulas[0], formulas[1:], placeholder))
        return placeholder.result

    def _undecided(self, guards: Guards) -> Guards:
        return tuple(guard for guard in guards if not self.loops.ranges.at_most(0, guard))

    def _when(self, condition: ir.Value | None, guards: Guards) -> ir.Value:
        """The condition, and that no guard is negative."""
        for guard in guards:
            holds = scalars.compare("ge", self._fetch(None, guard), scalars.constant(0, I64), I64)
            condition = (
                holds if condition is None else scalars.apply("arith.andi", condition, holds)
            )
        return condition

    def _choose_piece(self, op: ir.Operation, index: Index, guards: Guards) -> ir.Value:
        pieces: list[tuple[Guards, ir.Value]] = []
        for operand, read in zip(op.operands, reads_of(op, index, self.loops), strict=True):
            if any(self.loops.ranges.at_most(guard, -1) for guard in read.guards):
                continue
            own = self._undecided(read.guards)
            pieces.append((own, self._element(operand, read.index, guards + own)))
        if pieces and not (pieces[-1][0] and _needs_fill(op)):
            result = pieces.pop()[1]
        else:
            fill = fill_value(op) if "value" in op.attributes else 0
            result = scalars.constant(fill, tensors.dtype(op.result))
        for own, piece in reversed(pieces):
            result = scalars.select(self._when(None, own), piece, result) if own else piece
        return result

    def _check(self, op: ir.Operation, failed: ir.Value, value: ir.Value, bound: ir.Value) -> None:
        operations.create("oar.check", [failed, value, bound], [], number=self._checked.index(op))

    def _checked_divisor(self, op: ir.Operation, divisor: ir.Value, guards: Guards) -> ir.Value:
        dtype, zero = tensors.dtype(op.result), scalars.constant(0, I64)
        is_zero = scalars.compare("eq", divisor, scalars.constant(0, dtype), dtype)
        self._check(op, self._when(is_zero, guards), zero, zero)
        return scalars.select(is_zero, scalars.constant(1, dtype), divisor)

    def _check_finite(self, op: ir.Operation, value: ir.Value, guards: Guards) -> None:
        wide, zero = dtypes.widened(tensors.dtype(op.result)), scalars.constant(0, I64)
        value = scalars.convert(value, tensors.dtype(op.result), wide)
        difference = scalars.apply("arith.subf", value, value)
        is_bad = scalars.compare("ne", difference, scalars.constant(0, wide), wide)
        self._check(op, self._when(is_bad, guards), zero, zero)

    def _gather(self, op: ir.Operation, index: Index, guards: Guards) -> ir.Value:
        source, *indices = op.operands
        position: list[Size] = []
        not_empty: list[Size] = []
        for length, axis in zip(tensors.shape(source), attribute(op, "axes"), strict=True):
            if axis != -1:
                position.append(index[axis])
                continue
            given = wrapped = self._element(indices.pop(0), index, guards)
            bound, zero = self._fetch(None, length), scalars.constant(0, I64)
            if attribute(op, "wrap"):
                from_end = scalars.apply("arith.addi", given, bound)
                wrapped = scalars.select(scalars.compare("lt", given, zero, I64), from_end, given)
            # Compared without a sign, so that a negative index is out of range too.
            is_bad = scalars.compare("ge", wrapped, bound, BOOL)
            self._check(op, self._when(is_bad, guards), given, bound)
            name = self.loops.variable(length)
            self.values[name] = scalars.select(is_bad, zero, wrapped)
            position.append(sizes.dimension(name))
            not_empty.append(length - 1)
        return self._element(source, tuple(position), guards + self._undecided(tuple(not_empty)))

    def _reduced_element(self, op: ir.Operation, index: Index, guards: Guards) -> ir.Value:
        inner = sizes.names_in(index) & self.loops.ranges.extents.keys() - set(self.loops.parallel)
        if self.loops.bearing_on(index, guards) or inner:
            raise CompileError(f"{operations.where(op)} cannot be part of this kernel")
        # A contraction is needed at one position only, however that is spelled.
        key = (op.result, () if RULES[op.name].kind == Kind.CONTRACTION else index)
        if key not in self._reductions:
            user = self._stage
            self._reductions[key] = self._reduction_stage(op, index)
            self._stage = user
        stage = self._reductions[key]
        placeholder = _placeholder(stage.dtype)
        self._stage.earlier.append((stage, placeholder))
        return scalars.convert(placeholder.result, stage.dtype, tensors.dtype(op.result))

    def _reduction_stage(self, op: ir.Operation, index: Index) -> Stage:
        reads = reads_of(op, index, self.loops)
        reduced = list(self.loops.take_reductions())
        kind, element = attribute(op, "kind", "sum"), tensors.dtype(op.result)
        is_contraction = RULES[op.name].kind == Kind.CONTRACTION
        wide = dtypes.widened(element)
        if kind == "sum" and wide == dtypes.F32 and not is_contraction:
            terms = self.loops.ranges.interval(sizes.product(self.loops.extents(reduced)))[1]
            wide = dtypes.F64 if terms > _LONGEST_F32_SUM else wide

        scope = self.loops.parallel if is_contraction else enclosing(self.loops.parallel, index)
        stage = self._stage = self._new_stage(op.location, wide, scope)
        stage.identity = reductions.identity(kind, wide)
        stage.reduced, stage.contraction = reduced, op if is_contraction else None
        with ir.InsertionPoint(stage.block):
            stage.running = _placeholder(wide)
            operands = []
            for operand, read in zip(op.operands, reads, strict=True):
                operands.append(self._element(operand, read.index, self._undecided(read.guards)))
                # The two factors stay two operands, even when they are the same element.
                stage.elements.clear()
            if is_contraction:
                result = scalar_of(op, [stage.running.result, *operands])
            else:
                term = scalars.convert(operands[0], element, wide)
                result = reductions.combine(kind, wide, stage.running.result, term)
            self._finish_stage(result)
        return stage


def locate(value: ir.Value, index: Index, loops: KernelLoops) -> tuple[ir.Value, Size]:
    """The kernel's operand behind some views, and an element's offset, in the value's elements."""
    view = operations.producer(value)
    if view is None:
        return value, sizes.flatten_index(index, tensors.shape(value))
    (read,) = reads_of(view, index, loops)
    source, offset = locate(view.operands[0], read.index, loops)
    if view.name == "oar.unpack":
        offset = 2 * offset + index[-1] - 2 * read.index[-1]
    return source, offset


def _needs_fill(op: ir.Operation) -> bool:
    """A read from memory gives zero by itself, where a guard fails."""
    if "value" not in op.attributes:
        return False
    is_zero = fill_value(op) == 0 and math.copysign(1, fill_value(op)) > 0
    is_plain = tensors.dtype(op.result) == dtypes.widened(tensors.dtype(op.result))
    return not (is_zero and is_plain and operations.producer(op.operands[0]) is None)


def _placeholder(dtype: DType) -> ir.Operation:
    return ir.Operation.create("ub.poison", [scalars.scalar_type(dtype)]).operation
