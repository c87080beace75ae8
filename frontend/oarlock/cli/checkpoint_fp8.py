"""`oarlock checkpoint convert --precision fp8`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.api import public_errors
from oarlock.cli.formatting import format_bytes
from oarlock.cli.progress import ProgressBar
from oarlock.importing.request import ALLOW_PICKLE, ALLOW_REMOTE_CODE, WITHOUT_WEIGHTS, Trust
from oarlock.refusals.extras import require_torch_extra
from oarlock_dialects.errors import CompileError
from oarlock_runtime._drafts import draft_in, publish, writing

if TYPE_CHECKING:
    from oarlock.hub.checkpoint import Checkpoint

_NAMES_SHOWN = 6


def convert_to_fp8(source: str, destination: Path) -> None:
    target = Path(os.path.realpath(destination))
    with (
        public_errors(),
        writing(destination),
        draft_in(target.parent) as draft,
        ProgressBar() as bar,
        opened(source) as checkpoint,
    ):
        if checkpoint.quantization:
            raise CompileError(f"{source} is in FP8 already")
        bar.frontend_step("loading")
        from oarlock.hub.fp8_export import write_fp8

        count, wide = write_fp8(checkpoint, draft, bar.frontend_step)
        publish(draft, target)
    size = format_bytes(sum(path.stat().st_size for path in destination.glob("*.safetensors")))
    print(f"Wrote {destination}: {size}, {count} tensors in FP8")
    if wide:
        rest = f" and {len(wide) - _NAMES_SHOWN} more" if len(wide) > _NAMES_SHOWN else ""
        print(f"Left wide: {', '.join(wide[:_NAMES_SHOWN])}{rest}")


@contextlib.contextmanager
def opened(source: str) -> Iterator[Checkpoint]:
    """A model folder, or a Hub model once it is downloaded."""
    if os.path.isdir(source):
        source = os.path.abspath(source)
    elif os.path.exists(source) or source.startswith((".", "/", "~")):
        raise CompileError(f"there is no model folder at {source}")
    require_torch_extra(f"converting {source}", "torch", "transformers")
    from oarlock.hub.checkpoint import open_checkpoint

    with (
        _without_hints_for_compiling(),
        open_checkpoint(source, Trust(), with_weights=True) as checkpoint,
    ):
        yield checkpoint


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
