from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.kernels.attention_codes import codes_and_scales, why_not_codes
from oarlock_compiler.passes.kernels.tile_states import add_tiles
from oarlock_compiler.passes.placement import DevicePass, placed_like
from oarlock_compiler.passes.remarks import remark
from oarlock_compiler.passes.rewriting import clean_up, rewrite
from oarlock_dialects import operations, ops, sizes
from oarlock_dialects.dtypes import F32, DType
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.attending import FACTORS, SCALES, TILE
from oarlock_dialects.ops.attention_gradients import flash_gradient
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import STEP, Program
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape

LARGEST_HEAD = 256
_FEW_QUERIES = 16
# A part of the keys must be long enough to pay for merging it.
_FEWEST_KEYS_IN_A_PART = 4 * TILE


@dataclass(frozen=True)
class TileAttention(DevicePass):
    """Turns each `oar.attention` into an `oar.flash`, and works out which of its tiles are hidden.

    The kernel also does the cast and the transposition that follow it. If there are too few queries
    to keep the workers busy, as in decoding, it deals the keys out among them. Attention in FP8
    takes codes and scales if the target has a kernel for it, and else gets a remark.

    A gradient by a factor becomes an `oar.flash_gradient`, for which the attention also gives its
    statistics.
    """

    name = "tile-attention"
    # How many work items should be able to run at once.
    workers: int = 16
    # 1 for a target whose flash kernel multiplies in FP8.
    fp8: int = 0
    # 0 for a target whose gradient kernels have work items for each tile, and not for each head.
    splits_gradients: int = 1

    def run(self, program: Program) -> None:
        is_changed = False
        for function in program.entry_points():
            found = []
            for op in self.own_ops(function):
                if op.name in attending.FUSED and not (reason := _refusal(op)):
                    found.append(op)
                elif op.name == "oar.attention" and function == program.main():
                    remark(program, self.name, op, f"attention stores its scores, since {reason}")
            self._replace_all(found, program)
            is_changed |= bool(found)
        if is_changed:
            # Layers that have equal masks come to share one, and so its analysis.
            rewrite(program, *SIMPLIFICATIONS)
            for function in program.entry_points():
                add_tiles(function)
            clean_up(program)

    def _replace_all(self, found: list[ir.Operation], program: Program) -> None:
        sweeps, origins = _find_sweeps(found), _find_origins(found)
        differentiated = set(origins.values())
        statistics: dict[ir.Operation | None, ir.Value | None] = {}
        for op in found:
            with ir.InsertionPoint(op), op.location:
                if op.name == "oar.attention":
                    statistics[op] = self._replace(op, program, op in differentiated)
                elif op in sweeps:
                    self._replace_gradients(sweeps[op], statistics.get(origins[op]), program)

    def _codes(self, op: ir.Operation, program: Program) -> dict[str, ir.Value]:
        if not attribute(op, "fp8"):
            return {}
        is_main = op.parent == program.main()
        if not self.fp8:
            reason = "only sm_90 has a kernel for them" if is_main else None
        elif not is_main:
            reason = "a generation step's cache holds them wide"
        elif program.ranges().at_most(shape(op.operands[0])[-2], _FEW_QUERIES):
            reason = f"it has at most {_FEW_QUERIES} queries"
        elif (reason := why_not_codes(op)) is None:
            codes, scales = zip(*codes_and_scales(op), strict=True)
            return dict(zip((*FACTORS, *SCALES), (*codes, *scales), strict=True))
        if reason:
            remark(program, self.name, op, f"attention widens its FP8 values, since {reason}")
        return {}

    def _parts(self, op: ir.Operation, ranges: Ranges) -> Size:
        *batch, queries, keys = attending.scores_shape(op)
        is_step = attribute(op.parent, "sym_name") == STEP
        if not (is_step or ranges.at_most(queries, _FEW_QUERIES)):
            return 1
        items = sizes.product(batch) * sizes.ceil_div(queries, _FEW_QUERIES)
        return self._share_out(items, keys, ranges)

    def _share_out(self, items: Size, keys: Size, ranges: Ranges) -> Size:
        """The parts of the keys that give idle workers something to do."""
        idle = self.workers // ranges.apply("max", items, 1)
        most = keys // _FEWEST_KEYS_IN_A_PART
        if min(ranges.interval(size)[1] for size in (idle, most)) <= 1:
            return 1
        return ranges.apply("max", ranges.apply("min", idle, most), 1)

    def _replace(
        self, op: ir.Operation, program: Program, is_differentiated: bool
    ) -> ir.Value | None:
        """Returns its statistics, if it is differentiated."""
        given = _tiled_operands(op) | self._codes(op, program)
        is_partial = attribute(op, "partial", False)
        parts = 1 if is_differentiated else self._parts(op, program.ranges())
        if parts == 1 and not is_partial:
            statistics = _statistics(op, given) if is_differentiated else None
            end = _End.of(op)
            end.replace(placed_like(op, attending.flash(op, given, end.dtype, end.order)))
            return statistics
        partials = attending.flash(op, given, F32, range(rank(op.result) - 1), parts)
        weighted, peak, total = attending.merge_parts(placed_like(op, partials))
        result = (
            attending.join_partial(weighted, peak, total)
            if is_partial
            else attending.normalize(weighted, total, attribute(op, "empty_is_nan", False))
        )
        op.result.replace_all_uses_with(ops.cast(result, dtype(op.result)))
        *outer, columns = shape(result)
        starts = [*[0] * len(outer), columns - 2]
        return ops.slice(result, starts, [*outer, 2]) if is_differentiated else None

    def _replace_gradients(
        self, sweep: list[ir.Operation], statistics: ir.Value | None, program: Program
    ) -> None:
        given = _tiled_operands(sweep[0])
        if statistics is None:
            reason = "no fused attention has the same operands"
            remark(
                program, self.name, sweep[0], f"a gradient repeats its attention, since {reason}"
            )
            statistics = _statistics(sweep[0], given)
        given |= {"statistics": statistics, "baseline": ops.cast(given["baseline"], F32)}
        *batch, _, keys = attending.scores_shape(sweep[0])
        parts = self._share_out(sizes.product(batch), keys, program.ranges())
        # The tiled ops stand side by side, so that they can share a kernel.
        built: list[tuple[_End, ir.Value]] = []
        for op in sweep:
            end = _End.of(op)
            if attribute(op, "by") == "query" and parts != 1 and self.splits_gradients:
                tiled = flash_gradient(op, given, F32, end.order, parts)
            else:
                tiled = flash_gradient(op, given, end.dtype, end.order)
            built.append((end, placed_like(op, tiled)))
        for end, tiled in built:
            has_parts = "parts" in tiled.owner.attributes
            end.replace(ops.cast(ops.reduce("sum", tiled, [0]), end.dtype) if has_parts else tiled)


@dataclass(frozen=True)
class _End:
    """The cast and the transpositions after an op, which its kernel does too."""

    replaced: ir.Value
    order: list[int]
    # One that only some users want. The others read the result through its inverse.
    permutation: Sequence[int]

    @staticmethod
    def of(op: ir.Operation) -> _End:
        replaced, unchanged = op.result, range(rank(op.result))
        order = list(unchanged[:-1])
        while len(users := operations.users(replaced)) == 1 and _can_absorb(users[0], op):
            replaced = users[0].result
            order = [order[axis] for axis in attribute(users[0], "permutation", unchanged)[:-1]]
        wishes = [user for user in users if user.name == "oar.transpose" and _can_absorb(user, op)]
        permutation = attribute(wishes[0], "permutation") if len(wishes) == 1 else unchanged
        return _End(replaced, [order[axis] for axis in permutation[:-1]], permutation)

    @property
    def dtype(self) -> DType:
        return dtype(self.replaced)

    def replace(self, result: ir.Value) -> None:
        self.replaced.replace_all_uses_with(ops.transpose(result, inverse(self.permutation)))


def _refusal(op: ir.Operation) -> str | None:
    if dtype(op.operands[0]).itemsize not in (2, 4):
        return f"it computes in {dtype(op.operands[0])}"
    for size in (shape(op.operands[0])[-1], shape(op.operands[2])[-1]):
        if not isinstance(size, int) or not 0 < size <= LARGEST_HEAD:
            return f"its head size is {size}, and not a number from 1 to {LARGEST_HEAD}"
    return None


def _can_absorb(user: ir.Operation, attention: ir.Operation) -> bool:
    if user.name == "oar.cast":
        return dtype(user.result) == dtype(attention.operands[0]) and dtype(user.operands[0]) == F32
    last = rank(attention.result) - 1
    return user.name == "oar.transpose" and last in attribute(user, "permutation")[-1:]


def _softmax_of(op: ir.Operation) -> Hashable:
    """What is equal for attention and its gradients."""
    given = attending.named_operands(op)
    operands = [given.get(name) for name in ("query", "key", "bias", "mask", "fill")]
    return (*operands, *(attribute(op, name) for name in ("scale", "softcap", "causal")))


def _find_sweeps(found: list[ir.Operation]) -> dict[ir.Operation, list[ir.Operation]]:
    """The gradients that have the same operands, by the first of them."""
    sweeps: dict[Hashable, list[ir.Operation]] = defaultdict(list)
    for op in found:
        if attribute(op, "by") in FACTORS:
            sweeps[_softmax_of(op), attribute(op, "gain"), *op.operands].append(op)
    return {sweep[0]: sweep for sweep in sweeps.values()}


def _find_origins(found: list[ir.Operation]) -> dict[ir.Operation, ir.Operation | None]:
    """For each gradient, an earlier attention with its softmax."""
    attentions: dict[Hashable, ir.Operation] = {}
    origins = {}
    for op in found:
        if op.name == "oar.attention":
            attentions.setdefault(_softmax_of(op), op)
        elif attribute(op, "by") in FACTORS:
            origins[op] = attentions.get(_softmax_of(op))
    return origins


def _statistics(op: ir.Operation, given: Mapping[str, ir.Value]) -> ir.Value:
    order = range(rank(op.result) - 1)
    return placed_like(op, attending.flash(op, given, F32, order, statistics=True))


def _tiled_operands(op: ir.Operation) -> dict[str, ir.Value]:
    """In the terms of `oar.flash`, whose bias holds the fill too."""
    given, scores = attending.named_operands(op), attending.scores_shape(op)
    bias, mask = given.get("bias"), given.get("mask")
    bias = None if bias is None else ops.cast(bias, F32)
    hiding = [] if mask is None else [(mask, given.get("fill"))]
    hiding += [(attending.causal_mask(scores), None)] if attribute(op, "causal") else []
    for visible, fill in hiding:
        fill = ops.full(scores, -math.inf, F32) if fill is None else ops.cast(fill, F32)
        bias = ops.select(visible, ops.full(scores, 0, F32) if bias is None else bias, fill)
        mask = visible if mask is None or mask == visible else ops.elementwise("and", mask, visible)
    return given | {name: x for name, x in (("bias", bias), ("mask", mask)) if x is not None}
