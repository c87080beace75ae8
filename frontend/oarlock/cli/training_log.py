"""What `oarlock train` shows: losses on standard output, and a bar on standard error."""

from __future__ import annotations

import math
import sys
import time
import warnings
from typing import Self

from tqdm import tqdm

from oarlock.cli.formatting import format_seconds

_MOST_LINES = 100


class TrainingLog:
    def __init__(self, first: int, last: int, interval: int | None) -> None:
        self._first, self._last = first, last
        self._interval = interval or _round_interval(last)
        self._losses: list[float] = []
        self._latest = (first, 0.0, 0.0)
        self.skipped = 0

    def __enter__(self) -> Self:
        self._bar = tqdm(
            initial=self._first, total=self._last, unit="step", disable=None, leave=False
        )
        self._show_warning, warnings.showwarning = warnings.showwarning, self._warn
        self._start = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self._seconds = time.monotonic() - self._start
        warnings.showwarning = self._show_warning
        self._bar.close()

    def add(self, step: int, loss: float, norm: float, rate: float) -> None:
        self._losses.append(loss)
        self._latest = (step, norm, rate)
        self.skipped += not math.isfinite(norm)
        self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
        self._bar.update()
        if step % self._interval == 0:
            self.flush()

    def rewind(self, step: int) -> None:
        """The later steps are made again."""
        self._losses = []
        self._bar.update(step - self._bar.n)

    def flush(self) -> None:
        """A loss that is not finite has been warned of, and would hide the others."""
        if not self._losses:
            return
        losses = [loss for loss in self._losses if math.isfinite(loss)] or self._losses
        step, norm, rate = self._latest
        self._losses = []
        tqdm.write(
            f"step {step:>{len(str(self._last))}}  loss {sum(losses) / len(losses):<#11.6g} "
            f"gradient norm {norm:<9.4g}  lr {rate:.4g}"
        )
        sys.stdout.flush()

    def summary(self) -> str:
        count = self._latest[0] - self._first
        skipped = f"; {self.skipped} skipped, as their gradients were not finite"
        return (
            f"Made {count} step{'s' * (count != 1)} in {format_seconds(self._seconds)}"
            + (f", {format_seconds(self._seconds / count)} each" if count > 1 else "")
            + skipped * bool(self.skipped)
        )

    @staticmethod
    def _warn(message: Warning | str, *details: object, **named_details: object) -> None:
        tqdm.write(f"warning: {message}", sys.stderr)


def _round_interval(steps: int) -> int:
    """The least of 1, 2, 5, 10, 20, ... that gives few enough lines."""
    intervals = (digit * 10**power for power in range(len(str(steps))) for digit in (1, 2, 5))
    return int(next(interval for interval in intervals if steps <= interval * _MOST_LINES))
