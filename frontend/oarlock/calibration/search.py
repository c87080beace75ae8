"""Ranks the layers by their sensitivity, and finds how many must stay wide."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from oarlock.calibration.comparison import Reference
from oarlock.calibration.probe import Probe
from oarlock.files.npz import Arrays


def layers_to_keep_wide(
    probe: Probe,
    reference: Reference,
    sample: Sequence[Arrays],
    limit: float,
    effects: dict[str, float],
    announce: Callable[[str], None],
) -> Iterator[list[str]]:
    """The fewest that meet the limit in the probe, then more and more, and at last all.

    The probe rounds as the model does, but need not sum in the same order, so the first answer may
    just miss. `effects` is filled once the layers have to be ranked, which is done on `sample`.
    """
    first_error = reference.error(probe.quantizing(probe.recipes))
    if first_error <= limit:
        yield []
    effects |= _effects(probe, sample, announce)
    ranked = list(effects)

    def error_with(count: int) -> float:
        announce(f"trying {count} layers wide")
        return reference.error(probe.quantizing(ranked[count:]))

    count, step = 1, 1
    if first_error > limit:
        count = fewest_wide(list(effects.values()), error_with, first_error, limit)
    while count < len(ranked):
        yield ranked[:count]
        count, step = count + step, 2 * step
    yield ranked


def _effects(
    probe: Probe, sample: Sequence[Arrays], announce: Callable[[str], None]
) -> dict[str, float]:
    """The model's error when one layer alone is quantized, the largest first."""
    wide, effects = Reference(probe.quantizing(()), sample), {}
    for number, name in enumerate(probe.recipes, 1):
        announce(f"ranking layer {number} of {len(probe.recipes)}")
        effects[name] = wide.error(probe.quantizing([name]))
    return dict(sorted(effects.items(), key=lambda item: -item[1]))


def fewest_wide(
    effects: Sequence[float], error_with: Callable[[int], float], first_error: float, limit: float
) -> int:
    """A count that meets the limit where one less does not, or all of the layers if none does.

    `effects` is in falling order, and `error_with(n)` measures the model with the first n wide. The
    layers' errors are nearly independent, so their squares add. That predicts the count, and each
    trial corrects the prediction. Bisection takes over where it is slow to close in.
    """
    squares = np.square(np.nan_to_num(np.array(effects), posinf=1e30))
    predicted = np.sqrt(np.append(np.cumsum(squares[::-1])[::-1], 0.0))
    too_few, enough = 0, len(effects)
    count, error = 0, first_error
    predictions_left = enough.bit_length()
    while enough - too_few > 1:
        if predictions_left and 0 < error < math.inf and predicted[count]:
            predictions_left -= 1
            count = int(np.argmax(predicted * (error / predicted[count]) <= limit))
            count = min(max(count, too_few + 1), enough - 1)
        else:
            count = (too_few + enough) // 2
        error = error_with(count)
        too_few, enough = (too_few, count) if error <= limit else (count, enough)
    return enough
