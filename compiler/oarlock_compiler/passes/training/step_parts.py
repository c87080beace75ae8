"""What the passes of a training step share: its outputs, its states and its parameters' names."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Sequence

import numpy as np
from mlir import ir

from oarlock_compiler.features.parameters import Naming, stored_ops
from oarlock_dialects import operations, ops
from oarlock_dialects.dtypes import F32, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program, finish_function
from oarlock_dialects.shardings import TRAINED
from oarlock_dialects.sizes import Shape


def set_outputs(function: ir.Operation, outputs: Sequence[tuple[str, ir.Value]]) -> None:
    operations.ops_in(operations.body(function))[-1].erase()
    finish_function(function, [value for _, value in outputs])
    names = [{"oar.name": name} for name, _ in outputs]
    function.attributes["res_attrs"] = operations.to_attribute(names)


def trained_state(name: str, shape: Shape, dtype: DType, zeroed: bool = False) -> ir.Value:
    state = ops.state(name, shape, dtype, zeroed)
    state.owner.attributes[TRAINED] = ir.UnitAttr.get()
    return state


def number_state(program: Program, name: str, initial: float) -> ir.Value:
    program.weights = {**program.weights, name: np.array(initial, F32)}
    return ops.state(name, [], F32)


def matching(program: Program, setting: str, patterns: Sequence[str]) -> set[str]:
    """The stored tensors that a pattern matches, or whose module it does, under any tied name."""
    spellings = Naming.of(program).spellings
    owners = {
        alias: name
        for name in stored_ops(program.main())
        if "#" not in name
        for alias in (name, *spellings.get(name, ()))
        if isinstance(alias, str)
    }
    found: set[str] = set()
    for pattern in patterns:
        aliases = fnmatch.filter(owners, pattern) + fnmatch.filter(owners, f"{pattern}.*")
        if not aliases:
            nearest = ", ".join(difflib.get_close_matches(pattern, owners, cutoff=0))
            raise CompileError(
                f"the pattern {pattern!r:.80} of {setting} matches no parameter that the model "
                f"uses; the nearest names are {nearest or 'none'}"
            )
        found.update(owners[alias] for alias in aliases)
    return found
