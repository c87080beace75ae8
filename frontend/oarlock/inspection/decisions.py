"""`inspect --remarks`: all that the passes say of their decisions."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from oarlock.inspection.names import families, family_of, layer_in
from oarlock.inspection.subject import Summary
from oarlock.inspection.terminal import Row, Span

_WIDTH = 100
_PLACES_SHOWN = 8


class Decision(NamedTuple):
    pass_name: str
    where: str
    message: str

    @property
    def layer(self) -> str:
        return layer_in(self.where)


def decisions_of(summary: Summary, layers: Collection[str] | None = None) -> list[Decision]:
    """Those about some layers, or all. What costs speed comes first."""
    found = [
        *(Decision(r["pass"], r["where"], r["message"]) for r in summary.get("remarks", ())),
        *(
            Decision("fall-back", each["where"], f"{each['op']} runs on the CPU: {each['reason']}")
            for each in summary.get("fallbacks", ())
        ),
        *(
            Decision("calibration", f"{name}.weight", "stays wide, so that --max-error is met")
            for name in (summary.get("calibration") or {}).get("kept_wide", ())
        ),
        *(Decision(r["pass"], r["where"], r["message"]) for r in summary.get("explanations", ())),
        *map(_sharding, summary.get("shardings", ())),
    ]
    return [each for each in found if layers is None or each.layer in layers]


def _sharding(entry: Summary) -> Decision:
    axes = ", ".join("+".join(axes) or "-" for axes in entry["axes"])
    cause = f"which is inferred: {entry['origin']}" if entry["origin"] else "as its annotation says"
    return Decision("propagate-shardings", entry["name"], f"is split [{axes}], {cause}")


def decision_rows(decisions: Sequence[Decision]) -> Iterator[Row]:
    """By pass, each message once, and under it the places that it is about."""
    groups: dict[str, dict[str, list[Decision]]] = {}
    for each in decisions:
        groups.setdefault(each.pass_name, {}).setdefault(family_of(each.message), []).append(each)
    for pass_name, messages in groups.items():
        yield Span(pass_name, "title")
        for family, members in messages.items():
            is_one = len({each.message for each in members}) == 1
            message = members[0].message if is_one else family
            yield from textwrap.wrap(
                message, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_long_words=False
            )
            yield from (Span(f"      {line}", "faint") for line in _places(members))


def _places(members: Sequence[Decision]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for each in members:
        groups.setdefault(family_of(each.where), []).append(each.where)
    lines = [
        families(wheres)[0] + (f", {len(wheres)} times" if wheres[1:] else "")
        for wheres in groups.values()
    ]
    hidden = len(lines) - _PLACES_SHOWN
    return lines[:_PLACES_SHOWN] + [f"and {hidden} more (see --layer or --json)"] * (hidden > 0)
