"""Which boxes of each whole state the ranks hold."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock_runtime._checkpoint import Box
from oarlock_runtime._ranks import Ranks
from oarlock_runtime._safetensors import Entry, Lazy, dtype_named
from oarlock_runtime._state import State, is_models_own

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Part(NamedTuple):
    # In the whole tensor.
    box: Box
    # In the rank's own tensor, which may also have padding.
    place: tuple[Any, ...]


class _Segment(NamedTuple):
    """Of one axis."""

    begin: int
    local_begin: int
    size: int


class Shares:
    """`shardings` is that of the section `training`. The first use of this involves every rank."""

    def __init__(
        self, state: State, shardings: Mapping[str, Any], mesh: Mapping[str, int], ranks: Ranks
    ) -> None:
        self._state, self._shardings, self._mesh, self._ranks = state, shardings, mesh, ranks

    @functools.cached_property
    def _held(self) -> dict[str, tuple[Entry, list[int]]]:
        """Each state as one rank has it, and the ranks that do. A pipeline's stages differ."""
        own = [(name, dtype.name, shape) for name, dtype, shape in self._state.entries.values()]
        held: dict[str, tuple[Entry, list[int]]] = {}
        for rank, states in enumerate(self._ranks.gather(own)):
            for name, dtype, shape in states:
                if name not in held:
                    held[name] = Entry(name, dtype_named(dtype), tuple(shape)), []
                held[name][1].append(rank)
        return held

    @functools.cached_property
    def tensors(self) -> dict[str, Entry]:
        """Each state of any rank, with its whole shape."""
        return {
            name: entry._replace(shape=tuple(self._shardings[name]["shape"]))
            if name in self._shardings
            else entry
            for name, (entry, _) in self._held.items()
        }

    @functools.cached_property
    def _owners(self) -> dict[str, list[int]]:
        """For each state, the first of the ranks that hold each of its shares."""
        owners = {}
        for name, (_, ranks) in self._held.items():
            runs = itertools.chain(*self._shardings.get(name, {}).get("runs", ()))
            axes = [axis for run in runs for axis in run["axes"]]
            firsts = {self._position(rank, axes): rank for rank in reversed(ranks)}
            owners[name] = sorted(firsts.values())
        return owners

    def parts(self, name: str, rank: int | None = None) -> list[Part]:
        """Those of a rank that has the state; by default, of this one."""
        rank, shape = self._ranks.own if rank is None else rank, self.tensors[name].shape
        if name not in self._shardings:
            return [Part(Box.whole(shape), (...,))]
        axes = zip(shape, self._shardings[name]["runs"], strict=True)
        return [
            Part(
                Box(tuple(each.begin for each in sides), tuple(each.size for each in sides)),
                (*(slice(each.local_begin, each.local_begin + each.size) for each in sides), ...),
            )
            for sides in itertools.product(*(self._segments(*axis, rank) for axis in axes))
        ]

    def owned(self) -> dict[str, list[Part]]:
        """What this rank answers for. All ranks' together hold each element once."""
        own = self._ranks.own
        return {name: self.parts(name) for name, ranks in self._owners.items() if own in ranks}

    def whole(self, name: str) -> NDArray[Any]:
        """Every rank must ask for it."""
        if self._ranks.count == 1 and name not in self._shardings:
            return self._state[name]
        (_, dtype, local_shape), _ = self._held[name]
        result = np.empty(self.tensors[name].shape, dtype)
        for rank in self._owners[name]:
            share = self._state[name] if rank == self._ranks.own else np.empty(local_shape, dtype)
            self._ranks.broadcast(rank, share)
            for box, place in self.parts(name, rank):
                result[box.within(Box.whole(result.shape))] = share[place]
        return result

    def lend_to_first_rank(self, use: Callable[[dict[str, Lazy]], None]) -> None:
        """Rank 0 uses the source model's states, whole. The others send what it asks for."""
        ranks = self._ranks

        def ask(name: str) -> NDArray[Any]:
            return self.whole(ranks.first(name))

        tensors = {
            name: Lazy(dtype, tuple(shape), functools.partial(ask, name))
            for name, dtype, shape in self.tensors.values()
            if is_models_own(name)
        }
        failure = None
        if ranks.own == 0:
            try:
                use(tensors)
            except Exception as error:
                failure = error
        while (wanted := ranks.first(None)) is not None:
            self.whole(wanted)
        with ranks.together():
            if failure:
                raise failure

    def _position(self, rank: int, axes: Sequence[str]) -> int:
        """Row-major among the ranks that differ on these axes."""
        coordinates = {}
        for axis, size in reversed(list(self._mesh.items())):
            rank, coordinates[axis] = divmod(rank, size)
        position = 0
        for axis in axes:
            position = position * self._mesh[axis] + coordinates[axis]
        return position

    def _segments(self, size: int, runs: Sequence[Mapping[str, Any]], rank: int) -> list[_Segment]:
        """An axis is a product of runs, major first, and a rank has one chunk of each."""
        if not runs:
            return [_Segment(0, 0, size)]
        segments = [_Segment(0, 0, 1)]
        for run in runs:
            first = self._position(rank, run["axes"]) * run["chunk"]
            count = min(run["chunk"], run["size"] - first)
            segments = [
                _Segment(index * run["size"] + first, local * run["chunk"], count)
                for index, local in _indices(segments)
                if count > 0
            ]
        return segments


def _indices(segments: Sequence[_Segment]) -> Iterator[tuple[int, int]]:
    for begin, local_begin, size in segments:
        yield from ((begin + at, local_begin + at) for at in range(size))
