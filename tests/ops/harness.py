"""Runs a case through a backend, and compares it with PyTorch eager element by element."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from backends import BACKENDS, assert_same
from torch.utils import _pytree as pytree

from oarlock.torch_import import import_module
from oarlock.torch_import.arrays import to_array
from oarlock_dialects.errors import CompileError
from oarlock_runtime import Error

__all__ = ["BACKENDS", "CASES", "Case", "Function", "case"]


class Function(torch.nn.Module):
    """A module without state around a function of tensors."""

    def __init__(self, function: Callable[..., Any]):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


@dataclass
class Case:
    """A module or a function, and its example inputs. It is exported once for all backends."""

    model: Callable[..., Any]
    inputs: Sequence[Any]
    # One entry for each input.
    dynamic_shapes: Sequence[Any] | None = None
    # The inputs of further calls to the same artifact.
    more: Sequence[Sequence[Any]] = ()
    # Inputs that must fail the call, each with a pattern for the message.
    rejected: Sequence[tuple[Sequence[Any], str]] = ()
    # Floats must match to the bit, not only to their dtype's tolerance.
    exact: bool = False
    # For results that add up many rounded terms: the absolute error allowed.
    tolerance: float | None = None

    @functools.cached_property
    def module(self):
        return self.model if isinstance(self.model, torch.nn.Module) else Function(self.model)

    @functools.cached_property
    def program(self):
        shapes = self.dynamic_shapes and tuple(self.dynamic_shapes)
        if shapes and self.module.forward.__code__.co_argcount == 1:
            shapes = (shapes,)  # All the inputs are one parameter, `*xs`.
        return import_module(self.module, tuple(self.inputs), {}, shapes)

    def check(self, backend: str | Callable[..., Any]):
        run = (BACKENDS[backend] if isinstance(backend, str) else backend)(self.program)
        eager = copy.deepcopy(self.module)
        for call, inputs in enumerate([self.inputs, *self.more]):
            ours, theirs = _arrays(copy.deepcopy(inputs)), copy.deepcopy(inputs)
            results = run(*ours)
            with torch.no_grad():
                expected = _arrays(eager(*theirs))
            assert_same(results, expected, f"call {call}: result", self.exact, self.tolerance)
            assert_same(ours, _arrays(theirs), f"call {call}: inputs", self.exact, self.tolerance)
        for inputs, message in self.rejected:
            with pytest.raises((CompileError, Error), match=message):
                run(*_arrays(copy.deepcopy(inputs)))


def _arrays(nested):
    return pytree.tree_map_only(torch.Tensor, to_array, nested)


# By "module.function". Each builds its case at the first call, from a fixed seed.
CASES: dict[str, Callable[[], Case]] = {}


def case(build: Callable[[], Case]):
    @functools.cache
    def seeded():
        torch.manual_seed(0)
        return build()

    CASES[f"{build.__module__.partition('_cases')[0]}.{build.__name__}"] = seeded
    return build
