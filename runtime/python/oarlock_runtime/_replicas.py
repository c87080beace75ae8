"""Compares the copies of trained tensors that several ranks hold. They must have the same bits."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from oarlock_runtime import _native
from oarlock_runtime._ranks import Ranks
from oarlock_runtime._safetensors import bytes_of
from oarlock_runtime._shares import Shares
from oarlock_runtime._state import State

SECTION = "corruption"


class Replicas:
    """Every rank makes the same calls. The native runtime has validated the section."""

    def __init__(
        self,
        section: bytes,
        parameters: Collection[str],
        state: State,
        shares: Shares,
        ranks: Ranks,
    ) -> None:
        self._period = int.from_bytes(section[8:16], "little")
        self._parameters = set(parameters)
        self._state, self._shares, self._ranks = state, shares, ranks

    def compare(self, everything: bool) -> None:
        """Otherwise only the tensors whose turn it is."""
        state = self._state
        with state.lock:
            names = list(self._copied)
            if not everything:
                names = names[state.calls % self._period :: self._period]
            own = {self._copied[name]: (name, self._hash(name)) for name in names}
            found: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
            for rank, hashes in enumerate(self._ranks.gather(own)):
                for share, (name, value) in hashes.items():
                    found[name, share][rank] = value
            for (name, _), by_rank in found.items():
                if len(set(by_rank.values())) > 1:
                    raise _native.CorruptStateError(
                        f"silent data corruption on {_suspects(by_rank)} by step {state.calls}: "
                        f"the replicas of {name!r} differ"
                    )

    @functools.cached_property
    def _copied(self) -> dict[str, str]:
        """The parameters and optimizer's tensors of which another rank has the same share."""
        own = {
            name: f"{name} {[box for box, _ in self._shares.parts(name)]}"
            for name in sorted(self._shares.tensors)
            if name in self._state and name.partition("#")[0] in self._parameters
        }
        holders = Counter(share for each in self._ranks.gather(own) for share in each.values())
        return {name: share for name, share in own.items() if holders[share] > 1}

    def _hash(self, name: str) -> int:
        """Padding does not count."""
        data = self._state[name]
        parts = (np.ascontiguousarray(data[place]) for _, place in self._shares.parts(name))
        return sum(_native.checksum(bytes_of(part)) for part in parts)


def _suspects(hashes: Mapping[int, int]) -> str:
    """Those outside a majority, or all if there is none."""
    commonest, count = Counter(hashes.values()).most_common(1)[0]
    has_majority = 2 * count > len(hashes)
    ranks = [rank for rank, value in hashes.items() if value != commonest or not has_majority]
    return (" and " if has_majority else " or ").join(f"rank {rank}" for rank in ranks)
