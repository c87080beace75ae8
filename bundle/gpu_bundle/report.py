"""The three files of results. They are kept up to date, in case the script is killed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpu_bundle.isolation import Result

_VERSION = 1
# So that the table fits in the end of the output that a remote runner returns.
_MOST_FAILURES_SHOWN, _LONGEST_LINE = 24, 200


class Report:
    def __init__(self, folder: Path, setting: Mapping[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("log.txt", "table.txt"):
            (folder / name).write_text("")
        self._folder, self._setting = folder, setting
        self.results: list[Result] = []

    @property
    def has_passed(self) -> bool:
        return all(result.status == "passed" for result in self.results)

    def add(self, result: Result) -> None:
        self.results.append(result)
        heading = f"{result.status:8}{result.seconds:6.1f} s  {result.name}"
        print(heading, flush=True)
        with (self._folder / "log.txt").open("a", errors="backslashreplace") as log:
            print(f"=== {heading}\n{result.log}{result.message}".rstrip(), file=log)
        self._write_json(is_complete=False)

    def finish(self, seconds: float) -> None:
        self._write_json(is_complete=True)
        passed = sum(result.status == "passed" for result in self.results)
        verdict = (
            f"{'PASSED' if self.has_passed else 'FAILED'}: {passed} of {len(self.results)} passed "
            f"on {self._setting['device']} in {seconds:.0f} s, with the seed "
            f"{self._setting['seed']}. The log is in {self._folder}."
        )
        parts = [self._failures(), self._groups(), self._timings(), [verdict]]
        table = "\n\n".join("\n".join(lines) for lines in parts if lines)
        (self._folder / "table.txt").write_text(table + "\n", errors="backslashreplace")
        print(f"\n{table}")

    def _write_json(self, is_complete: bool) -> None:
        results = [{k: v for k, v in asdict(each).items() if k != "log"} for each in self.results]
        whole = {"version": _VERSION, **self._setting, "complete": is_complete, "results": results}
        partial = self._folder / "results.partial"
        partial.write_text(json.dumps(whole, indent=1) + "\n")
        partial.replace(self._folder / "results.json")

    def _failures(self) -> list[str]:
        """The first of each family comes before the second of any."""
        seen: dict[str, int] = {}
        ranked = []
        for result in self.results:
            if result.status != "passed":
                family = result.name.rpartition("/")[0]
                seen[family] = seen.get(family, 0) + 1
                first_line = result.message.strip().partition("\n")[0]
                line = f"{result.name} {result.status}: {first_line}"[:_LONGEST_LINE]
                ranked.append((seen[family], line))
        lines = sorted(line for _, line in sorted(ranked)[:_MOST_FAILURES_SHOWN])
        return lines + [f"and {len(ranked) - len(lines)} more"] * (len(ranked) > len(lines))

    def _groups(self) -> list[str]:
        groups: dict[str, list[Result]] = {}
        for result in self.results:
            groups.setdefault(result.name.partition("/")[0], []).append(result)
        lines = [f"{'group':12}{'passed':>10}  largest error over its tolerance"]
        for name, results in groups.items():
            passed = [result for result in results if result.status == "passed"]
            errors = [result.figures["error"] for result in passed if "error" in result.figures]
            count = f"{len(passed)}/{len(results)}"
            lines.append(f"{name:12}{count:>10}" + (f"  {max(errors):.2f}" if errors else ""))
        return lines

    def _timings(self) -> list[str]:
        timed = [result for result in self.results if "rounds" in result.figures]
        if not timed:
            return []
        lines = [
            f"{'timing':32}{'Oarlock':>10}{'rate':>15}{'speed':>7}{'goal':>21}{'spread':>8}"
            "  peers; speed is against the first"
        ]
        lines += [_timing_line(result.name.partition("/")[2], result.figures) for result in timed]
        if self._setting["torch_device"] != "cuda" or self._setting["is_small"]:
            lines.append("These times say nothing of a GPU: that takes the full bundle, on one.")
        return lines


def _timing_line(name: str, figures: Mapping[str, Any]) -> str:
    peers = dict(figures["seconds"])
    own = peers.pop("Oarlock")
    rate = speed = goal = ""
    if figures["operations"]:
        rate = f"{figures['operations'] / own / 1e12:.1f} TFLOP/s"
    elif figures["clock"] == "kernels":
        rate = f"{figures['bytes'] / own / 1e9:.0f} GB/s"
    if figures["speed"] is not None:
        speed = f"{figures['speed']:.2f}"
    for name_of_goal, form in (("goal", "{:.2f}"), ("rate_goal", "{:.0f} TFLOP/s")):
        if (is_met := figures[f"{name_of_goal}_met"]) is not None:
            goal += f" {form.format(figures[name_of_goal])} {'met' if is_met else 'MISSED'}"
    others = ", ".join(f"{peer} {_duration(seconds)}" for peer, seconds in peers.items())
    spread = figures["spread"]
    return f"{name:32}{_duration(own):>10}{rate:>15}{speed:>7}{goal:>21}{spread:8.1%}  {others}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
