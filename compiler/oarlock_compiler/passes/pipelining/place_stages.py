from __future__ import annotations

import bisect
import dataclasses
import difflib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.pipelining.stages import Dependence, mark
from oarlock_compiler.passes.sharding.auto.footprints import Footprints
from oarlock_compiler.passes.sharding.auto.goal import Call, calls_of
from oarlock_compiler.passes.sharding.auto.rates import Rates, rates_of
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.scopes import has_control_flow

# As shares of a stage's time: what a cut must gain to cross several tensors, or to part a kernel.
_SEVERAL_TENSORS, _PARTED_KERNEL = 0.05, 0.01
# The sum of the stages' times to this power is nearly their maximum, but evens out the rest too.
_POWER = 8
_MOST_CANDIDATES = 1024


@dataclass(frozen=True)
class PlaceStages(Pass):
    """Cuts the model's ops, in their order, into the stages of a pipeline, and marks each op.

    Unless the user has named the modules that start them, the stages take about equal time, and
    little crosses each cut. It runs before the model is differentiated.
    """

    name = "place-stages"
    target: str = "cpu"

    def run(self, program: Program) -> None:
        if (settings := Pipelining.of(program)) is None:
            return
        main = program.main()
        if has_control_flow(main):
            raise CompileError("a model with branches or loops cannot be cut into a pipeline")
        dependence, body = Dependence(program, main), operations.ops_in(operations.body(main))
        ops = [op for op in body if dependence.is_staged(op)]
        names = [_names_of(op, dependence) for op in ops]
        if settings.stage_starts:
            cuts = _named_cuts(settings.stage_starts, names)
        else:
            count = settings.positions(program) * settings.chunks
            has_weights = [bool(dependence.parameters_read_by(op)) for op in ops]
            if sum(has_weights) < count:
                raise CompileError(
                    f"the pipeline has {count} stages, but only {sum(has_weights)} of the model's "
                    "ops use a parameter; make its axis shorter, or give each rank fewer chunks"
                )
            cuts = _balanced_cuts(calls_of(program)[0], ops, has_weights, count, self._rates)
            firsts = (next(itertools.compress(names[c:], has_weights[c:]))[0] for c in cuts)
            dataclasses.replace(settings, stage_starts=list(firsts)).record(program)

        stages = {op: bisect.bisect(cuts, number) for number, op in enumerate(ops)}
        for op in reversed(body[:-1]):
            # The gradient of a shared weight is complete at its earliest user.
            users = (user for result in op.results for user in operations.users(result))
            first = min((stages[user] for user in users if user in stages), default=len(cuts))
            stages.setdefault(op, first)
        # Only now, since an op's location is part of its hash.
        for op, stage in list(stages.items()):
            mark(op, stage)

    @property
    def _rates(self) -> Rates:
        return rates_of(self.target)


def _names_of(op: ir.Operation, dependence: Dependence) -> list[str]:
    """Its module, and its parameters: a function has no modules."""
    layer = Source.of(op.location).layer
    return [*filter(None, [layer]), *sorted(dependence.parameters_read_by(op))]


def _named_cuts(starts: Sequence[str], names: Sequence[Sequence[str]]) -> list[int]:
    firsts: dict[str, int] = {}
    for number, name in ((number, name) for number, own in enumerate(names) for name in own):
        for module in itertools.accumulate(name.split("."), "{}.{}".format):
            firsts.setdefault(module, number)
    for start in starts:
        if start not in firsts:
            nearest = ", ".join(difflib.get_close_matches(start, firsts, cutoff=0))
            raise CompileError(
                f"stage_starts names {start!r:.80}, which is no module or parameter that the "
                f"model's activations pass through; the nearest names are {nearest or 'none'}"
            )
    cuts = [firsts[start] for start in starts]
    for stage, (begin, end) in enumerate(itertools.pairwise([0, *cuts])):
        if end <= begin:
            earlier = repr(starts[stage - 1]) if stage else "the start of the model"
            raise CompileError(
                f"stage {stage} would be empty: in stage_starts, {starts[stage]!r} does not come "
                f"after {earlier}"
            )
    return cuts


def _balanced_cuts(
    call: Call, ops: Sequence[ir.Operation], has_weights: Sequence[bool], count: int, rates: Rates
) -> list[int]:
    """A cut is the number of the op that follows it. Each stage gets an op with weights."""
    footprints = Footprints(call, find_constants(call.function))
    works = (footprints.work(op) for op in ops)
    elapsed = np.cumsum([0, *(rates.compute(w.flops, w.is_wide, sum(w.moved)) for w in works)])
    weighted = np.cumsum([0, *has_weights])
    fair = elapsed[-1] / count or rates.latency
    penalties = _cut_seconds(call, ops, rates, fair)
    # Of the cuts between two ops with weights, some must stay.
    by_weights = np.lexsort((penalties, weighted))
    kept = by_weights[np.unique(weighted[by_weights], return_index=True)[1]]
    places = np.union1d(kept, np.argsort(penalties, kind="stable")[:_MOST_CANDIDATES])

    begins, ends = places[:, None], places[None, :]
    costs = ((elapsed[ends] - elapsed[begins]) / fair) ** _POWER / _POWER + penalties[ends] / fair
    costs[weighted[ends] <= weighted[begins]] = np.inf
    best, choices = costs[0], []
    for _ in range(count - 1):
        totals = best[:, None] + costs
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    chosen = [len(places) - 1]
    for choice in reversed(choices):
        chosen.insert(0, int(choice[chosen[0]]))
    return [int(places[number]) for number in chosen[:-1]]


def _cut_seconds(
    call: Call, ops: Sequence[ir.Operation], rates: Rates, stage_seconds: float
) -> NDArray[np.float64]:
    """What a cut costs before each op, and after the last."""
    last_uses = {value: number for number, op in enumerate(ops) for value in op.operands}
    seconds, counts = np.zeros(len(ops) + 1), np.zeros(len(ops) + 1)
    for number, op in enumerate(ops):
        for value in op.results:
            crossed = slice(number + 1, last_uses.get(value, number) + 1)
            seconds[crossed] += rates.collective("permute", call.byte_count(value), 2)
            counts[crossed] += 1
    is_fused = False
    for number, op in reversed(list(enumerate(ops))[1:]):
        is_fused = is_fused if kind_of(op) == Kind.VIEW else kind_of(op) == Kind.ELEMENTWISE
        seconds[number] += stage_seconds * _PARTED_KERNEL * is_fused
    return seconds + stage_seconds * _SEVERAL_TENSORS * (counts > 1)
