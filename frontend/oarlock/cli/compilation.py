"""What `compile` and `verify` make of the options that they share."""

from __future__ import annotations

import argparse

from oarlock.cli.progress import ProgressBar
from oarlock.cli.training_arguments import optimizer_settings
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import Source, import_model
from oarlock.importing.weights import checked_weights
from oarlock_compiler.custom.kernel import Kernel, read_kernels
from oarlock_compiler.features import corruption
from oarlock_compiler.features.generation import limit_length
from oarlock_compiler.features.optimizers import OPTIMIZERS
from oarlock_compiler.features.recipes import Recipe
from oarlock_compiler.features.training import Training


def recipe_of(options: argparse.Namespace) -> Recipe | None:
    if options.precision is None:
        return None
    # A pattern that is given twice takes its later place.
    overrides: dict[str, str] = {}
    for pattern, name in options.override:
        overrides.pop(pattern, None)
        overrides[pattern] = name
    wide = "f32" if options.wide is None else options.wide
    return Recipe(options.precision, overrides, wide=wide, attention=options.attention)


def kernels_of(options: argparse.Namespace) -> tuple[Kernel, ...]:
    """Before the model is loaded, since the file may define ops that a `.pt2` file names."""
    return read_kernels(options.kernels) if options.kernels else ()


def import_source(options: argparse.Namespace, bar: ProgressBar) -> Source:
    trust = Trust(options.trust_remote_code, options.allow_pickle)
    weights = checked_weights(options.weights)
    optimizer = options.optimizer and OPTIMIZERS[options.optimizer](**optimizer_settings(options))
    training = Training.checked(optimizer, options.dropout)
    period = corruption.checked_period(options.detect_corruption)
    source = import_model(options.model, Examples(), trust, weights, bar.frontend_step, training)
    if options.max_length is not None:
        limit_length(source.program, options.max_length)
    corruption.record_period(source.program, period)
    return source
