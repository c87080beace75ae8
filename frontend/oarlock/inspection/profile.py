"""The time of each step of a call, beside its work and the least time that the limits allow."""

from __future__ import annotations

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from oarlock.inspection.limits import Limits
from oarlock.inspection.names import layer_in
from oarlock.inspection.record import Place, Record, Step
from oarlock.inspection.subject import Summary

# What the runtime reports of a launch or a collective: its function or kind, label and seconds.
Sample = tuple[str, str, float]


@dataclass(frozen=True)
class Timed:
    step: Step
    # Its position among the record's steps.
    number: int
    seconds: float
    # The precision whose peak bounds it.
    precision: str = "f32"
    # The least time that its arithmetic and its traffic could take, if the limits are known.
    compute_seconds: float | None = None
    memory_seconds: float | None = None


@dataclass(frozen=True)
class Total:
    """Of some steps. Collectives count toward its time alone."""

    steps: Sequence[Timed]

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.steps)

    @property
    def flops(self) -> int:
        return sum(each.step.flops or 0 for each in self.steps)

    @property
    def bytes(self) -> int:
        return sum(each.step.bytes for each in self.steps)

    @property
    def efficiency(self) -> tuple[float, str] | None:
        """The least time over the time taken, and which limit accounts for most of it."""
        least = {"compute": 0.0, "memory": 0.0}
        for each in self.steps:
            if each.compute_seconds is not None and each.memory_seconds is not None:
                limit = "compute" if each.compute_seconds > each.memory_seconds else "memory"
                least[limit] += max(each.compute_seconds, each.memory_seconds)
        if not (any(least.values()) and self.seconds):
            return None
        return sum(least.values()) / self.seconds, max(least, key=least.__getitem__)


@dataclass(frozen=True)
class Profile:
    steps: Sequence[Timed]
    dimensions: Mapping[str, int]
    # The weights and the arena that a call touches.
    footprint: int = 0
    limits: Limits | None = None
    # That of the record, if the artifact has one.
    fingerprint: str | None = None

    def bounded_by(self, limits: Limits) -> Profile:
        def bounded(each: Timed) -> Timed:
            step, peak = each.step, limits.flops.get(each.precision)
            if step.flops is None or step.on_cpu or peak is None:
                return each
            others = step.bytes - step.weight_bytes
            memory = limits.memory_seconds(step.weight_bytes, others, self.footprint)
            return dataclasses.replace(
                each, compute_seconds=step.flops / peak, memory_seconds=memory
            )

        return dataclasses.replace(self, steps=list(map(bounded, self.steps)), limits=limits)


def median_samples(runs: Iterable[Sequence[Sample]]) -> list[Sample]:
    """State may send calls down different branches. Those that took the most steps count."""
    paths: dict[tuple[tuple[str, str], ...], list[Sequence[Sample]]] = defaultdict(list)
    for run in runs:
        paths[tuple((name, label) for name, label, _ in run)].append(run)
    return [
        (samples[0][0], samples[0][1], statistics.median(sample[2] for sample in samples))
        for samples in zip(*paths[max(paths, key=len, default=())], strict=True)
    ]


def untimed_samples(record: Record, dimensions: Mapping[str, int]) -> list[Sample]:
    """What the first position of a pipeline reports, for a rank that runs other steps."""
    return [
        (symbol, step.where, 0)
        for step in record.steps(dimensions)
        for symbol in (record.symbols[step.name] if step.kind == "launch" else [step.name])
    ]


def profile_of_labels(samples: Sequence[Sample]) -> Profile:
    """For an artifact with no record, and so with no count of its work."""

    def step(name: str, label: str) -> Step:
        place = Place(layer_in(label) if " in " in label else "")
        return Step("launch", name, label, (place,), False, 0, 0, None, None)

    timed = (Timed(step(name, label), n, spent) for n, (name, label, spent) in enumerate(samples))
    return Profile(list(timed), {})


def profile_of(
    samples: Sequence[Sample], record: Record, summary: Summary, dimensions: Mapping[str, int]
) -> Profile:
    """The runtime reports in order, but not a function that has no work at these sizes."""
    steps = record.steps(dimensions)
    expected = (
        (number, symbol)
        for number, step in enumerate(steps)
        for symbol in (record.symbols[step.name] if step.kind == "launch" else [step.name])
    )
    seconds: dict[int, float] = {}
    for name, label, spent in samples:
        number = next(n for n, symbol in expected if (symbol, steps[n].where) == (name, label))
        seconds[number] = seconds.get(number, 0) + spent
    recipes = {layer["name"]: layer["recipe"] for layer in summary.get("layers") or ()}
    timed = [
        Timed(steps[number], number, spent, _precision(steps[number], recipes, summary))
        for number, spent in seconds.items()
    ]
    arena = max((block.offset + block.bytes for block in record.arena(dimensions)), default=0)
    weights = min(sum(each.step.weight_bytes for each in timed), summary["weight_bytes"])
    return Profile(timed, dimensions, weights + arena, fingerprint=record.fingerprint)


def _precision(step: Step, recipes: Mapping[str, str], summary: Summary) -> str:
    if step.factors != "codes":
        return step.factors or "f32"
    # A head that is tied to an embedding goes by that one's name.
    known = (recipes.get(step.layer), summary["precision"], *recipes.values())
    wide = (None, "wide", "f64", "f32", "tf32", "bf16", "f16")
    return next((name for name in known if name not in wide and not name.startswith("f8")), "f32")
