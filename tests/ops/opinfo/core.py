"""The Core ATen operators, and the samples that belong to each."""

import contextlib
import functools
import random

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from opinfo.samples import DIRECT, ENTRIES, Sample

# Words from the cause for which a direct call of each of these may be refused.
GAPS = {
    "aten._to_copy.default": "torch.complex32",
    "aten.as_strided.default": "starts its storage",
    "aten.rand.default": "random numbers",
    "aten.randn.default": "random numbers",
    "aten.randperm.default": "random numbers",
}
# From one entry, for each overload.
_MOST_DIRECT_CALLS = 12
# The gradients of these entries' samples supply the calls of the backward operators.
_DIFFERENTIATED = {
    f"nn.functional.{name}"
    for name in (
        *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        *("avg_pool2d", "adaptive_avg_pool2d", "embedding", "group_norm", "layer_norm"),
    )
}


@functools.cache
def operators():
    """Those whose results have static sizes. `index` has, unless it is given a mask."""
    found = []
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        if namespace == "aten":
            name, _, overload = full_name.partition(".")
            found.append(getattr(getattr(torch.ops.aten, name), overload or "default"))
    return sorted({str(op) for op in found if torch.Tag.core in op.tags} - {"aten.nonzero.default"})


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


def _is_static_core(op, args, _):
    if op is torch.ops.aten.index.Tensor:
        return all(index is None or index.dtype != torch.bool for index in args[1])
    return str(op) in operators()


def _own_calls(sample):
    """Eager's calls of core operators: its only call, or those that have the entry's name."""
    inputs = sample.copies()
    with contextlib.suppress(Exception), _Recording() as recording:
        sample.call(inputs)
    entry = ENTRIES[sample.entry]
    names = {entry.name.rpartition(".")[2], entry.aten_name}
    return [
        call
        for call in recording.calls
        if _is_static_core(*call) and (len(recording.calls) == 1 or call[0]._opname in names)
    ]


def _backward_calls(sample):
    inputs = [x.requires_grad_(x.is_floating_point()) for x in sample.copies()]
    result = sample.call(inputs)
    gradient = torch.randn_like(result)
    with _Recording() as recording:
        result.backward(gradient)
    core_calls = (call for call in recording.calls if _is_static_core(*call))
    return [call for call in core_calls if call[0]._opname.endswith("_backward")]


def tie(samples):
    """Each sample's core operators, and samples that make a few of those calls themselves.

    An exported graph often holds another op, such as `conv2d` where eager calls `convolution`.
    """
    owners, calls = [], {}
    for sample in samples:
        own = _own_calls(sample)
        owners.append(sorted({str(op) for op, _, _ in own}))
        has_gradient = sample.entry in _DIFFERENTIATED and not sample.kwargs.get("sparse")
        backward = _backward_calls(sample) if has_gradient else []
        for op, *arguments in own + backward:
            calls.setdefault(op, []).append(arguments)
    direct = []
    for op, found in calls.items():
        chosen = random.Random(0).sample(found, min(len(found), _MOST_DIRECT_CALLS))
        for number, arguments in enumerate(chosen):
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
            direct.append(Sample(str(op), DIRECT, number, op, args, kwargs))
    return owners, direct
