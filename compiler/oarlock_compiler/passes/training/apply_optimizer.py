from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features import training
from oarlock_compiler.features.optimizers import Change, Optimizer
from oarlock_compiler.features.parameters import stored_ops
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_compiler.passes.training.gradient_norm import joint_norm
from oarlock_compiler.passes.training.loss_scaling import adjust_scale
from oarlock_compiler.passes.training.placement import Placement, gather_for_use, moved, place
from oarlock_compiler.passes.training.step_parts import (
    matching,
    number_state,
    set_outputs,
    trained_state,
)
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.dtypes import I64
from oarlock_dialects.formulas import Term
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program, output_names, returned
from oarlock_dialects.shardings import Sharding

# As in `torch.nn.utils.clip_grad_norm_`.
_CLIPPING_EPSILON = 1e-6


@dataclass(frozen=True)
class ApplyOptimizer(Pass):
    """Replaces the gradients that a training step returns by updates of its state.

    The step then returns the loss and the gradients' norm. If that is not finite, no state changes
    but the loss scale. On a mesh it follows propagation, and says itself where its tensors lie.
    """

    name = "apply-optimizer"

    def run(self, program: Program) -> None:
        if (step := Training.of(program)) is None:
            return
        main = program.main()
        (_, loss), *gradients = zip(output_names(main), returned(main), strict=True)
        *body, end = operations.ops_in(operations.body(main))
        with ir.InsertionPoint(end), Source(operation="the optimizer").location():
            update = _Update(program, step.optimizer, {name: Term(g) for name, g in gradients})
            for op in body:
                if op.name == "oar.update" and operations.producer(op.operands[0], "oar.state"):
                    state, new = map(Term, op.operands)
                    op.erase()
                    _store(state, new, update.is_finite)
            update.build(undecayed=matching(program, "no_decay", step.optimizer.no_decay))
        set_outputs(main, [(training.LOSS, loss), (training.GRADIENT_NORM, update.norm.value)])
        clean_up(program)


class _Update:
    def __init__(
        self, program: Program, optimizer: Optimizer, gradients: Mapping[str, Term]
    ) -> None:
        self._optimizer, self._gradients = optimizer, dict(gradients)
        self._rate = Term(number_state(program, training.LEARNING_RATE, optimizer.lr))
        stored, self._mesh = stored_ops(program.main()), program.mesh()
        self._states = {name: Term(stored[name].result) for name in gradients}
        self._placements = {n: Placement.of(program, s.value) for n, s in self._states.items()}
        for name, placement in self._placements.items() if self._mesh else ():
            self._gradients[name] = _summed_at_once(gradients[name], placement.gradient)
        for name, placement in self._placements.items() if self._mesh else ():
            gather_for_use(self._states[name].value, placement)
        scale = stored.get(training.LOSS_SCALE)
        self._scale = None if scale is None else Term(scale.result)
        # What the gradients are still to be multiplied by, if anything.
        self._factor = None if self._scale is None else 1 / self._scale
        self._sums: dict[str, Term] = {}
        if optimizer.accumulation_steps > 1:
            self._accumulate()
        self.norm = joint_norm(
            ((g, self._placements[name].gradient) for name, g in self._gradients.items()),
            self._mesh,
        )
        if self._factor is not None:
            self.norm *= self._factor
        self.is_finite = self.norm < math.inf

    def _accumulate(self) -> None:
        for name, gradient in self._gradients.items():
            with _place_of(name):
                self._sums[name] = _zeros(
                    f"{name}#gradient", gradient, self._placements[name].gradient
                )
                self._gradients[name] = self._sums[name] + _scaled(gradient, self._factor)
        self._factor = self._rate.like(1 / self._optimizer.accumulation_steps)

    def build(self, undecayed: set[str]) -> None:
        optimizer, is_applied, factor = self._optimizer, self.is_finite, self._factor
        if self._sums:
            calls = Term(ops.state(training.CALLS, [], I64, zeroed=True))
            goes_on = calls + 1 < optimizer.accumulation_steps
            _store(calls, (calls + 1).where(goes_on), self.is_finite)
            is_applied &= ~goes_on
            for name, total in self._sums.items():
                with _place_of(name):
                    kept = self._gradients[name].where(_spread(goes_on, total))
                    _store(total, kept, self.is_finite)
        if self._scale is not None:
            adjust_scale(self._scale, self.is_finite, is_applied)
        if optimizer.max_grad_norm is not None:
            clip = (optimizer.max_grad_norm / (self.norm + _CLIPPING_EPSILON)).apply("min", 1)
            factor = clip if factor is None else factor * clip
        steps = Term(ops.state(training.STEP, [], I64, zeroed=True))
        _store(steps, steps + 1, is_applied)
        for name, gradient in self._gradients.items():
            with _place_of(name):
                decay = 0.0 if name in undecayed else optimizer.weight_decay
                self._change(name, _scaled(gradient, factor), steps + 1, decay, is_applied)

    def _change(self, name: str, gradient: Term, step: Term, decay: float, when: Term) -> None:
        kind, sharding = tensors.dtype(gradient.value), self._placements[name].optimizer
        parameter = state = self._states[name]
        if self._mesh:
            parameter, gradient = (Term(moved(x.value, sharding)) for x in (state, gradient))
        moment = functools.cache(lambda key: _zeros(f"{name}#{key}", state, sharding))
        change = Change(parameter, gradient, self._rate.cast(kind), step.cast(kind), decay, moment)
        new, moments = self._optimizer._update(change)
        for key, value in moments.items():
            _store(moment(key), value, when)
        ops.update(state.value, new.where(_spread(when, new), parameter).value)


def _place_of(parameter: str) -> ir.Location:
    return Source(parameter, "the optimizer").location()


def _summed_at_once(gradient: Term, sharding: Sharding) -> Term:
    """So that it travels while the backward pass goes on."""
    source = operations.producer(gradient.value)
    with (
        ir.InsertionPoint.after(source) if source else ir.InsertionPoint.current,
        gradient.value.location,
    ):
        return Term(moved(gradient.value, sharding))


def _zeros(name: str, like: Term, sharding: Sharding) -> Term:
    state = trained_state(name, *tensors.describe_type(like.value.type), zeroed=True)
    return Term(place(state, sharding))


def _spread(scalar: Term, like: Term) -> Term:
    return scalar.spread(like, range(tensors.rank(like.value)))


def _scaled(tensor: Term, factor: Term | None) -> Term:
    if factor is None:
        return tensor
    return tensor * _spread(factor.cast(tensors.dtype(tensor.value)), tensor)


def _store(state: Term, new: Term, when: Term) -> None:
    ops.update(state.value, new.where(_spread(when, state), state).value)
