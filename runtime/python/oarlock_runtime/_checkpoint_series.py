"""A folder of checkpoints: adding one, removing the oldest, and finding the newest whole one."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock_runtime._checkpoint import (
    INDEX,
    Box,
    Checkpoint,
    DamageError,
    write_index,
    write_shard,
)
from oarlock_runtime._drafts import discard, draft_in, publish, writing
from oarlock_runtime._native import Error
from oarlock_runtime._safetensors import Entry

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NAME = re.compile(r"checkpoint-([0-9]+)-step-[0-9]+")


def list_checkpoints(folder: Path) -> list[Path]:
    """The newest first, whole or not. The folder need not exist."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Error(f"cannot read {folder}: {error.strerror}") from None
    return sorted((folder / n for n in names if _NAME.fullmatch(n)), key=_serial, reverse=True)


def holds_state(folder: Path) -> bool:
    """Whether it is a checkpoint or a series of them, and not a model's weights."""
    if any(folder.glob("*.safetensors")):
        return is_checkpoint(folder)
    return bool(list_checkpoints(folder))


def is_checkpoint(folder: Path) -> bool:
    return os.path.exists(folder / INDEX) and any(folder.glob("shard-*.safetensors"))


def weights_in(path: bytes) -> bytes:
    """Where to bind weights from. A checkpoint's shards are safetensors files like any others."""
    folder = Path(os.fsdecode(path))
    if not path or not os.path.isdir(folder) or not holds_state(folder):
        return path
    with newest_whole(folder) as checkpoint:
        if checkpoint.is_cut:
            raise Error(
                f"the tensors of {checkpoint.folder} are cut into shards\n"
                "Join them with oarlock checkpoint convert."
            )
        return os.fsencode(checkpoint.folder)


def _serial(path: Path) -> int:
    return int(path.name.split("-")[1])


def add_checkpoint(
    folder: Path,
    tensors: Sequence[Entry],
    shards: Sequence[Sequence[tuple[Entry, Box]]],
    read: Callable[[str, Box], NDArray[Any]],
    position: int,
) -> Path:
    """`shards` lists the boxes of each. The checkpoint appears whole or not at all."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with draft_in(folder) as draft:
            parts = [write_shard(draft, number, each, read) for number, each in enumerate(shards)]
            write_index(draft, tensors, parts, position)
            serial = 1 + max(map(_serial, list_checkpoints(folder)), default=0)
            path = folder / f"checkpoint-{serial:06}-step-{position}"
            publish(draft, path)
    return path


def remove_oldest(folder: Path, keep: int, damaged: Collection[Path]) -> None:
    """Removes all that is older than `keep` checkpoints which are whole, as far as is known."""
    kept = 0
    for path in list_checkpoints(folder):
        if kept == keep:
            with writing(path):
                discard(path)
        elif path not in damaged:
            with contextlib.suppress(Error), Checkpoint(path) as checkpoint:
                checkpoint.check_shards()
                kept += 1


@contextlib.contextmanager
def newest_whole(folder: Path, damaged: set[Path] | None = None) -> Iterator[Checkpoint]:
    """`folder` is a series or a checkpoint. Any passed over is reported, and joins `damaged`."""
    paths = list_checkpoints(folder) or [folder] * os.path.exists(folder / INDEX)
    if not paths:
        state = "holds no checkpoint" if os.path.isdir(folder) else "is not a folder"
        raise Error(f"cannot load a checkpoint: {folder} {state}")
    causes: list[str] = []
    for path in paths:
        with contextlib.ExitStack() as stack:
            try:
                checkpoint = stack.enter_context(Checkpoint(path))
                checkpoint.verify()
            except DamageError as error:
                causes.append(str(error))
                if damaged is not None:
                    damaged.add(path)
                continue
            for cause in causes:
                warnings.warn(f"{cause}; taking {path.name}", RuntimeWarning, stacklevel=1)
            yield checkpoint
            return
    raise Error("\n  ".join([f"{folder} holds no whole checkpoint:", *causes]))
