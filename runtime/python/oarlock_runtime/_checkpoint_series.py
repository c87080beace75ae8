"""A folder of checkpoints: adding one, removing the oldest, and finding the newest whole one."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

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
from oarlock_runtime._ranks import Ranks
from oarlock_runtime._safetensors import Entry

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NAME = re.compile(r"checkpoint-([0-9]+)-step-[0-9]+")
_LOOK_SECONDS = 0.002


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


class NewCheckpoint:
    """A draft in the folder, to which each rank adds its shards. It appears whole or not at all.

    Only making one involves the other ranks. After that they report through files in the draft,
    so that the writing may go on in a thread, beside the collectives of later calls.
    """

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder, self._ranks = folder, ranks
        self._shards: list[dict[str, Any]] = []
        with contextlib.ExitStack() as cleanup:
            name = None
            with ranks.together(), writing(folder):
                if ranks.own == 0:
                    folder.mkdir(parents=True, exist_ok=True)
                    name = cleanup.enter_context(draft_in(folder)).name
            self._draft: Path = folder / ranks.first(name)
            with ranks.together():
                if not os.path.isdir(self._draft):
                    raise Error(f"{folder} is not the folder that rank 0 has; all ranks need one")
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        self._cleanup.close()
        # Rank 0 removes the draft when it fails, and then it has the better explanation.
        return isinstance(error, Error) and self._ranks.own > 0 and not os.path.isdir(self._draft)

    def add_shard(
        self, boxes: Sequence[tuple[Entry, Box]], read: Callable[[str, Box], NDArray[Any]]
    ) -> None:
        number = self._ranks.own + len(self._shards) * self._ranks.count
        with writing(self._folder):
            try:
                self._shards += [write_shard(self._draft, number, boxes, read)] if boxes else []
            except Exception as error:
                # The text of a short link takes no block, which a full disk would not have.
                cause = getattr(error, "strerror", None) or repr(error)
                with contextlib.suppress(OSError):
                    self._report(self._ranks.own).symlink_to(cause)
                raise

    def finish(self, tensors: Sequence[Entry], position: int) -> Path | None:
        """Rank 0 waits for the others' shards, and returns the checkpoint's path."""
        with writing(self._folder):
            if self._ranks.own > 0:
                report = self._report(self._ranks.own)
                report.with_suffix(".new").write_text(json.dumps(self._shards))
                report.with_suffix(".new").rename(report)
                return None
            for rank in range(1, self._ranks.count):
                self._shards += self._await_report(rank)
            write_index(self._draft, tensors, self._shards, position)
            serial = 1 + max(map(_serial, list_checkpoints(self._folder)), default=0)
            path = self._folder / f"checkpoint-{serial:06}-step-{position}"
            publish(self._draft, path)
            return path

    def _report(self, rank: int) -> Path:
        return self._draft / f"rank-{rank}.json"

    def _await_report(self, rank: int) -> list[dict[str, Any]]:
        report, deadline = self._report(rank), time.monotonic() + self._ranks.timeout
        while not os.path.lexists(report):
            if time.monotonic() > deadline:
                raise Error(
                    f"rank {rank} has not written its shard in {self._ranks.timeout:g} s more; "
                    "if the disk is only slow, raise the time-out"
                )
            time.sleep(_LOOK_SECONDS)
        if report.is_symlink():
            raise Error(f"rank {rank} cannot write {self._folder}: {os.readlink(report)}")
        shards: list[dict[str, Any]] = json.loads(report.read_text())
        report.unlink()
        return shards


def add_checkpoint(
    folder: Path,
    tensors: Sequence[Entry],
    shards: Sequence[Sequence[tuple[Entry, Box]]],
    read: Callable[[str, Box], NDArray[Any]],
    position: int,
) -> Path:
    """One process writes all. `shards` lists the boxes of each."""
    path = None
    with NewCheckpoint(folder, Ranks()) as checkpoint:
        for boxes in shards:
            checkpoint.add_shard(boxes, read)
        path = checkpoint.finish(tensors, position)
    assert path is not None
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
def newest_whole(
    folder: Path,
    check: Callable[[Checkpoint], None] = Checkpoint.verify,
    damaged: set[Path] | None = None,
    ranks: Ranks | None = None,
) -> Iterator[Checkpoint]:
    """The newest in which no rank's `check` finds damage. `folder` may also be one checkpoint.

    Each that is passed over is warned of, and joins `damaged`.
    """
    ranks = ranks or Ranks()
    with ranks.together():
        names = [path.name for path in list_checkpoints(folder)]
        if not names and not os.path.exists(folder / INDEX):
            state = "holds no checkpoint" if os.path.isdir(folder) else "is not a folder"
            raise Error(f"cannot load a checkpoint: {folder} {state}")
    causes: list[str] = []
    for path in [folder / name for name in ranks.first(names)] or [folder]:
        with contextlib.ExitStack() as stack:
            own_cause = None
            with ranks.together():
                try:
                    checkpoint = stack.enter_context(Checkpoint(path))
                    check(checkpoint)
                except DamageError as error:
                    own_cause = str(error)
            if found := next(filter(None, ranks.gather(own_cause)), None):
                causes.append(found)
                if damaged is not None:
                    damaged.add(path)
                continue
            for cause in causes:
                warnings.warn(f"{cause}; taking {path.name}", RuntimeWarning, stacklevel=1)
            yield checkpoint
            return
    raise Error("\n  ".join([f"{folder} holds no whole checkpoint:", *causes]))
