"""Imports a checkpoint as a program."""

from __future__ import annotations

from collections.abc import Callable

from oarlock.hub.checkpoint import Checkpoint
from oarlock.hub.companions import collect_assets, processor_settings
from oarlock.hub.export import export_model
from oarlock.hub.loader import load_model, refuse_missing_weights
from oarlock.hub.quiet import quietly
from oarlock.request import Examples
from oarlock.torch_import import import_exported
from oarlock_dialects.program import Program


def import_checkpoint(
    checkpoint: Checkpoint, examples: Examples, announce: Callable[[str], None]
) -> tuple[Program, dict[str, bytes]]:
    """The program, and the files that travel with it."""
    with quietly():
        model, missing = load_model(checkpoint)
        announce("exporting")
        export = export_model(model, processor_settings(checkpoint), examples)
        # Some checkpoints leave out weights that only training uses.
        refuse_missing_weights(checkpoint, missing & export.used_weights())
        announce("importing")
        program = import_exported(export.exported, defaults=export.defaults, examples=export.sizes)
    return program, collect_assets(checkpoint)
