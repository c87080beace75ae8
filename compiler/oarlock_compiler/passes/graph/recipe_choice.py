"""Which recipe each layer gets, and what the user is told of those that get another."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.recipes import SCHEMES, WIDE, Recipe, check_precision
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.layer_codes import stored_codes
from oarlock_compiler.passes.graph.layers import (
    EMBEDDING,
    LINEAR,
    Layer,
    find_layers,
    find_weights,
    put_weights_on_the_right,
)
from oarlock_compiler.passes.remarks import explain, remark
from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.experts import ROUTED, has_factors
from oarlock_dialects.program import Program

# On the module: each layer's name, kind and recipe.
LAYERS = "oar.layers"


@dataclass(frozen=True)
class RecipePass(Pass):
    rounds = True
    recipe: str = "fp8"
    # On a command line, `PATTERN:RECIPE,PATTERN:RECIPE`.
    overrides: Mapping[str, str] | str = ""

    def __post_init__(self) -> None:
        check_precision(Recipe(self.recipe, self._overrides()))

    def _overrides(self) -> Mapping[str, str]:
        if not isinstance(self.overrides, str):
            return self.overrides
        return dict(entry.rpartition(":")[::2] for entry in self.overrides.split(",") if entry)

    def _assign(self, program: Program) -> dict[Layer, str]:
        """The layers that are to be quantized, with their recipes. The module records them all."""
        put_weights_on_the_right(program.main())
        layers = find_layers(program.main(), program)
        chosen = self._choose(layers)
        self._explain_the_rest(program, layers)
        reasons = ((x, self._reason(x, name)) for x, name in chosen.items())
        explain(program, self.name, [(_place_of(x), reason) for x, reason in reasons if reason])
        entries = [{"name": x.name, "kind": x.kind, "recipe": name} for x, name in chosen.items()]
        program.set(LAYERS, entries)
        return {layer: name for layer, name in chosen.items() if name in SCHEMES}

    def _choose(self, layers: list[Layer]) -> dict[Layer, str]:
        chosen = dict.fromkeys(layers, WIDE)
        if scheme := SCHEMES.get(self.recipe):
            stored = [x for x in layers if stored_codes(x.weight, scheme.weights, 1)]
            for layer in layers:
                if layer in stored or (layer.kind == LINEAR and not stored):
                    chosen[layer] = self.recipe
                elif layer.kind != LINEAR:
                    chosen[layer] = scheme.tables or WIDE
        for pattern, name in self._overrides().items():
            matched = [layer for layer in layers if layer.matches(pattern)]
            if not matched:
                raise CompileError(_matches_nothing(pattern, layers))
            chosen |= dict.fromkeys(matched, name if name in SCHEMES else WIDE)
        return chosen

    def _reason(self, layer: Layer, chosen: str) -> str | None:
        """Why a layer does not have the recipe."""
        outcome = "stays wide" if chosen == WIDE else f"is in {chosen}"
        for pattern, name in reversed(list(self._overrides().items())):
            if layer.matches(pattern):
                return f"{outcome}, by the override {pattern}={name}"
        if chosen == self.recipe or self.recipe not in SCHEMES:
            return None
        if layer.kind == LINEAR:
            return f"{outcome}: the checkpoint has other layers in {self.recipe}, and not this one"
        kind = "embeddings" if layer.kind == EMBEDDING else "heads"
        return f"{outcome}, as {kind} do under {self.recipe} unless an override names them"

    def _explain_the_rest(self, program: Program, layers: list[Layer]) -> None:
        main = program.main()
        weights = find_weights(main)
        taken = {op.result for layer in layers for op in layer.matmuls}
        left_out: dict[str, list[ir.Operation]] = {}
        for op in operations.ops_in(operations.body(main)):
            if not has_factors(op) or op.result in taken or op.result in weights:
                continue
            if op.name == "oar.conv":
                left_out.setdefault("the recipes are for matmuls, not convolutions", []).append(op)
            elif op.name == ROUTED:
                left_out.setdefault("no recipe covers a stack of experts", []).append(op)
            elif op.name == "oar.matmul" and tensors.shape(op.operands[0])[-1] != 1:
                left_out.setdefault("neither factor is one constant f32 matrix", []).append(op)
        for reason, (first, *others) in left_out.items():
            more = f", with {len(others)} more like it" if others else ""
            remark(program, self.name, first, f"stays wide{more}: {reason}")


def _place_of(layer: Layer) -> str:
    return operations.where([*layer.matmuls, *layer.gathers][0])


def _matches_nothing(pattern: str, layers: list[Layer]) -> str:
    names = [layer.name for layer in layers]
    nearest = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))
    hint = f"the nearest names are {nearest}" if names else "the model has none to quantize"
    return f"the override {pattern!r:.80} matches no layer; {hint}"
