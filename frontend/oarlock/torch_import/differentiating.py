"""Models that call `torch.autograd.grad` or `torch.func.grad` in their forward.

PyTorch's export cannot trace its own backward pass. So each call is recorded as one op, which
becomes an `oar.gradient`, and Oarlock differentiates.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from mlir import ir
from torch import Tensor, fx
from torch._functorch import eager_transforms
from torch.utils import _pytree as pytree

from oarlock.importing import import_mode
from oarlock.op_builders.promotion import convert
from oarlock.torch_import.lowerings.table import lowers, take_complex
from oarlock_dialects import ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.tensors import dtype

# For each op that wraps a region: the position of the region among its arguments.
REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_ONLY_GRAD = (
    "a forward may take derivatives with torch.autograd.grad, torch.func.grad and "
    "torch.func.grad_and_value, but not with backward, under vmap, or with another transform"
)


class UntrackedError(CompileError):
    """The model takes a derivative, so it must be imported again, with what stops gradients."""


@torch.library.custom_op("oarlock::gradient", mutates_args=())
def _gradient(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    raise CompileError("a recorded derivative can only be compiled")


@_gradient.register_fake
def _like_inputs(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


@lowers("oarlock::gradient")
def _lower_gradient(
    inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], cotangents: Sequence[ir.Value]
) -> list[ir.Value]:
    seeds = [convert(seed, dtype(y)) for y, seed in zip(outputs, cotangents, strict=True)]
    return [ops.gradient(outputs, seeds, variable) for variable in inputs]


take_complex("gradient")


def _require_recordable(is_plain: bool = True) -> None:
    if not is_plain or torch._C._functorch.peek_interpreter_stack() is not None:
        raise CompileError(_ONLY_GRAD)
    if not import_mode.current().trains:
        raise UntrackedError


def _run_backward(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    _retains_graph: bool,
    creates_graph: bool,
    inputs: Sequence[Tensor],
    *_: object,
    accumulate_grad: bool,
    **__: object,
) -> tuple[Tensor, ...]:
    _require_recordable(not accumulate_grad and not any(map(_is_batched, cotangents)))
    if not all(x.requires_grad for x in inputs):
        raise CompileError("torch.autograd.grad is asked about a tensor that does not require grad")
    pairs = zip(outputs, cotangents, strict=True)
    with torch.enable_grad():
        found = _gradient(
            inputs, outputs, [torch.ones_like(y) if c is None else c for y, c in pairs]
        )
    return tuple(x if creates_graph else x.detach() for x in found)


def _is_batched(tensor: Tensor | None) -> bool:
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def _grad_and_value(
    function: Callable[..., Any],
    argnums: int | tuple[int, ...],
    has_aux: bool,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, Any]:
    _require_recordable()
    arguments, chosen = list(args), [argnums] if isinstance(argnums, int) else argnums
    with torch.enable_grad():
        for position in chosen:
            # The function may use the original too, which counts as a constant.
            arguments[position] = pytree.tree_map(torch.clone, arguments[position])
        result = function(*arguments, **kwargs)
        loss = result[0] if has_aux else result
        if not isinstance(loss, Tensor) or loss.ndim or loss.is_complex():
            raise CompileError("the function of torch.func.grad must return a real scalar")
        variables, nesting = pytree.tree_flatten(tuple(arguments[n] for n in chosen))
        found = _gradient(variables, [loss], [torch.ones_like(loss)])
    gradients = pytree.tree_unflatten(found, nesting)
    return gradients[0] if isinstance(argnums, int) else gradients, result


def _in_this_thread(owner: object, name: str, replacement: Callable[..., Any]) -> Any:
    original, thread = getattr(owner, name), threading.current_thread()

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.current_thread() is thread else original)(*args, **kwargs)

    return mock.patch.object(owner, name, choose)


@contextlib.contextmanager
def recording_derivatives() -> Iterator[None]:
    """The private functions are replaced, since a model may have imported the public by name."""
    try:
        with (
            _in_this_thread(torch.autograd, "_engine_run_backward", _run_backward),
            _in_this_thread(eager_transforms, "grad_and_value_impl", _grad_and_value),
        ):
            yield
    except CompileError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(f.filename == eager_transforms.__file__ and f.name != "grad_impl" for f in frames):
            raise CompileError(_ONLY_GRAD) from error
        raise


def find_variables(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes that a derivative is taken by, each where its tensor first appears."""
    origins: dict[fx.Node, fx.Node] = {}
    found: list[fx.Node] = []

    def visit(part: fx.GraphModule) -> None:
        for node in part.graph.nodes:
            if node.target is torch.ops.oarlock.gradient.default:
                found.extend(origins.get(x, x) for x in pytree.tree_leaves(node.args[0]))
            elif str(node.target) in REGIONS:
                name, *operands = pytree.tree_leaves(node.args[REGIONS[str(node.target)] :])
                region = operator.attrgetter(name.target)(part)
                inner = region.graph.find_nodes(op="placeholder")
                origins.update(zip(inner, (origins.get(x, x) for x in operands), strict=True))
                visit(region)
                results = pytree.tree_leaves(region.graph.output_node().args)
                for user in node.users:
                    origins[user] = origins.get(results[user.args[1]], results[user.args[1]])

    visit(module)
    return list(dict.fromkeys(found))
