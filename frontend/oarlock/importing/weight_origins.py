"""What a training step keeps of its source model, so that `save_weights` can write all of it."""

from __future__ import annotations

import copy
import sys

import numpy as np

from oarlock.files.assets import CONFIG
from oarlock_compiler.artifact.plan import Contents, Weight
from oarlock_compiler.features.parameters import parameter_ops
from oarlock_compiler.features.training import Training
from oarlock_dialects.program import Program

_FROZEN = "frozen/"


def frozen_sections(program: Program, contents: Contents) -> dict[str, bytes]:
    """The parameters that the weights hold only packed, folded or narrowed.

    Sections stay in the file, so they take no memory on the device.
    """
    if Training.of(program) is None:
        return {}
    held = {w.name for w in contents.weights if not (isinstance(w, Weight) and w.axes)}
    held |= {state.name for state in contents.plan.states}
    return {
        _FROZEN + name: np.ascontiguousarray(program.weights[name]).tobytes()
        for name in parameter_ops(program)
        if name not in held and name in program.weights
    }


def module_assets(model: object) -> dict[str, bytes]:
    """The configuration of a transformers model that the user has loaded."""
    # Only a process that has imported it can hold one of its objects.
    models = sys.modules.get("transformers.modeling_utils")
    if not (models and isinstance(model, models.PreTrainedModel)):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    return {CONFIG: config.to_json_string().encode()}
