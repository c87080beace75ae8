"""The dimensions of an exported program: their names, ranges and examples."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from oarlock.importing.dimensions import UNBOUNDED, legal_name
from oarlock.torch_import.symbols import expression
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ranges import Dimension

_DECLARED_NAME = re.compile(r"(?:\d+\*)?([^\W\d]\w*)(?: [-+] \d+)?")


def _declared_name(size: torch.SymInt, symbol: sympy.Symbol) -> str | None:
    """The name of the user's `Dim`, which a saved program no longer has."""
    environment: Any = size.node.shape_env
    for original, sources in environment.var_to_sources.items():
        if environment.replace(original).free_symbols == {symbol}:
            for source in sources:
                declared = environment.source_name_to_debug_name.get(source.name, "")
                if match := _DECLARED_NAME.fullmatch(declared):
                    return match[1]
    return None


def find_dimensions(
    exported: ExportedProgram,
    inputs: Mapping[str, torch.Tensor],
    example_shapes: Mapping[str, tuple[int, ...]],
) -> dict[sympy.Symbol, Dimension]:
    """`inputs` are the traced tensors by name. `example_shapes` overrides their sizes."""
    found: dict[sympy.Symbol, Dimension] = {}
    mentioned: set[sympy.Symbol] = set()
    for input_name, tensor in inputs.items():
        # PyTorch declares a symbolic size as an int.
        shape: Any = tensor.shape
        for axis, size in enumerate(shape):
            formula = expression(size)
            mentioned |= formula.free_symbols
            if len(formula.free_symbols) != 1 or formula.free_symbols <= found.keys():
                continue
            (symbol,) = formula.free_symbols
            offset, term = formula.as_coeff_Add()
            scale, rest = term.as_coeff_Mul()
            if rest != symbol or scale < 1:
                continue
            given = example_shapes[input_name][axis] if example_shapes else size.node.hint
            example = int((given - offset) // scale)
            wanted = _declared_name(size, symbol) or f"{input_name}_axis{axis}"
            name = legal_name(wanted, [dimension.name for dimension in found.values()])
            bounds = exported.range_constraints.get(
                symbol, size.node.shape_env.var_to_range[symbol]
            )
            # PyTorch starts a range at 2 only because it does not trace sizes of 0 and 1.
            minimum = 1 if bounds.lower == 2 else int(max(bounds.lower, 0))
            maximum = max(int(min(bounds.upper, UNBOUNDED)), example)
            found[symbol] = Dimension(name, min(minimum, example), maximum, example)
    if mentioned - found.keys():
        raise CompileError("each dynamic dimension needs an input axis of size n or a*n + b")
    return found
