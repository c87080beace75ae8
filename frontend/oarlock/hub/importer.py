"""Imports a checkpoint as a program."""

from __future__ import annotations

from collections.abc import Callable

from oarlock.hub.capture import capture
from oarlock.hub.checkpoint import Checkpoint
from oarlock.hub.companions import collect_assets, processor_settings
from oarlock.hub.loader import load_model, refuse_missing_weights
from oarlock.hub.quiet import quietly
from oarlock.request import Examples
from oarlock_compiler.stored_weights import stored_ops
from oarlock_dialects.program import Program


def import_checkpoint(
    checkpoint: Checkpoint, examples: Examples, announce: Callable[[str], None]
) -> tuple[Program, dict[str, bytes]]:
    """The program, and the files that travel with it."""
    with quietly():
        model, missing = load_model(checkpoint)
        announce("exporting")
        program = capture(model, processor_settings(checkpoint), examples)
    # Some checkpoints leave out weights that only training uses.
    refuse_missing_weights(checkpoint, missing & stored_ops(program.main()).keys())
    return program, collect_assets(checkpoint)
