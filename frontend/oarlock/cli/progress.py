"""The progress bar of `oarlock compile`. It is drawn on standard error, if that is a terminal."""

from __future__ import annotations

import threading
from typing import Self

from tqdm import tqdm

# The share of the whole that is done when each step before the passes starts.
_FRONTEND_STEPS = {"loading": 0.05, "exporting": 0.25}
_PASSES_START = 0.55
_TICK_SECONDS = 0.5


class ProgressBar:
    def __enter__(self) -> Self:
        self._bar = tqdm(
            total=1.0,
            bar_format="{percentage:3.0f}% |{bar:30}| {elapsed} {desc}",
            disable=None,
            leave=False,
        )
        # An export takes many seconds without a report, and the clock should not stop meanwhile.
        self._finished = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        # Ctrl-C in the middle of drawing leaves tqdm's lock held, and the ticker stuck on it.
        self._ticker.join(_TICK_SECONDS)
        self._bar.close()

    def frontend_step(self, label: str) -> None:
        self._show(label, _FRONTEND_STEPS.get(label, 0.0))

    def compiler_pass(self, label: str, done: int, total: int) -> None:
        self._show(label, _PASSES_START + (1 - _PASSES_START) * done / total)

    def _show(self, label: str, share: float) -> None:
        self._bar.n = max(self._bar.n, share)
        self._bar.set_description_str(label)

    def _tick(self) -> None:
        while not self._finished.wait(_TICK_SECONDS):
            self._bar.refresh()
