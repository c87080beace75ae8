"""Times `auto` on a 7B-shaped Llama, and partitioning a 70B-shaped one, from their configs."""

from __future__ import annotations

import argparse
import dataclasses
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from oarlock.api import compile_source
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import Source, import_model
from oarlock_compiler.passes.sharding.request import ShardingRequest


class Case(NamedTuple):
    mesh: dict[str, int]
    sharding: str
    batch: int = 1
    memory_limit: str | None = None


CASES = {
    "llama2_7b": [
        Case({"tp": 8}, "tensor"),
        Case({"tp": 8}, "auto"),
        Case({"tp": 8}, "auto", memory_limit="4.2GB"),
        Case({"dp": 2, "tp": 4}, "data,tensor", batch=8),
        Case({"dp": 2, "tp": 4}, "auto", batch=8),
    ],
    "llama2_70b": [
        Case({"dp": 64, "tp": 8}, "data,tensor", batch=64),
        Case({"dp": 64, "tp": 8}, "auto", batch=64),
    ],
}


def import_config(name: str) -> Source:
    return import_model(Path(__file__).with_name(name), Examples(), Trust(), weights=False)


def _clocks() -> tuple[float, float]:
    """Elapsed time, and processor time with that of the compiler's tools."""
    return time.perf_counter(), sum(os.times()[:4])


def _since(start: tuple[float, float], end: tuple[float, float] | None = None) -> str:
    elapsed, used = (b - a for a, b in zip(start, end or _clocks(), strict=True))
    return f"{elapsed:.1f} s ({used:.1f} s of CPU)"


def _measure(source: Source, case: Case, target: str) -> None:
    copy = dataclasses.replace(source, program=source.program.copy())
    request = ShardingRequest.checked(
        case.mesh, case.sharding, case.memory_limit, {"batch": case.batch}
    )
    start, marks = _clocks(), dict[str, tuple[float, float]]()
    artifact = compile_source(
        copy, target, None, lambda step, *_: marks.setdefault(step, _clocks()), request=request
    )
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(Path(folder, "model.oar"))
    found: dict[str, Any] = artifact.summary()["prediction"]
    search = _since(marks["search-shardings"], marks["propagate-shardings"])
    print(
        f"  {case}\n    compiled in {_since(start)}, of which the search took {search}\n"
        f"    predicted: {found['seconds']:.4g} s a call, {found['token_seconds']:.4g} s a token, "
        f"{found['memory_bytes'] / 1e9:.2f} GB a device",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    for name in options.models:
        start = _clocks()
        source = import_config(name)
        print(f"{name}: imported in {_since(start)}", flush=True)
        for case in CASES[name]:
            _measure(source, case, options.target)


if __name__ == "__main__":
    main()
