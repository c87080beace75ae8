from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.recipes import WIDE_PRECISIONS
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.layers import DIFFERENTIATED
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.dtypes import BF16, F16, F32, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute, producer, rebuild
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.ops.tables import reads_exact_table
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES, Kind, kind_of

_NARROW = {"bf16": BF16, "f16": F16}
_NORMS = ("oar.layer_norm", "oar.rms_norm")
_READ_WHOLE = (*_NORMS, "oar.rotary", "oar.amax")


@dataclass(frozen=True)
class SetPrecision(Pass):
    """Chooses the float type that the graph computes in. Inputs, outputs and state keep theirs.

    All f16 and bf16 work is first widened to f32. `tf32` then rounds the factors of matmul,
    convolution and attention, and nothing else. `bf16` and `f16` narrow those factors, embedding
    tables, and the activations that pass from one layer to the next or wait for a backward sweep;
    sums, norms, softmax, elementwise work and the gradients of weights stay in f32.
    """

    name = "set-precision"
    rounds = True
    precision: str = "f32"

    def __post_init__(self) -> None:
        if self.precision not in WIDE_PRECISIONS:
            choices = ", ".join(WIDE_PRECISIONS)
            raise CompileError(f"unknown precision {self.precision!r}; choose from {choices}")

    def run(self, program: Program) -> None:
        _widen(program.main())
        if self.precision == "tf32":
            _round_factors(program.main())
        elif self.precision in _NARROW:
            _Narrowing(_NARROW[self.precision]).run(
                program.main(), program.get(DIFFERENTIATED, False)
            )
        rewrite(program, *SIMPLIFICATIONS)
        program.set("oar.precision", self.precision)


def _body(function: ir.Operation) -> list[ir.Operation]:
    return operations.ops_in(operations.body(function))


def _is_half(value: ir.Value) -> bool:
    return tensors.dtype(value) in _NARROW.values()


def _widen(function: ir.Operation) -> None:
    wide: dict[ir.Value, ir.Value] = {}
    for op in _body(function):
        with ir.InsertionPoint(op), op.location:
            if kind_of(op) in (None, Kind.CUSTOM):
                for position, operand in enumerate(op.operands):
                    if operand in wide:
                        op.operands[position] = ops.cast(wide[operand], tensors.dtype(operand))
            elif kind_of(op) != Kind.STORED and any(map(_is_half, [*op.operands, op.result])):
                operands = [
                    (wide[v] if v in wide else ops.cast(v, F32)) if _is_half(v) else v
                    for v in op.operands
                ]
                shape = tensors.shape(op.result)
                if not _is_half(op.result):
                    op.result.replace_all_uses_with(rebuild(op, operands, shape))
                    continue
                fill = attribute(op, "value")
                changed = {} if fill is None else {"value": operations.scalar_attribute(fill, F32)}
                wide[op.result] = rebuild(op, operands, shape, F32, **changed)


def _factors(op: ir.Operation) -> list[ir.Value]:
    """The f32 operands that an op sums the products of."""
    count = attending.factor_count(op) or 2 * has_factors(op)
    factors = list(op.operands)[:count]
    # An outer product gains nothing, and models use one for the angles of their positions.
    is_outer = op.name == "oar.matmul" and tensors.shape(factors[0])[-1] == 1
    if is_outer or (factors and reads_exact_table(op)):
        return []
    return [factor for factor in factors if tensors.dtype(factor) == F32]


def _behind_views(value: ir.Value) -> ir.Value:
    while (view := producer(value)) and kind_of(view) == Kind.VIEW:
        value = view.operands[0]
    return value


def _under_views(value: ir.Value, convert: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """The same views of a converted source, so that their user can still absorb them."""
    view = producer(value)
    if view is None or kind_of(view) != Kind.VIEW:
        return convert(value)
    source = _under_views(view.operands[0], convert)
    return rebuild(view, [source], tensors.shape(value), tensors.dtype(source))


def _round_factors(function: ir.Operation) -> None:
    for op in _body(function):
        with ir.InsertionPoint(op), op.location:
            for position, factor in enumerate(_factors(op)):
                op.operands[position] = _under_views(
                    factor, lambda v: ops.elementwise("round_tf32", v)
                )
                op.attributes["tf32"] = ir.UnitAttr.get()


class _Narrowing:
    def __init__(self, narrow: DType) -> None:
        self._narrow = narrow

    def run(self, function: ir.Operation, is_differentiated: bool) -> None:
        body = _body(function)
        stored = _stored_activations(body, is_differentiated)
        for value in stored + (_saved_activations(body, set(stored)) if is_differentiated else []):
            self._round_for_all_users(value)
        for op in body:
            with ir.InsertionPoint(op), op.location:
                for position, factor in enumerate(_factors(op)):
                    op.operands[position] = _under_views(factor, self._cast)
                if _reads_table(op):
                    operands = [_under_views(op.operands[0], self._cast), *list(op.operands)[1:]]
                    rows = rebuild(op, operands, tensors.shape(op.result), self._narrow)
                    op.result.replace_all_uses_with(ops.cast(rows, F32))

    def _cast(self, value: ir.Value) -> ir.Value:
        return ops.cast(value, self._narrow)

    def _round_for_all_users(self, value: ir.Value) -> None:
        """With no user left for the wide value, only the narrow one is stored."""
        op = value.owner.operation
        uses = [(use.owner, use.operand_number) for use in value.uses if use.owner.name in RULES]
        with ir.InsertionPoint.after(op), op.location:
            rounded = ops.cast(self._cast(value), F32)
        for user, position in uses:
            user.operands[position] = rounded


def _reads_table(op: ir.Operation) -> bool:
    if kind_of(op) != Kind.GATHER or tensors.dtype(op.result) != F32:
        return False
    table = _behind_views(op.operands[0])
    return producer(table, "oar.weight") is not None and tensors.rank(table) > 1


def _stored_activations(body: list[ir.Operation], is_differentiated: bool) -> list[ir.Value]:
    """The f32 values that come from a layer's weights, and that a later layer reads from memory."""
    activations: set[ir.Value] = set()
    # For each value that is elementwise work on a contraction, that contraction's place.
    epilogue_of: dict[ir.Value, int] = {}
    stored: dict[ir.Value, None] = {}
    for place, op in enumerate(body):
        if op.name not in RULES:
            continue
        factors = _factors(op)
        read = [*factors, *([op.operands[0]] if op.name in _READ_WHOLE else [])]
        is_product = _is_product(op)
        if is_product:
            epilogue_of[op.result] = place
        elif kind_of(op) == Kind.ELEMENTWISE:
            # Where two contractions meet, the earlier has to wait in memory.
            meeting = {v: epilogue_of[v] for v in op.operands if v in epilogue_of}
            if meeting:
                epilogue_of[op.result] = max(meeting.values())
            # A backward sweep multiplies by slopes that f16 may not hold. Its sums are gradients of
            # weights, or on a mesh share one all-reduce if no term is rounded.
            if op.name in ("oar.add", "oar.mul") and not is_differentiated:
                read += [v for v, origin in meeting.items() if origin < epilogue_of[op.result]]
        for source in map(_behind_views, read):
            if source in activations and tensors.dtype(source) == F32:
                stored[source] = None
        if is_product or _reads_table(op) or not activations.isdisjoint(op.operands):
            activations.add(op.result)
    return list(stored)


def _is_product(op: ir.Operation) -> bool:
    return bool(_factors(op)) or op.name == "oar.scaled_matmul"


def _behind_products(body: list[ir.Operation]) -> set[ir.Value]:
    """What some product depends on. A weight's gradient is not among those values."""
    found: set[ir.Value] = set()
    for op in reversed(body):
        if op.name in RULES and (_is_product(op) or op.result in found):
            found.update(op.operands)
    return found


def _saved_activations(body: list[ir.Operation], stored: set[ir.Value]) -> list[ir.Value]:
    """The other results of layers and norms that are needed again after later products.

    A backward sweep often reads only a function of one, which a kernel can compute again.
    """
    feeding = _behind_products(body)
    # For each value, the place of the last product behind it, and the results that it is
    # elementwise work on.
    latest: dict[ir.Value, int] = defaultdict(int)
    origins: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    saved: dict[ir.Value, None] = {}
    for place, op in enumerate(body, 1):
        if op.name not in RULES:
            continue
        places = {latest[operand] for operand in op.operands} or {0}
        latest[op.result] = place if _is_product(op) else max(places)
        behind = dict.fromkeys(origin for operand in op.operands for origin in origins[operand])
        # A result takes in its bias, the scale of a whole tensor, and other results.
        is_scaled = op.name == "oar.mul" and _has_broadcast(op)
        is_affine = is_scaled or (op.name == "oar.add" and len(places) > 1)
        extends = is_affine and any(_behind_views(operand) in behind for operand in op.operands)
        if not extends:
            saved |= {origin: None for origin in behind if latest[origin] < max(places)}
        if op.result in stored or op.result not in feeding:
            continue
        if _is_product(op) or op.name in _NORMS or extends:
            origins[op.result] = [op.result]
        elif kind_of(op) in (Kind.ELEMENTWISE, Kind.VIEW):
            origins[op.result] = [origin for origin in behind if origin not in saved]
    return [value for value in saved if tensors.dtype(value) == F32]


def _has_broadcast(op: ir.Operation) -> bool:
    return any(producer(operand, "oar.broadcast") for operand in op.operands)
