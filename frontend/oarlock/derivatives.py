"""Derivatives of functions of Oarlock tensors. Each may be differentiated again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from oarlock import recording
from oarlock.functional.promotion import convert
from oarlock.tensor import Tensor, TensorLike, apply, unwrap
from oarlock_dialects import dtypes, ops, sizes, tensors
from oarlock_dialects.errors import CompileError

Argnums = int | Sequence[int]


def stop_gradient(x: TensorLike) -> Tensor:
    """`x`, as a constant to every derivative."""

    def build(value: ir.Value) -> ir.Value:
        return ops.stop_gradient(value) if dtypes.is_float(tensors.dtype(value)) else value

    return apply("stop_gradient", build, x)


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and a function from its cotangents to a tuple of the arguments'.

    Arguments and results are float tensors, nested in tuples, lists and dicts. With `has_aux`,
    `function` returns a pair, whose second part is not differentiated and comes third.
    """
    with recording.operation("vjp"):
        variables = _variables(primals, "an argument")
        inputs = _rebuilt(primals, map(Tensor, variables))
    result = function(*inputs)
    with recording.operation("vjp"):
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise CompileError("with has_aux, the function must return a pair")
        result, *auxiliary = result if has_aux else [result]
        outputs = _floats(result, "a result")

    def pull_back(cotangents: Any) -> Any:
        with recording.operation("vjp"):
            seeds = _matching(cotangents, result, "cotangent", "result")
            found = (ops.gradient(outputs, seeds, variable) for variable in variables)
            return _rebuilt(primals, map(Tensor, found))

    return result, pull_back, *auxiliary


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The result, and its derivative along `tangents`, which are nested as `primals` are."""
    with recording.operation("jvp"):
        if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
            raise CompileError(
                "primals and tangents must be tuples, with an entry for each argument"
            )
        directions = _matching(tuple(tangents), tuple(primals), "tangent", "argument")
    result, pull_back = vjp(function, *primals)
    # Pulling back is linear, so its own derivative, at any point, pushes forward.
    with recording.operation("jvp"):
        zeros = (Tensor(ops.full_like(value, 0)) for value in _floats(result, "a result"))
        origin = _rebuilt(result, zeros)
    push_forward = vjp(pull_back, origin)[1]
    return result, push_forward(_rebuilt(tuple(primals), map(Tensor, directions)))[0]


def value_and_grad(
    function: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives a scalar function's value, and its gradient by some arguments.

    The gradient is nested as the argument is, and is a tuple of those if `argnums` is a sequence.
    With `has_aux`, `function` returns a pair, which is then the value.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if len(set(positions)) < len(positions) or not all(0 <= n < len(args) for n in positions):
            problem = (
                f"argnums is {argnums}, but must name some of {len(args)} positional arguments"
            )
            recording.refuse("grad", problem)

        def of_the_chosen(*chosen: Any) -> Any:
            replaced = dict(zip(positions, chosen, strict=True))
            return function(*(replaced.get(n, arg) for n, arg in enumerate(args)), **kwargs)

        loss, pull_back, *auxiliary = vjp(
            of_the_chosen, *(args[n] for n in positions), has_aux=has_aux
        )
        if not isinstance(loss, Tensor) or loss.shape:
            kind = (
                f"has the shape {list(loss.shape)}"
                if isinstance(loss, Tensor)
                else f"is a {type(loss).__name__}"
            )
            recording.refuse(
                "grad", f"the loss must be a scalar, but {kind}; take its mean, or use vjp"
            )
        gradients = pull_back(1)
        value = (loss, *auxiliary) if has_aux else loss
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(
    function: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, without the value. With `has_aux`, a pair of gradient and extra."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return differentiated


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping | tuple | list):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _leaves(item)
    elif tree is not None:
        yield tree


def _rebuilt(tree: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, Mapping):
        return {key: _rebuilt(item, leaves) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_rebuilt(item, leaves) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return None if tree is None else next(leaves)


def _floats(tree: Any, what: str) -> list[ir.Value]:
    values = []
    for leaf in _leaves(tree):
        value = unwrap(np.asarray(leaf) if isinstance(leaf, np.generic) else leaf)
        if not isinstance(value, ir.Value) or not dtypes.is_float(tensors.dtype(value)):
            kind = tensors.dtype(value) if isinstance(value, ir.Value) else type(leaf).__name__
            raise CompileError(f"only float tensors have derivatives, but {what} is of {kind}")
        values.append(value)
    return values


def _variables(tree: Any, what: str) -> list[ir.Value]:
    numbers = recording.current().variable_numbers
    return [ops.variable(value, next(numbers)) for value in _floats(tree, what)]


def _matching(given: Any, like: Any, noun: str, other: str) -> list[ir.Value]:
    """The leaves of `given`, in the order and the types of those of `like`."""
    if like is None:
        return []
    if isinstance(like, Mapping | tuple | list):
        keys = [
            list(x)
            if isinstance(x, Mapping)
            else range(len(x))
            if isinstance(x, tuple | list)
            else None
            for x in (like, given)
        ]
        if keys[0] is None or keys[1] is None or set(keys[0]) != set(keys[1]):
            raise CompileError(f"the {noun}s must be nested as the {other}s are")
        return [x for key in keys[0] for x in _matching(given[key], like[key], noun, other)]
    if given is None or isinstance(given, Mapping | tuple | list):
        raise CompileError(f"the {noun}s must be nested as the {other}s are")
    value, (wanted,) = unwrap(given), _floats(like, f"an {other}")
    shape, dtype = tensors.describe_type(wanted.type)
    if isinstance(value, ir.Value) and tensors.shape(value) != shape:
        raise CompileError(
            f"a {noun} has the shape {sizes.format_shape(tensors.shape(value))}, "
            f"but its {other} has {sizes.format_shape(shape)}"
        )
    return [convert(value, dtype, shape)]
