"""Draws training losses as an SVG: the losses themselves, and each over a baseline's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

_COLOURS = ("#000000", "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00")
_SMOOTHING = 20
_WIDTH, _HEIGHT, _MARGIN = 340, 230, 50


@dataclass(frozen=True)
class _Panel:
    left: int
    steps: int
    ticks: Values

    def x(self, step: float) -> float:
        return self.left + _WIDTH * step / self.steps

    def y(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return float(_MARGIN + _HEIGHT * (1 - share))

    def points(self, values: Values) -> list[str]:
        return [
            f"{self.x((n + 0.5) * _SMOOTHING):.1f},{self.y(v):.1f}" for n, v in enumerate(values)
        ]


def draw_curves(losses: Mapping[str, Values], baseline: str) -> str:
    """Each array has a row for each seed. A line is their mean, and a band their range."""
    smooth = {name: x.reshape(len(x), -1, _SMOOTHING).mean(-1) for name, x in losses.items()}
    excess = {name: 100 * (x / smooth[baseline] - 1) for name, x in smooth.items()}
    width, height = 2 * _WIDTH + 3 * _MARGIN, _HEIGHT + 2 * _MARGIN + 20
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        *_panel(_MARGIN, "Training loss, by step", smooth),
        *_panel(2 * _MARGIN + _WIDTH, f"Percent over {baseline} with the same seed", excess),
    ]
    for number, (name, colour) in enumerate(zip(losses, _COLOURS, strict=False)):
        x, y = _MARGIN + 120 * number, height - 20
        parts.append(f'<path d="M{x},{y - 4}h20" stroke="{colour}" stroke-width="3"/>')
        parts.append(_text(x + 26, y, name, "start"))
    return "\n".join([*parts, "</svg>\n"])


def _panel(left: int, title: str, curves: Mapping[str, Values]) -> Iterator[str]:
    every = np.concatenate(list(curves.values()))
    panel = _Panel(left, every.shape[1] * _SMOOTHING, _ticks(every.min(), every.max()))
    yield _text(left, _MARGIN - 16, title, "start")
    for tick in panel.ticks:
        yield f'<path d="M{left},{panel.y(tick):.1f}h{_WIDTH}" stroke="#ddd"/>'
        yield _text(left - 6, panel.y(tick) + 4, f"{tick:g}", "end")
    for step in np.linspace(0, panel.steps, 6):
        yield _text(panel.x(step), _MARGIN + _HEIGHT + 18, f"{step:g}", "middle")
    for values, colour in zip(curves.values(), _COLOURS, strict=False):
        band = " ".join([*panel.points(values.min(0)), *panel.points(values.max(0))[::-1]])
        yield f'<polygon points="{band}" fill="{colour}" opacity="0.15"/>'
        line = " ".join(panel.points(values.mean(0)))
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'


def _ticks(low: float, high: float) -> Values:
    step = next(step for step in (0.1, 0.2, 0.5, 1, 2, 5, 10, 100) if high - low <= 7 * step)
    return np.arange(np.floor(low / step), np.floor(high / step) + 2) * step


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
