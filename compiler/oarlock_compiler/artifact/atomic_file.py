"""A file that appears whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place of `path` if the block ends normally."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    folder_path, name = os.path.split(target)
    draft = f".oarlock-{secrets.token_hex(8)}.tmp"
    with ExitStack() as cleanup:
        folder = os.open(folder_path, os.O_PATH | os.O_DIRECTORY)
        cleanup.callback(os.close, folder)
        cleanup.callback(_remove_if_present, draft, folder)
        unnamed = _open_unnamed(folder)
        if unnamed is None:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        else:
            descriptor = unnamed
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if unnamed is not None:
                os.link(f"/proc/self/fd/{descriptor}", draft, dst_dir_fd=folder)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _open_unnamed(folder: int) -> int | None:
    """A file with no name, which even SIGKILL cannot leave behind; None where there are none."""
    if not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR):
            return None
        raise


def _remove_if_present(name: str, folder: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
