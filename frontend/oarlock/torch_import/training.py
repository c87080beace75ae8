"""What exporting a model must keep, and refuse, if the model is to be trained."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from oarlock import import_mode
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
