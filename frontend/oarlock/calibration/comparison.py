"""Compares a model's outputs on the calibration data with those of f32."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from oarlock.calibration.data import MASK, TOKENS
from oarlock.files.npz import Arrays
from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError

# Takes the inputs of several calls, and gives the outputs of each in turn.
Run = Callable[[Iterable[Arrays]], Iterator[Arrays]]

_LOGITS = "logits"
# Few enough for a sum in f64 to need no large copy.
_CHUNK = 1 << 16


def relative_rms(squared_error: float, squared_size: float) -> float:
    """Infinite if the values were NaN, or if they should all have been 0."""
    if squared_error == 0:
        return 0.0
    ratio = squared_error / squared_size if squared_size else math.inf
    return math.inf if math.isnan(ratio) else math.sqrt(ratio)


class Reference:
    """The float outputs of the f32 model."""

    def __init__(self, run: Run, calls: Sequence[Arrays], predicts_tokens: bool = False) -> None:
        self.calls = calls
        self._predicts_tokens = predicts_tokens
        self._outputs = [
            {name: array for name, array in outputs.items() if dtypes.is_float(array.dtype)}
            for outputs in run(calls)
        ]
        if not self._outputs[0]:
            raise CompileError("the model has no float output to measure an error on")
        for outputs in self._outputs:
            for name, array in outputs.items():
                if np.isnan(array).any():
                    raise CompileError(
                        f"in f32 the output {name!r} is NaN on the calibration data, "
                        "so there is nothing to compare with"
                    )

    def error(self, run: Run) -> float:
        """That of the worst output."""
        return max(self._errors(run).values())

    def figures(self, run: Run) -> dict[str, Any]:
        """The model's part of the report."""
        predictions = _Predictions()
        errors = self._errors(run, predictions.add if self._predicts_tokens else None)
        return {"error": max(errors.values()), "outputs": errors, **predictions.figures()}

    def _errors(
        self, run: Run, observe: Callable[[Arrays, Array, Array], None] | None = None
    ) -> dict[str, float]:
        sums = {name: np.zeros(2) for name in self._outputs[0]}
        for call, outputs, expected in zip(self.calls, run(self.calls), self._outputs, strict=True):
            for name, array in expected.items():
                sums[name] += _squares(outputs[name], array)
            if observe and _LOGITS in expected:
                observe(call, outputs[_LOGITS], expected[_LOGITS])
        return {name: relative_rms(*squares.tolist()) for name, squares in sums.items()}


def _squares(actual: Array, expected: Array) -> Array:
    """The sums of the squares of the errors and of the values. An infinity in both is left out."""
    sums = np.zeros(2)
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    for start in range(0, actual.size, _CHUNK):
        ours, theirs = (x[start : start + _CHUNK].astype(np.float64) for x in (actual, expected))
        if (infinite := np.isinf(theirs)).any():
            counted = ~(infinite & (ours == theirs))
            ours, theirs = ours[counted], theirs[counted]
        ours -= theirs
        # Not a BLAS's product, whose threads would go on spinning during the next call.
        sums += np.einsum("i,i", ours, ours), np.einsum("i,i", theirs, theirs)
    return sums


class _Predictions:
    """How well a causal language model predicts each token from those before it."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._losses = np.zeros(2)

    def add(self, call: Arrays, actual: Array, expected: Array) -> None:
        tokens = call[TOKENS]
        present = call.get(MASK, np.ones_like(tokens)) != 0
        for row, place in zip(*np.nonzero(present[:, :-1] & present[:, 1:]), strict=True):
            pair = np.array([actual[row, place], expected[row, place]], np.float32)
            with np.errstate(invalid="ignore"):
                pair -= pair.max(1, keepdims=True)
            self._losses += np.log(np.exp(pair).sum(1)) - pair[:, tokens[row, place + 1]]
            self._counts.update(tokens=1, agreed=int(pair[0].argmax() == pair[1].argmax()))

    def figures(self) -> dict[str, float]:
        if not (count := self._counts["tokens"]):
            return {}
        ours, theirs = np.exp(self._losses / count).tolist()
        agreement = self._counts["agreed"] / count
        return {"perplexity": ours, "f32_perplexity": theirs, "top1_agreement": agreement}
