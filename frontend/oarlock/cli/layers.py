"""What `compile` and `inspect` print of a model's layers: their recipes, and their errors."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.cli.formatting import format_table, indented
from oarlock.inspection.names import counted

Entry = Mapping[str, Any]

_NAMES_SHOWN = 3
# With more layers than this, those that differ only in a number share a row.
_ROWS_SHOWN = 24
_WORST_SHOWN = 8


def recipe_lines(layers: Sequence[Entry]) -> list[str]:
    """A line for each recipe, the commonest first."""
    by_recipe: dict[str, list[Entry]] = defaultdict(list)
    for layer in layers:
        by_recipe[layer["recipe"]].append(layer)
    lines = []
    for recipe, group in sorted(by_recipe.items(), key=lambda item: -len(item[1])):
        line = f"{len(group)} {recipe if recipe == 'wide' else f'in {recipe}'}"
        if len(group) <= _NAMES_SHOWN and len(by_recipe) > 1:
            line += f" ({', '.join(layer['name'] for layer in group)})"
        lines.append(line)
    return lines


def error_line(report: Entry) -> str:
    unit = "token" if "tokens" in report else "call"
    return f"{_percent(report['error'])} against f32, on {counted(report[f'{unit}s'], unit)}"


def calibration_lines(report: Entry) -> list[str]:
    rows = [("error", error_line(report))]
    if len(report["outputs"]) > 1:
        rows += [(f"  {name}", _percent(error)) for name, error in report["outputs"].items()]
    if "perplexity" in report:
        ours, wide = report["perplexity"], report["f32_perplexity"]
        if ours and wide:
            rows.append(
                ("perplexity", f"{ours:.2f}, and {wide:.2f} in f32: {ours / wide - 1:+z.1%}")
            )
        rows.append(("top token", f"that of f32 at {report['top1_agreement']:.1%} of the places"))
    return [*_layer_tables(report), *_kept_wide(report), "", *format_table(rows)]


def _layer_tables(report: Entry) -> list[str]:
    layers, kept = report["layers"], set(report["kept_wide"])
    if not layers:
        return []
    keys = ["error", "effect"] if any(x["effect"] is not None for x in layers) else ["error"]
    ranked = sorted(layers, key=lambda layer: -_figure(layer, keys[-1]))
    is_long = len(layers) > _ROWS_SHOWN
    rows = [
        [
            layer["name"],
            layer["recipe"],
            *(_percent(layer[key]) for key in keys),
            "kept wide" if layer["name"] in kept else "",
        ]
        for layer in (ranked[:_WORST_SHOWN] if is_long else layers)
    ]
    header = ["worst layers" if is_long else "layer", "recipe", *keys, ""]
    table = ["", *format_table([header, *rows], right=range(2, 2 + len(keys)))]
    if not is_long:
        return table
    return [*_family_table(layers, kept), *table, "`oarlock inspect --json` lists every layer."]


def _family_table(layers: Sequence[Entry], kept: set[str]) -> list[str]:
    families: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for layer in layers:
        families[re.sub(r"(?<![^.])\d+(?![^.])", "*", layer["name"]), layer["recipe"]].append(layer)
    if len(families) > _ROWS_SHOWN:
        return []
    rows = [["layers", "recipe", "count", "median error", "largest", "kept wide" if kept else ""]]
    for (name, recipe), family in families.items():
        ordered = sorted(family, key=lambda layer: _figure(layer, "error"))
        errors = [_percent(ordered[place]["error"]) for place in (len(ordered) // 2, -1)]
        wide = sum(layer["name"] in kept for layer in family)
        rows.append([name, recipe, str(len(family)), *errors, str(wide or "")])
    return ["", *format_table(rows, right=range(2, 6))]


def _kept_wide(report: Entry) -> list[str]:
    if report["max_error"] is None:
        return []
    goal = f"the maximum error of {_percent(report['max_error'])}"
    if not report["kept_wide"]:
        return ["", f"The recipe meets {goal} as it is."]
    count = f"{len(report['kept_wide'])} of {counted(len(report['layers']), 'layer')}"
    flags = [f"--override {shlex.quote(f'{key}={to}')}" for key, to in report["overrides"].items()]
    lines = [f"{flag} \\" for flag in flags[:-1]] + flags[-1:]
    return ["", f"Kept {count} wide for {goal}. These options do the same:", *indented(lines)]


def _figure(layer: Entry, key: str) -> float:
    return float("inf" if layer[key] is None else layer[key])


def _percent(error: float | None) -> str:
    return "not finite" if error is None else f"{100 * error:#.3g}".rstrip(".") + "%"
