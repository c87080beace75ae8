"""`oarlock checkpoint`."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from oarlock.api import public_errors
from oarlock.cli.formatting import format_bytes
from oarlock.cli.progress import ProgressBar
from oarlock.extras import require_torch_extra
from oarlock.request import ALLOW_PICKLE, ALLOW_REMOTE_CODE, WITHOUT_WEIGHTS, Trust
from oarlock_dialects.errors import CompileError

_NAMES_SHOWN = 6


def execute(options: argparse.Namespace) -> None:
    with public_errors(), _without_hints_for_compiling():
        _convert(options.source, options.destination)


def _convert(source: str, destination: Path) -> None:
    if os.path.isdir(source):
        source = os.path.abspath(source)
    elif os.path.exists(source) or source.startswith((".", "/", "~")):
        raise CompileError(f"there is no model folder at {source}")
    require_torch_extra(f"converting {source}", "torch", "transformers")
    from oarlock.hub.checkpoint import open_checkpoint

    with (
        _new_folder(destination) as draft,
        ProgressBar() as bar,
        open_checkpoint(source, Trust(), with_weights=True) as checkpoint,
    ):
        if checkpoint.quantization:
            raise CompileError(f"{source} is in FP8 already")
        bar.frontend_step("loading")
        from oarlock.hub.fp8_export import write_fp8

        count, wide = write_fp8(checkpoint, draft, bar.frontend_step)
    size = format_bytes(sum(path.stat().st_size for path in destination.glob("*.safetensors")))
    print(f"Wrote {destination}: {size}, {count} tensors in FP8")
    if wide:
        rest = f" and {len(wide) - _NAMES_SHOWN} more" if len(wide) > _NAMES_SHOWN else ""
        print(f"Left wide: {', '.join(wide[:_NAMES_SHOWN])}{rest}")


@contextlib.contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `path` if the block ends normally."""
    target = Path(os.path.realpath(path))
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise CompileError(f"cannot write {path}: it exists; name a new or empty folder")
    try:
        with tempfile.TemporaryDirectory(prefix=".oarlock-", dir=target.parent) as private:
            # A folder of its own, since a temporary one is closed to other users.
            draft = Path(private, "draft")
            draft.mkdir()
            yield draft
            draft.rename(target)
    except OSError as error:
        raise CompileError(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def _without_hints_for_compiling() -> Iterator[None]:
    """They name options that this command lacks."""
    try:
        yield
    except CompileError as error:
        cause, _, hint = str(error).rpartition("\n")
        if hint in (ALLOW_PICKLE, ALLOW_REMOTE_CODE, WITHOUT_WEIGHTS):
            raise CompileError(cause) from None
        raise
