from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler import training
from oarlock_compiler.optimizers import Change, Optimizer
from oarlock_compiler.parameters import stored_ops
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_compiler.passes.training.loss_scaling import adjust_scale
from oarlock_compiler.passes.training.step_parts import matching, number_state, set_outputs
from oarlock_compiler.training import Training
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.dtypes import F32, F64, I64
from oarlock_dialects.formulas import Term
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program, output_names, returned

# As in `torch.nn.utils.clip_grad_norm_`.
_CLIPPING_EPSILON = 1e-6


@dataclass(frozen=True)
class ApplyOptimizer(Pass):
    """Replaces the gradients that a training step returns by updates of its state.

    The step then returns the loss and the gradients' norm. If that is not finite, no state changes
    but the loss scale.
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
        scale = stored_ops(program.main()).get(training.LOSS_SCALE)
        self._scale = None if scale is None else Term(scale.result)
        # What the gradients are still to be multiplied by, if anything.
        self._factor = None if self._scale is None else 1 / self._scale
        self._sums: dict[str, Term] = {}
        if optimizer.accumulation_steps > 1:
            self._accumulate()
        self.norm = _joint_norm(self._gradients.values())
        if self._factor is not None:
            self.norm *= self._factor
        self.is_finite = self.norm < math.inf

    def _accumulate(self) -> None:
        for name, gradient in self._gradients.items():
            with _place_of(name):
                self._sums[name] = _zeros(f"{name}#gradient", gradient)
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
        shape, kind = tensors.describe_type(gradient.value.type)
        parameter = Term(ops.state(name, shape, kind))
        moment = functools.cache(lambda key: _zeros(f"{name}#{key}", gradient))
        change = Change(parameter, gradient, self._rate.cast(kind), step.cast(kind), decay, moment)
        new, moments = self._optimizer._update(change)
        for key, value in moments.items():
            _store(moment(key), value, when)
        _store(parameter, new, when)


def _place_of(parameter: str) -> ir.Location:
    return Source(parameter, "the optimizer").location()


def _zeros(name: str, like: Term) -> Term:
    return Term(ops.state(name, *tensors.describe_type(like.value.type), zeroed=True))


def _spread(scalar: Term, like: Term) -> Term:
    return scalar.spread(like, range(tensors.rank(like.value)))


def _scaled(tensor: Term, factor: Term | None) -> Term:
    if factor is None:
        return tensor
    return tensor * _spread(factor.cast(tensors.dtype(tensor.value)), tensor)


def _store(state: Term, new: Term, when: Term) -> None:
    ops.update(state.value, new.where(_spread(when, state), state).value)


def _joint_norm(gradients: Iterable[Term]) -> Term:
    sums = []
    for gradient in gradients:
        with gradient.value.location:
            sums.append(_sum_of_squares(gradient))
    kind = F64 if any(tensors.dtype(total.value) == F64 for total in sums) else F32
    return (
        functools.reduce(operator.add, (total.cast(kind) for total in sums)).apply("sqrt").cast(F32)
    )


def _sum_of_squares(tensor: Term) -> Term:
    """By rows first, which threads share."""
    squares, axes = tensor * tensor, range(tensors.rank(tensor.value))
    if len(axes) > 1:
        return squares.sum(axes[1:]).sum([0])
    return squares.sum(axes) if axes else squares
