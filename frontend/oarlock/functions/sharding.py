"""`oarlock.shard`, in a traced function or a PyTorch module."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import TypeVar, cast

from oarlock.op_builders.placement import constrain
from oarlock.tensors import recording
from oarlock.tensors.tensor import apply

T = TypeVar("T")


def shard(x: T, sharding: Sequence[str | Sequence[str] | None]) -> T:
    """`x`, which the compiler must hold in this sharding at this point.

    There is an entry for each dimension: `None`, a mesh axis, or a tuple of axes, major first.
    Without a mesh, or outside a compilation, it changes nothing.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        if not torch.compiler.is_exporting():
            return x
        from oarlock.torch_import import torch_ops

        return cast(T, torch_ops.shard(x, json.dumps(sharding, default=repr)))
    return cast(T, apply("shard", constrain, x, sharding)) if recording.is_active() else x
