"""What makes a program a training step, and the names of what that adds to it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oarlock_compiler.features.optimizers import OPTIMIZERS, Optimizer, check_optimizer
from oarlock_compiler.passes.sharding.split_state import split_states
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

SECTION = "training"
# The outputs.
LOSS, GRADIENT_NORM = "loss", "gradient_norm"
# The 0-d states.
LEARNING_RATE, STEP, CALLS = "#learning_rate", "#step", "#calls"
LOSS_SCALE, CLEAN_STEPS = "#loss_scale", "#clean_steps"

_ATTRIBUTE = "oar.training"
# On a module: stored tensors that the source model does not train, such as its buffers.
UNTRAINED = "oar.untrained"
_VERSION = 1


@dataclass(frozen=True)
class Training:
    optimizer: Optimizer
    # Whether the importer has kept the model's dropout.
    dropout: bool = True
    # The trained states, once the gradients have been requested.
    parameters: Sequence[str] = ()

    @staticmethod
    def checked(optimizer: object, dropout: object = True) -> Training | None:
        if not isinstance(dropout, bool):
            raise CompileError(f"dropout must be True or False, not {dropout!r:.80}")
        if optimizer is None and not dropout:
            raise CompileError("dropout is a setting of training, so it needs an optimizer")
        return None if optimizer is None else Training(check_optimizer(optimizer), dropout)

    @staticmethod
    def of(program: Program) -> Training | None:
        if (text := program.get(_ATTRIBUTE)) is None:
            return None
        try:
            fields = json.loads(text)
            settings = fields.pop("optimizer")
            optimizer = OPTIMIZERS[settings.pop("name")](**settings)
            return Training(check_optimizer(optimizer), **fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CompileError(f"the module's {_ATTRIBUTE} is not valid: {error!r}") from None

    def record(self, program: Program) -> None:
        program.set(_ATTRIBUTE, json.dumps(self.describe(), separators=(",", ":")))

    def describe(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return fields | {"optimizer": {"name": self.optimizer._name, **fields["optimizer"]}}

    def encode(self, program: Program) -> bytes:
        split = {"shardings": split_states(program)}
        paired = {"complex": program.complex_names("weights")}
        return json.dumps({"version": _VERSION, **self.describe(), **paired, **split}).encode()
