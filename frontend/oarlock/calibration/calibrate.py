"""Compiles a model, and reports how far it is from f32. docs/quantization.md has the figures."""

from __future__ import annotations

import collections
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.calibration.comparison import Reference
from oarlock.calibration.data import MASK, TOKENS, Data, Inputs, read_data
from oarlock.calibration.patterns import patterns_for
from oarlock.calibration.probe import Probe
from oarlock.calibration.running import HOST, Runner, compile_plain_call, graph_passes
from oarlock.calibration.search import layers_to_keep_wide
from oarlock.files.assets import Assets, to_sections
from oarlock.files.npz import Arrays
from oarlock.importing.sources import Source
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.features.generation import Generation
from oarlock_compiler.features.parameters import WEIGHTLESS
from oarlock_compiler.features.recipes import (
    DEFAULT_PRECISION,
    SCHEMES,
    WIDE,
    Recipe,
    check_precision,
)
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

# Ranking takes a trial for each layer. They share this many multiplications, or about that.
_RANKING_PRODUCTS = 1e12
_NEEDS_WEIGHTS = "calibrating runs the model, so its weights cannot be left out"


@dataclass(frozen=True)
class Calibration:
    """What the user asks for."""

    data: Data
    max_error: float | None

    @staticmethod
    def checked(
        data: object, max_error: object, recipe: Recipe | None, weights: object
    ) -> Calibration | None:
        """Before the model is loaded, which may take minutes."""
        limit = None
        if max_error is not None:
            is_number = isinstance(max_error, numbers.Real) and not isinstance(max_error, bool)
            limit = float(max_error) if is_number else math.nan  # type: ignore[arg-type]
            if not 0 < limit < math.inf:
                raise CompileError(
                    f"the maximum error must be a positive number, not {max_error!r:.80}"
                )
            if data is None:
                raise CompileError(
                    "a maximum error needs data to measure it on: "
                    "pass --calibrate DATA (in Python, calibrate=)"
                )
            if not _quantizes(recipe):
                raise CompileError(
                    "a maximum error chooses the layers that a recipe leaves wide, so it needs "
                    f"one of these as the precision: {', '.join(SCHEMES)}"
                )
        if data is None:
            return None
        if weights is False:
            raise CompileError(_NEEDS_WEIGHTS)
        return Calibration(read_data(data), limit)


def compile_calibrated(
    source: Source,
    target: str,
    recipe: Recipe | None,
    request: Calibration,
    build: Callable[[Program, Recipe | None], Contents],
    announce: Callable[[str], None],
) -> tuple[Contents, dict[str, Any]]:
    """The artifact that `build` makes for the target, and the report on it."""
    program, limit = source.program, request.max_error
    _check_runnable(program)
    recipe = recipe or check_precision(program.get(DEFAULT_PRECISION))
    inputs = Inputs(program)
    calls = inputs.calls(request.data, Assets(to_sections(source.assets)))

    announce("calibrating")
    probe = Probe(program, recipe) if recipe and _quantizes(recipe) else None
    errors: dict[str, float] = {}
    reference = _measure_wide(program, recipe, probe, calls, errors)
    effects: dict[str, float] = {}
    candidates: Iterable[list[str]] = [[]]
    if probe and limit:
        sample = _sample(probe, inputs, calls)
        candidates = layers_to_keep_wide(probe, reference, sample, limit, effects, announce)

    for kept in candidates:
        patterns = patterns_for(kept, probe.aliases) if probe else []
        chosen = recipe and _keeping_wide(recipe, patterns)
        contents = build(program.copy(), chosen)
        announce("measuring")
        on_host = contents if target == HOST else compile_plain_call(program, graph_passes(chosen))
        figures = reference.figures(Runner(on_host))
        if limit is None or figures["error"] <= limit:
            break
    else:
        raise CompileError(
            f"even with every layer wide the error is {figures['error']:.3g}, more than the "
            f"maximum of {limit:g}; allow more, or choose a wider precision for the rest"
        )

    _refuse_nan(figures)
    layers = [
        {
            "name": name,
            "recipe": scheme,
            "error": _finite(errors[name]),
            "effect": _finite(effects.get(name)),
        }
        for name, scheme in (probe.recipes if probe else {}).items()
    ]
    report = {
        **_amount(calls),
        **{key: _finite(x) if isinstance(x, float) else x for key, x in figures.items()},
        "max_error": limit,
        "kept_wide": kept,
        "overrides": dict.fromkeys(patterns, WIDE),
        "layers": layers,
    }
    return contents, report


def _measure_wide(
    program: Program,
    recipe: Recipe | None,
    probe: Probe | None,
    calls: Sequence[Arrays],
    errors: dict[str, float],
) -> Reference:
    """Runs the model in f32, and fills `errors` with that of each layer."""
    predicts_tokens = Generation.of(program) is not None and TOKENS in calls[0]
    if probe and recipe and (recipe.wide, recipe.attention) == ("f32", None):
        return Reference(probe.metering(errors), calls, predicts_tokens)
    if probe:
        collections.deque(probe.metering(errors)(calls), maxlen=0)
    wide = Runner(compile_plain_call(program, graph_passes(Recipe("f32"))))
    return Reference(wide, calls, predicts_tokens)


def _quantizes(recipe: Recipe | None) -> bool:
    return recipe is not None and any(
        n in SCHEMES for n in (recipe.name, *recipe.overrides.values())
    )


def _check_runnable(program: Program) -> None:
    if program.get(WEIGHTLESS):
        raise CompileError(_NEEDS_WEIGHTS)
    if (stage := program.get("oar.stage", "import")) != "import":
        raise CompileError(
            f"the precision of a module at the stage {stage} is settled; "
            "start from the stage import to calibrate"
        )


def _sample(probe: Probe, inputs: Inputs, calls: Sequence[Arrays]) -> Sequence[Arrays]:
    left = _RANKING_PRODUCTS / max(len(probe.recipes), 1)
    for number, call in enumerate(calls):
        products = probe.products(inputs.dimensions_of(call))
        if products > left:
            return calls[:number] or [inputs.shortened(call, left / products)]
        left -= products
    return calls


def _keeping_wide(recipe: Recipe, patterns: Sequence[str]) -> Recipe:
    earlier = {key: name for key, name in recipe.overrides.items() if key not in patterns}
    return dataclasses.replace(recipe, overrides=earlier | dict.fromkeys(patterns, WIDE))


def _refuse_nan(figures: dict[str, Any]) -> None:
    for name, error in figures["outputs"].items():
        if error == math.inf:
            raise CompileError(
                f"on the calibration data the output {name!r} has NaN, or infinities or other "
                "values that cannot be compared with f32's; choose a wider precision, or give a "
                "recipe a maximum error, to keep the layers at fault wide"
            )


def _finite(figure: float | None) -> float | None:
    """JSON has no infinity."""
    return figure if figure is not None and math.isfinite(figure) else None


def _amount(calls: Sequence[Arrays]) -> dict[str, int]:
    if TOKENS not in calls[0]:
        return {"calls": len(calls)}
    tokens = (int((call[MASK] != 0).sum()) if MASK in call else call[TOKENS].size for call in calls)
    return {"calls": len(calls), "tokens": sum(tokens)}
