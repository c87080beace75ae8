"""The nesting of an exported program's arguments and result, in plain containers."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.utils._pytree import TreeSpec

from oarlock.importing.signature import Parameter


def nest(spec: TreeSpec, leaves: Iterator[object]) -> Any:
    """Dataclasses and mappings become dicts, and whatever else is not a list a tuple."""
    if spec.is_leaf():
        return next(leaves)
    items = [nest(child, leaves) for child in spec.children()]
    if spec.type is collections.defaultdict:
        return dict(zip(spec.context[1], items, strict=True))
    if isinstance(spec.type, type) and issubclass(spec.type, Mapping):
        return dict(zip(spec.context, items, strict=True))
    if dataclasses.is_dataclass(spec.type):
        return dict(zip(spec.context[0], items, strict=True))
    return items if spec.type is list else tuple(items)


def parameters(exported: ExportedProgram, leaves: Sequence[object]) -> list[Parameter]:
    """The arguments as they were given to the export, holding `leaves` in their order."""
    args, kwargs = nest(exported.call_spec.in_spec, iter(leaves))
    signature = exported.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"input{i}" for i in range(len(args))]
    positional = [Parameter(name, True, value) for name, value in zip(names, args, strict=False)]
    return [*positional, *(Parameter(name, False, value) for name, value in kwargs.items())]
