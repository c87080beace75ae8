"""Names a set of layers in few patterns, so that it can be given as overrides."""

from __future__ import annotations

import functools
import glob
import re
from collections.abc import Mapping, Sequence

from oarlock_compiler.passes.graph.layers import matches_any


def patterns_for(chosen: Sequence[str], aliases: Mapping[str, set[str]]) -> list[str]:
    """Of the layers in `aliases` they match the chosen and no others, wherever the names allow."""

    @functools.cache
    def matched(pattern: str) -> set[str]:
        return {layer for layer, names in aliases.items() if matches_any(pattern, names)}

    patterns: list[str] = []
    wanted, left = set(chosen), set(chosen)
    for name in chosen:
        if name in left:
            own = glob.escape(name)
            # A module's name would take in the layers within it.
            exact = f"{own}.weight" if f"{name}.weight" in aliases[name] else own
            in_every_block = re.sub(r"(?<=\.)\d+(?=\.)", "*", own)
            fitting = [p for p in (own, exact, in_every_block, "*") if matched(p) <= wanted]
            patterns.append(max(fitting or [exact], key=lambda p: len(matched(p) & left)))
            left -= matched(patterns[-1])
    return patterns
