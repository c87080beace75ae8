"""What the processes of a model tell one another, apart from the collectives of its calls."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_runtime import _native
from oarlock_runtime._native import Error
from oarlock_runtime._safetensors import bytes_of

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Ranks:
    """Every rank makes the same calls of these, in the same order. With no job there is one."""

    def __init__(self, job: _native.Job | None = None, timeout: float = 0) -> None:
        self._job = job
        self.timeout = timeout
        self.own, self.count = (job.rank, job.size) if job else (0, 1)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, which must be one that JSON can hold."""
        if self._job is None:
            return [value]
        text = json.dumps(value).encode()
        lengths = np.frombuffer(self._job.gather(len(text).to_bytes(8, "little")), "<i8")
        size = int(lengths.max())
        texts = self._job.gather(text.ljust(size))
        return [json.loads(texts[at : at + size]) for at in range(0, len(texts), size)]

    def first(self, value: Any) -> Any:
        """Rank 0's value."""
        return self.gather(value if self.own == 0 else None)[0]

    def broadcast(self, root: int, data: NDArray[Any]) -> None:
        """Fills a dense array with that of the rank `root`."""
        if self._job:
            self._job.broadcast(root, bytes_of(data))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank, it fails on all. It must not wait for other ranks."""
        try:
            yield
        except Exception as error:
            self.gather(str(error))
            raise
        for rank, cause in enumerate(self.gather(None)):
            if cause is not None:
                raise Error(f"rank {rank}: {cause}")
