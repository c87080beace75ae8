"""`oarlock bench --gemms`."""

from __future__ import annotations

import argparse
import json
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.api import check_choices, public_errors
from oarlock.cli.formatting import format_seconds, format_table, indented
from oarlock.cli.progress import ProgressBar
from oarlock.in_process.matmul_timing import MatrixShape, Timing, time_matmuls
from oarlock_compiler.features.recipes import PRECISIONS
from oarlock_runtime import Error
from oarlock_runtime._sections import read_sections

_BASELINE = "f32"


def execute(options: argparse.Namespace) -> None:
    summary = json.loads(read_sections(options.artifact).get("summary", "{}"))
    if summary.get("matmuls") is None:
        raise Error(f"{options.artifact} does not record its matmuls; compile it again")
    if not summary["matmuls"]:
        raise Error("the model has no matmul with a weight, which is what recipes change")
    target = summary["target"]
    if target.startswith("simt"):
        warnings.warn("times on simt say nothing of a GPU's", stacklevel=1)

    # By the rows that they are timed at.
    groups: dict[tuple[int, ...], list[Mapping[str, Any]]] = {}
    for matmul in summary["matmuls"]:
        own = [1] * bool(summary["max_length"]) + [max(matmul["rows"], 1)]
        groups.setdefault(tuple(dict.fromkeys(options.rows or own)), []).append(matmul)
    counts: Counter[MatrixShape] = Counter()
    for matmul in summary["matmuls"]:
        counts[matmul["terms"], matmul["columns"]] += matmul["count"]
    every_rows = sorted({rows for group in groups for rows in group})
    precisions = list(dict.fromkeys([_BASELINE, *(options.precision or _precisions(target))]))

    with public_errors(), ProgressBar() as bar:
        for precision in precisions:
            check_choices(target, precision)
        timings = time_matmuls(
            counts, every_rows, precisions, target, options.threads, bar.frontend_step
        )
    print(f"The fastest times on {target}. A speed-up is over f32, with the quantizing counted.")
    for row_counts, matmuls in groups.items():
        for matmul in matmuls:
            shape = (matmul["terms"], matmul["columns"])
            columns = {
                rows: {p: timings[shape, rows, p] for p in precisions} for rows in row_counts
            }
            print("\n".join(["", _title(matmul), *indented(_table(columns, precisions))]))


def _precisions(target: str) -> list[str]:
    """A CPU computes tf32 as it does f32, and only training delays a scale."""
    repeats = ["fp8-delayed", *["tf32"] * target.startswith("cpu")]
    return [name for name in PRECISIONS if name not in repeats]


def _title(matmul: Mapping[str, Any]) -> str:
    others = f" and {matmul['count'] - 1} more" if matmul["count"] > 1 else ""
    terms, columns = matmul["terms"], matmul["columns"]
    return f"[rows, {terms}] x [{terms}, {columns}]: {matmul['layer']}{others}"


def _table(columns: Mapping[int, Mapping[str, Timing]], precisions: Sequence[str]) -> list[str]:
    header = ["precision"]
    lines = {precision: [precision] for precision in precisions}
    for rows, timings in columns.items():
        header += [f"  {rows} row{'s' * (rows > 1)}: matmul", "with quantizing", "speed-up"]
        for precision, (matmul, quantizing) in timings.items():
            total = matmul + (quantizing or 0)
            lines[precision] += [
                format_seconds(matmul),
                "-" if quantizing is None else format_seconds(total),
                f"{timings[_BASELINE].matmul / total:.2f}",
            ]
    return format_table([header, *lines.values()], right=range(1, len(header)))
