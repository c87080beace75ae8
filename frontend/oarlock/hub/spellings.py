"""Finds the names and forms under which checkpoints hold a transformers model's weights.

transformers converts a checkpoint as it loads one, and converts back as it saves. Converting back
tensors that have no data shows where each element goes, whatever the architecture.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from oarlock_compiler.artifact.binding import Piece, View
from oarlock_compiler.features.parameters import Naming, Spelling
from oarlock_dialects.program import Program

# The weights that have elements in a checkpoint's tensor, and where those lie.
_Contents = list[tuple[str, Piece]]


def record_spellings(model: Any, program: Program, optional: Collection[str]) -> None:
    """Adds transformers' conventions to the names that the program has for its weights."""
    shapes = {name: t.shape for name, t in model.state_dict().items() if torch.is_tensor(t)}
    spellings: dict[str, list[Spelling]] = {name: [] for name in shapes}
    owners: dict[str, set[str]] = {}
    for conversions in _conventions(model):
        forms: dict[str, list[Piece]] = {}
        for stored, contents in _saved_tensors(model, conversions, shapes).items():
            allowed = owners.setdefault(stored, {name for name, _ in contents})
            for name, piece in contents:
                forms.setdefault(name, []).extend([piece] if name in allowed else [])
        for name, form in forms.items():
            spellings[name] += _as_spelling(form, shapes[name])
    for name in shapes.keys() - owners.keys():
        spellings[name].append(name)

    naming = Naming.of(program)
    merged = {}
    for name in shapes:
        tied = map(str, naming.spellings.get(name, [name]))
        listed = [s for other in tied for s in spellings.get(other, [other])]
        merged[name] = [s for position, s in enumerate(listed) if s not in listed[:position]]
    dataclasses.replace(
        naming,
        optional=sorted(optional),
        spellings={name: listed for name, listed in merged.items() if listed != [name]},
        prefix=f"{model.base_model_prefix}." if model.base_model_prefix else "",
        surplus=_next_layers([*owners, *shapes], model._keys_to_ignore_on_load_unexpected or ()),
    ).record(program)


def _conventions(model: Any) -> Iterator[list[Any]]:
    """What this model was loaded from, what transformers saves, and what it once saved."""
    if used := getattr(model, "_weight_conversions", None):
        yield used
    for legacy, prefixes in ((False, False), (True, False), (False, True)):
        conversions = get_model_conversion_mapping(model, add_legacy=legacy)
        yield [each for each in conversions if prefixes or not isinstance(each, PrefixChange)]


def _saved_tensors(
    model: Any, conversions: list[Any], shapes: Mapping[str, torch.Size]
) -> dict[str, _Contents]:
    weights = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    tracker = _Tracker(weights)
    # Some conversions cannot be reversed. The weights then keep their other spellings.
    with contextlib.suppress(Exception):
        with mock.patch.object(model, "_weight_conversions", conversions, create=True), tracker:
            saved = revert_weight_conversion(model, dict(weights))
        return {name: tracker.contents(name, tensor) for name, tensor in saved.items()}
    return {}


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _view(tensor: torch.Tensor) -> View:
    return View(int(tensor.storage_offset()), list(tensor.stride()))


class _Tracker(TorchFunctionMode):
    """Keeps views as views, and notes what each concatenation or reshaped copy was made of."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._names = {_storage(tensor): name for name, tensor in weights.items()}
        # By a copy's storage: each part that went into it, and the part's place there.
        self._parts: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        result = func(*args, **kwargs or {})
        if func is torch.cat:
            axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            places = result.split([part.shape[axis] for part in args[0]], axis)
            self._parts[_storage(result)] = list(zip(args[0], places, strict=True))
        elif func is torch.Tensor.reshape and _storage(result) != _storage(args[0]):
            self._parts[_storage(result)] = [(args[0], result.view(args[0].shape))]
        return result

    def contents(self, name: str, saved: torch.Tensor) -> _Contents:
        """Nothing, if the tensor is more than a rearrangement of weights."""
        parts = [(saved, torch.empty(saved.shape, device="meta"))]
        if saved.is_contiguous() and saved.nbytes == saved.untyped_storage().nbytes():
            parts = self._parts.get(_storage(saved), parts)
        if any(_storage(part) not in self._names or part._version for part, _ in parts):
            return []
        return [
            (
                self._names[_storage(part)],
                Piece([name], list(saved.shape), list(part.shape), _view(place), _view(part)),
            )
            for part, place in parts
        ]


def _as_spelling(form: Sequence[Piece], shape: torch.Size) -> list[Spelling]:
    """None, if the pieces are not all of the weight."""
    if not form or sum(torch.Size(piece.extents).numel() for piece in form) != shape.numel():
        return []
    dense = _view(torch.empty(shape, device="meta"))
    name = form[0].names[0]
    return [name if form == [Piece([name], list(shape), list(shape), dense, dense)] else form]


def _next_layers(names: Sequence[str], ignored: Collection[str]) -> list[str]:
    """For each numbered list of layers, a name that one more layer would have."""
    lists: dict[str, dict[int, list[str]]] = {}
    for name in names:
        for match in re.finditer(r"(?<=\.)\d+(?=\.)", name):
            layers = lists.setdefault(name[: match.start()], {})
            layers.setdefault(int(match[0]), []).append(name[match.end() :])
    found = []
    for head, layers in lists.items():
        following = (f"{head}{max(layers) + 1}{tail}" for tail in layers[max(layers)])
        found += [name for name in following if not any(re.search(p, name) for p in ignored)][:1]
    return found
