"""What is checked and timed. A later kernel needs one more `Case`, and perhaps a `Program`."""

from __future__ import annotations

from typing import Any

from gpu_bundle import training
from gpu_bundle.cases import checks, timings
from gpu_bundle.declarations import Case

# A small bundle is compiled for so few, so that small problems get the large tiles.
SMALL_MULTIPROCESSORS = 8

_GROUPS = (
    checks.matmuls,
    checks.convolutions,
    checks.attentions,
    checks.quantized,
    training.checks,
    checks.memory_bound,
    checks.runtime,
    checks.sanitized,
    checks.models,
    timings.in_order_of_priority,
)


def all_cases(is_small: bool) -> list[Case]:
    def pick(full: Any, small: Any) -> Any:
        return small if is_small else full

    return [case for group in _GROUPS for case in group(pick)]
