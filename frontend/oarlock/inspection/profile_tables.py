"""What `bench --profile` prints."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence

from oarlock.cli.formatting import format_bytes, format_count, format_seconds, format_table
from oarlock.inspection.names import families, family_of
from oarlock.inspection.profile import Profile, Timed, Total
from oarlock.inspection.terminal import Row, Span, printable

_ROWS_SHOWN = 20
_WIDTH = 100
_RATES = ("GFLOP/s", "GB/s", "of limit", "bound")
_HOW_COUNTED = (
    "A multiply-add is two operations, and each byte that a launch needs counts once. "
    '"of limit" is the least time that the limits allow, over the time taken. '
    "Above 100%, a launch found its data in a nearer cache, or the machine was busy for a probe."
)


def profile_rows(profile: Profile) -> Iterator[Row]:
    whole = Total(profile.steps)
    yield from ("", *_limit_lines(profile, whole))
    yield from _table(profile, ("kernel", "launched by"), lambda each: each.step.name, _launchers)
    yield from _table(profile, ("layer",), _family, lambda steps: [_layers(steps)[0]])
    if profile.limits:
        yield ""
        yield from (Span(line, "faint") for line in textwrap.wrap(_HOW_COUNTED, _WIDTH))


def _limit_lines(profile: Profile, whole: Total) -> list[str]:
    spent = format_seconds(whole.seconds)
    if profile.fingerprint:
        spent += f" for {format_count(whole.flops, 'FLOP')} and {format_bytes(whole.bytes)}"
    if efficiency := whole.efficiency:
        spent += f", {efficiency[0]:.0%} of the limit"
    rows = [("all steps", spent)]
    if limits := profile.limits:
        peaks = [f"{format_count(rate, 'FLOP/s')} in {p}" for p, rate in limits.flops.items()]
        rows.append(("peak", ", ".join(peaks) or "not measured: matmuls fall back"))
        slow, fast = limits.bandwidth(profile.footprint), limits.bandwidth(0)
        if slow and fast:
            weights = f"for weights, as a call touches {format_bytes(profile.footprint)}"
            cached = f"up to {format_bytes(fast)}/s for activations in a cache"
            rows.append(("bandwidth", f"{format_bytes(slow)}/s {weights}; {cached}"))
    return format_table(rows)


def _table(
    profile: Profile,
    titles: Sequence[str],
    key: Callable[[Timed], str],
    describe: Callable[[Sequence[Timed]], Sequence[str]],
) -> Iterator[Row]:
    groups: dict[str, list[Timed]] = {}
    for each in profile.steps:
        groups.setdefault(key(each), []).append(each)
    ranked = sorted(groups.values(), key=lambda steps: -Total(steps).seconds)
    named = [(steps, describe(steps)) for steps in ranked[:_ROWS_SHOWN]]
    if rest := ranked[_ROWS_SHOWN:]:
        others = [f"{len(rest)} others", *[""] * (len(titles) - 1)]
        named.append(([each for steps in rest for each in steps], others))
    whole, shown = Total(profile.steps).seconds or 1.0, len(_RATES) * bool(profile.fingerprint)
    rows = [("share", "time", "launches", *_RATES[:shown], *titles)]
    for steps, names in named:
        total = Total(steps)
        times = (f"{total.seconds / whole:.1%}", format_seconds(total.seconds), str(len(steps)))
        rows.append((*times, *_rates(total)[:shown], *map(printable, names)))
    header, *lines = format_table(rows, right=range(3 + max(shown - 1, 0)))
    yield ""
    yield Span(header, "title")
    yield from lines


def _rates(total: Total) -> tuple[str, ...]:
    def rate(count: int) -> str:
        return f"{count / total.seconds / 1e9:,.1f}" if count and total.seconds else "-"

    if efficiency := total.efficiency:
        bound = (f"{efficiency[0]:.0%}", efficiency[1])
    else:
        bound = ("-", "on CPU" if all(each.step.on_cpu for each in total.steps) else "-")
    return rate(total.flops), rate(total.bytes), *bound


def _name(each: Timed) -> str:
    return each.step.layer or each.step.where


def _family(each: Timed) -> str:
    return family_of(_name(each))


def _layers(steps: Sequence[Timed]) -> list[str]:
    return families(map(_name, steps))


def _launchers(steps: Sequence[Timed]) -> list[str]:
    first, *others = _layers(steps)
    return [steps[0].step.name, first + (f" +{len(others)}" if others else "")]
