"""One call of an op, and the calls that PyTorch's OpInfo database lists."""

import copy
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64, "bool": torch.bool}
ENTRIES = {entry.full_name: entry for entry in op_db}
# In the place of a dtype: a sample that calls a Core ATen overload itself.
DIRECT = "direct"


@dataclass
class Sample:
    entry: str
    group: str
    number: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @functools.cached_property
    def _flat(self):
        return pytree.tree_flatten((self.args, self.kwargs), _is_constant)

    @property
    def tensors(self):
        return [leaf for leaf in self._flat[0] if isinstance(leaf, torch.Tensor)]

    def copies(self):
        """Of the tensors, with their strides and offsets, for a call that may write to them."""
        return [
            copy.deepcopy(x.detach()) if x.layout == torch.strided else x.clone()
            for x in self.tensors
        ]

    def call(self, tensors, convert=lambda constant: constant):
        """The op, with other tensors in the place of the sample's own."""
        (leaves, structure), given = self._flat, iter(tensors)
        filled = [next(given) if isinstance(x, torch.Tensor) else convert(x) for x in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return self.function(*args, **kwargs)

    def describe(self):
        def brief(x):
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"

        args, kwargs = pytree.tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))
        return f"{args} {kwargs or ''}".replace("'", "").strip()


def _is_constant(item):
    return isinstance(item, torch.Size)


def groups_of(name):
    supported = ENTRIES[name].supported_dtypes("cpu")
    return [group for group, dtype in DTYPES.items() if dtype in supported]


def samples_of(name, group):
    """PyTorch seeds its generators before each sample, so they are the same in every run."""
    entry = ENTRIES[name]
    random.seed(0)
    torch.manual_seed(0)
    return [
        Sample(name, group, number, entry.op, (given.input, *given.args), given.kwargs)
        for number, given in enumerate(entry.sample_inputs("cpu", DTYPES[group]))
    ]
