"""What has gone wrong, and the files that show it again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from oarlock_dialects.dtypes import Array
from oarlock_dialects.program import Program


@dataclass(frozen=True)
class Excerpt:
    """A program of its own, with the inputs of one call."""

    program: Program
    inputs: Mapping[str, Array]
    # PyTorch's outputs, where the import is at fault.
    expected: Mapping[str, Array] = field(default_factory=dict)


class DivergenceError(Exception):
    def __init__(
        self, headline: str, details: Mapping[str, str], excerpt: Excerpt, flag: str = ""
    ) -> None:
        """`flag` has `oarlock opt` run the pass that is at fault."""
        super().__init__(headline)
        self.headline, self.details, self.excerpt, self.flag = headline, details, excerpt, flag
