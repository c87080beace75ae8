"""What exporting a model must keep, and refuse, if the model is to be trained."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.utils import _pytree as pytree

from oarlock.importing import import_mode
from oarlock_dialects.errors import CompileError


@contextlib.contextmanager
def tracking_gradients() -> Iterator[None]:
    """A region under `no_grad` is marked in the graph only if gradients are on around it."""
    if not import_mode.current().trains:
        yield
        return
    apply, thread = vars(torch.autograd.Function)["apply"], threading.current_thread()

    def refuse_own_backward(function: type, *args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        is_tracked = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in leaves)
        is_users = not function.__module__.startswith("torch.")
        if is_tracked and is_users and threading.current_thread() is thread:
            raise CompileError(
                f"the autograd.Function {function.__name__} has a backward of its own, which "
                "PyTorch's export drops; write it with plain ops and detach"
            )
        return apply.__get__(None, function)(*args, **kwargs)

    with (
        torch.enable_grad(),
        mock.patch.object(torch.autograd.Function, "apply", classmethod(refuse_own_backward)),
    ):
        yield


def detach_untracked_regions(module: fx.GraphModule) -> None:
    """Removing a graph's writes also inlines its regions, and would lose their `no_grad`."""
    graph = module.graph
    for result in [user for region in _untracked_regions(module) for user in region.users]:
        readers = [user for user in result.users if user.op != "output"]
        if readers and isinstance(result.meta.get("val"), torch.Tensor):
            with graph.inserting_after(result):
                detached = graph.call_function(torch.ops.aten.detach.default, (result,))
            detached.meta = dict(result.meta)
            for reader in readers:
                reader.replace_input_with(result, detached)


def refuse_untracked_writes(module: fx.GraphModule) -> None:
    """In PyTorch the gradient passes through such a write, but here it would stop."""
    for region in _untracked_regions(module):
        _, body, *operands = region.args
        assert isinstance(body, fx.Node)
        graph = getattr(module, str(body.target)).graph
        for node, source in zip(graph.find_nodes(op="placeholder"), operands, strict=True):
            is_tracked = isinstance(source, fx.Node) and source.op != "placeholder"
            schemas = (getattr(u.target, "_schema", None) for u in node.users if u.args[0] is node)
            if is_tracked and any(schema and schema.is_mutable for schema in schemas):
                raise CompileError(
                    "the model changes an activation in place under no_grad; "
                    "write x + (new - x).detach() instead"
                )


def _untracked_regions(module: fx.GraphModule) -> list[fx.Node]:
    regions = (n for n in module.graph.nodes if str(n.target) == "wrap_with_set_grad_enabled")
    return [region for region in regions if not region.args[0]]
