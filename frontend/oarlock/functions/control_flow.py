"""Branches and loops that depend on tensors. Outside a compiled function they are Python's own."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from oarlock.functions.creation import asarray
from oarlock.tensors import recording, trees
from oarlock.tensors.dynamic_size import DynamicSize
from oarlock.tensors.tensor import Tensor, unwrap
from oarlock_dialects import control_flow, sizes
from oarlock_dialects.dtypes import BOOL

_ARRAYS = (Tensor, np.ndarray)
_NUMBERS = (numbers.Number, np.generic, DynamicSize)


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fn(*operands)` if `pred` is true, and otherwise `false_fn(*operands)`.

    Only that one runs. Both must return tensors of the same shapes and dtypes, nested alike in
    tuples, lists and dicts. They may read any tensor, but write only to their own and to
    `operands`, which are copies.
    """
    predicate = _predicate("cond", pred, "pred")

    def run(function: Callable[..., Any]) -> Any:
        given = trees.mapped(lambda x: _own(x) if isinstance(x, _ARRAYS) else x, operands)
        return _tensors("cond", function(*given), "a branch's result")

    if not recording.is_active():
        return run(true_fn if predicate else false_fn)
    results: list[Any] = []

    def side(function: Callable[..., Any]) -> list[ir.Value]:
        with _inside():
            results.append(run(function))
            names = ("false_fn's result", "true_fn's")
            return _values(_like("cond", results[-1], results[0], names))

    with _place("cond"):
        merged = control_flow.cond(unwrap(predicate), lambda: side(true_fn), lambda: side(false_fn))
    return trees.rebuilt(results[0], map(Tensor, merged))


def while_loop(
    cond_fn: Callable[[Any], Any],
    body_fn: Callable[[Any], Any],
    init: Any,
    *,
    max_iterations: int | None = None,
) -> Any:
    """Replaces a value by `body_fn(value)` for as long as `cond_fn(value)` is true, and returns it.

    Args:
        cond_fn: Gives one bool.
        body_fn: Gives tensors of the shapes and dtypes of `init`, nested alike.
        init: Tensors and numbers, nested in tuples, lists and dicts.
        max_iterations: The loop also ends after this many. A compiled loop has a derivative only
            if it is given, and then keeps that many values in memory.
    """
    is_count = isinstance(max_iterations, numbers.Integral) and not isinstance(max_iterations, bool)
    limit = int(unwrap(max_iterations)) if is_count else None
    if max_iterations is not None and (limit is None or not 0 <= limit < 2**63):
        recording.refuse(
            "while_loop", f"max_iterations must be a whole number from 0, not {max_iterations!r}"
        )
    start = _tensors("while_loop", init, "init")

    def goes_on(value: Any) -> Tensor:
        return _predicate("while_loop", cond_fn(trees.mapped(_own, value)), "cond_fn's result")

    def step(value: Any) -> Any:
        following = _tensors("while_loop", body_fn(value), "body_fn's result")
        return _like("while_loop", following, start, ("body_fn's result", "init"))

    if limit == 0 or not recording.is_active():
        value, done = trees.mapped(_own, start), 0
        while done != limit and goes_on(value):
            value, done = step(value), done + 1
        return value

    def traced(function: Callable[[Any], Any], values: Sequence[ir.Value]) -> list[ir.Value]:
        with _inside():
            return _values(function(trees.rebuilt(start, map(Tensor, values))))

    with _place("while_loop"):
        ends = control_flow.while_loop(
            lambda values: traced(goes_on, values)[0],
            lambda values: traced(step, values),
            _values(start),
            limit,
        )
    return trees.rebuilt(start, map(Tensor, ends))


def _place(name: str) -> ir.Location:
    with recording.operation(name):
        return ir.Location.current


@contextlib.contextmanager
def _inside() -> Iterator[None]:
    """A write to an older tensor would take effect whether or not this code runs."""
    trace = recording.current()
    outer, trace.region = trace.region, object()
    try:
        yield
    finally:
        trace.region = outer


def _own(item: Any) -> Tensor:
    return asarray(item).copy()


def _values(tree: Any) -> list[ir.Value]:
    return list(map(unwrap, trees.leaves(tree)))


def _tensors(name: str, tree: Any, what: str) -> Any:
    for leaf in trees.leaves(tree):
        if not isinstance(leaf, (*_ARRAYS, *_NUMBERS)):
            recording.refuse(
                name,
                f"{what} holds a {type(leaf).__name__}; it must be tensors and numbers, "
                "in tuples, lists and dicts",
            )
    return trees.mapped(_own, tree)


def _predicate(name: str, given: Any, what: str) -> Tensor:
    if not isinstance(given, (*_ARRAYS, *_NUMBERS)):
        recording.refuse(name, f"{what} must be one bool, but is a {type(given).__name__}")
    tensor = asarray(given)
    if tensor.dtype != BOOL:
        recording.refuse(
            name, f"{what} must be a bool, but is {tensor.dtype}; compare it, as in x != 0"
        )
    if any(extent != 1 for extent in tensor._shape):
        recording.refuse(
            name,
            f"{what} must be one bool, but is {_describe(tensor)}; reduce it with any() or all(), "
            "or choose for each element with oarlock.where",
        )
    return tensor.reshape(())


def _like(name: str, given: Any, model: Any, names: tuple[str, str], path: str = "") -> Any:
    """`given`, with the containers and the order of keys of `model`."""
    ours, theirs = _describe(given), _describe(model)
    if ours != theirs:
        remedy = "nest them alike"
        if isinstance(given, Tensor) and isinstance(model, Tensor):
            has_shape = given._shape == model._shape
            remedy = "convert one with astype" if has_shape else "pad or broadcast one of them"
        place = f"at {path}, " * bool(path)
        recording.refuse(name, f"{place}{names[0]} is {ours}, but {names[1]} is {theirs}; {remedy}")
    if not isinstance(model, Mapping | tuple | list):
        return given
    keys = list(model) if isinstance(model, Mapping) else range(len(model))
    items = [_like(name, given[key], model[key], names, f"{path}[{key!r}]") for key in keys]
    return trees.rebuilt(model, trees.leaves(items))


def _describe(item: Any) -> str:
    if isinstance(item, Tensor):
        return f"{item.dtype} {sizes.format_shape(item._shape)}"
    if isinstance(item, Mapping):
        return f"a dict of {', '.join(sorted(map(repr, item))) or 'nothing'}"
    return "None" if item is None else f"a sequence of {len(item)}"
