"""The optimizers: their settings, and the formula by which each changes one parameter."""

from __future__ import annotations

import dataclasses
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from oarlock_dialects.errors import CompileError
from oarlock_dialects.formulas import Term


class Change(NamedTuple):
    """What one parameter's update starts from. The scalars are 0-d."""

    parameter: Term
    gradient: Term
    learning_rate: Term
    # Counts from 1.
    step: Term
    weight_decay: float
    # The optimizer's own tensor of this name, which starts as zeros.
    moment: Callable[[str], Term]

    def spread(self, scalar: Term) -> Term:
        return scalar.spread(self.parameter, range(len(self.parameter.value.type.shape)))


@dataclass(frozen=True)
class Optimizer(ABC):
    """The settings that all optimizers take, by keyword.

    Args:
        max_grad_norm: Scales all gradients down, so that their joint norm is at most this.
        accumulation_steps: Only every so many calls update, with the mean of their gradients.
        frozen: `fnmatch` patterns over the names of parameters that are not to be trained.
        no_decay: Patterns over the names of parameters that weight decay leaves alone.
    """

    _name: ClassVar[str]
    if TYPE_CHECKING:
        # Fields of each optimizer, in the places that PyTorch gives them.
        @property
        def lr(self) -> float: ...
        @property
        def weight_decay(self) -> float: ...

    _: KW_ONLY
    max_grad_norm: float | None = None
    accumulation_steps: int = 1
    frozen: Sequence[str] = ()
    no_decay: Sequence[str] = ()

    @property
    @abstractmethod
    def _moments(self) -> int:
        """How many tensors it keeps for each parameter."""

    @abstractmethod
    def _update(self, change: Change) -> tuple[Term, dict[str, Term]]:
        """The new parameter, and the new moments by name."""

    def _checked(self) -> dict[str, Any]:
        """The settings, as plain values."""
        limit, steps = self.max_grad_norm, self.accumulation_steps
        if isinstance(steps, bool) or not (
            isinstance(steps, numbers.Integral) and 0 < steps < 2**31
        ):
            raise CompileError(f"accumulation_steps must be a positive integer, not {steps!r:.80}")
        if limit is not None and _number("max_grad_norm", limit) == 0:
            raise CompileError("max_grad_norm must be above 0, or None for no clipping")
        return {
            "lr": _number("lr", self.lr),
            "weight_decay": _number("weight_decay", self.weight_decay),
            "max_grad_norm": None if limit is None else float(limit),
            "accumulation_steps": int(steps),
            "frozen": _patterns("frozen", self.frozen),
            "no_decay": _patterns("no_decay", self.no_decay),
        }


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with the settings and the formula of `torch.optim.SGD`."""

    _name = "sgd"

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    @property
    def _moments(self) -> int:
        return int(self.momentum > 0)

    def _checked(self) -> dict[str, Any]:
        momentum = _number("momentum", self.momentum)
        dampening = _number("dampening", self.dampening)
        if self.nesterov and (momentum == 0 or dampening != 0):
            raise CompileError("nesterov needs a momentum, and no dampening")
        own = {"momentum": momentum, "dampening": dampening, "nesterov": bool(self.nesterov)}
        return super()._checked() | own

    def _update(self, change: Change) -> tuple[Term, dict[str, Term]]:
        direction, moments = change.gradient, {}
        if change.weight_decay:
            direction += change.parameter * change.weight_decay
        if self.momentum:
            added = direction
            if self.dampening:
                # The first step is not dampened.
                share = change.step.like(1 - self.dampening).where(change.step > 1, 1)
                added = direction * change.spread(share)
            velocity = change.moment("momentum_buffer") * self.momentum + added
            direction = direction + velocity * self.momentum if self.nesterov else velocity
            moments["momentum_buffer"] = velocity
        return change.parameter - direction * change.spread(change.learning_rate), moments


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay, with the settings and formula of `torch.optim.AdamW`."""

    _name = "adamw"

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2

    @property
    def _moments(self) -> int:
        return 2

    def _checked(self) -> dict[str, Any]:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise CompileError(f"betas must be a pair of numbers, not {self.betas!r:.80}")
        betas = tuple(_number("each of betas", beta, below=1) for beta in self.betas)
        return super()._checked() | {"betas": betas, "eps": _number("eps", self.eps)}

    def _update(self, change: Change) -> tuple[Term, dict[str, Term]]:
        first, second = self.betas
        gradient, parameter, rate = change.gradient, change.parameter, change.learning_rate
        mean = change.moment("exp_avg")
        mean += (gradient - mean) * (1 - first)
        square = change.moment("exp_avg_sq") * second + gradient * (1 - second) * gradient
        if change.weight_decay:
            parameter *= change.spread(1 - rate * change.weight_decay)
        correction = 1 / _one_minus_power(second, change.step).apply("sqrt")
        size = square.apply("sqrt") * change.spread(correction) + self.eps
        stride = change.spread(rate / _one_minus_power(first, change.step))
        return parameter - stride * mean / size, {"exp_avg": mean, "exp_avg_sq": square}


def _one_minus_power(base: float, exponent: Term) -> Term:
    """In f32, a base such as 0.999 would leave few digits of the difference."""
    return -(exponent * (math.log(base) if base else -math.inf)).apply("expm1")


OPTIMIZERS: dict[str, type[Optimizer]] = {kind._name: kind for kind in (AdamW, SGD)}


def check_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        kind = optimizer if isinstance(optimizer, type) else type(optimizer)
        raise CompileError(
            "optimizer must be oarlock.optim.AdamW(...) or oarlock.optim.SGD(...), not "
            f"{'the class ' * (kind is optimizer)}{kind.__module__}.{kind.__name__}"
        )
    return dataclasses.replace(optimizer, **optimizer._checked())


def _number(name: str, value: object, below: float = 2.0**127) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        hint = "; an optimizer is not given the parameters" * hasattr(value, "__next__")
        raise CompileError(f"{name} must be a number, not {value!r:.80}{hint}")
    if not 0 <= float(value) < below:
        limit = f"below {below:g}" if below == 1 else "finite"
        raise CompileError(f"{name} must be at least 0 and {limit}, not {value}")
    return float(value)


def _patterns(name: str, value: object) -> tuple[str, ...]:
    patterns = (value,) if isinstance(value, str) else value
    if not isinstance(patterns, tuple | list) or not all(isinstance(p, str) for p in patterns):
        raise CompileError(f"{name} must be a list of patterns over names, not {value!r:.80}")
    return tuple(patterns)
