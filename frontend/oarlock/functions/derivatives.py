"""Derivatives of functions of Oarlock tensors. Each may be differentiated again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from oarlock.functions.creation import asarray, full, zeros_like
from oarlock.tensors import recording, trees
from oarlock.tensors.backward_sweep import sweep
from oarlock.tensors.eager import Held, Tape
from oarlock.tensors.tensor import Tensor, TensorLike, apply, identity
from oarlock_dialects import dtypes, ops, sizes, tensors

Argnums = int | Sequence[int]
# From the cotangents of a function's outputs, those of its variables.
_Sweep = Callable[[list[Tensor]], list[Tensor]]


def _stopped(value: ir.Value) -> ir.Value:
    return ops.stop_gradient(value) if dtypes.is_inexact(tensors.dtype(value)) else value


def stop_gradient(x: TensorLike) -> Tensor:
    """`x`, as a constant to every derivative."""
    result = apply("stop_gradient", _stopped, x)
    return result if recording.is_active() else Tensor(Held(result._read().data))


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and a function from its cotangents to a tuple of the arguments'.

    Arguments and results are float tensors, nested in tuples, lists and dicts. With `has_aux`,
    `function` returns a pair, whose second part is not differentiated and comes third.
    """
    result: Any = None
    auxiliary: list[Any] = []

    def flat(inputs: list[Tensor]) -> list[Tensor]:
        nonlocal result, auxiliary
        given = function(*trees.rebuilt(primals, iter(inputs)))
        if has_aux and not (isinstance(given, tuple | list) and len(given) == 2):
            recording.refuse("vjp", "with has_aux, the function must return a pair")
        given, *auxiliary = given if has_aux else [given]
        outputs = _floats(given, "a result")
        result = trees.rebuilt(given, iter(outputs))
        return outputs

    backward = (_traced if recording.is_active() else _taped)(flat, _floats(primals, "an argument"))

    def pull_back(cotangents: Any) -> Any:
        seeds = _matching(cotangents, result, "cotangent", "result")
        return trees.rebuilt(primals, iter(backward(seeds)))

    return result, pull_back, *auxiliary


def _traced(function: Callable[[list[Tensor]], list[Tensor]], primals: list[Tensor]) -> _Sweep:
    numbers = recording.current().variable_numbers
    variables = [apply("vjp", ops.variable, primal, next(numbers)) for primal in primals]
    # The function may write to its arguments, and its caller to the results.
    outputs = [output.copy() for output in function([x.copy() for x in variables])]
    return lambda seeds: [
        apply("vjp", ops.gradient, outputs, seeds, variable, tensor_count=0)
        for variable in variables
    ]


def _taped(function: Callable[[list[Tensor]], list[Tensor]], primals: list[Tensor]) -> _Sweep:
    tape = Tape()
    variables = [apply("vjp", identity, primal)._read() for primal in primals]
    for variable in variables:
        variable.tapes = (*variable.tapes, tape)
    with tape.running() as entries:
        results = function(list(map(Tensor, variables)))
        outputs = [apply("vjp", identity, result)._read() for result in results]

    def backward(seeds: list[Tensor]) -> list[Tensor]:
        found = sweep(tape, entries, list(zip(outputs, seeds, strict=True)))
        return [found[x].copy() if x in found else zeros_like(Tensor(x)) for x in variables]

    return backward


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The result, and its derivative along `tangents`, which are nested as `primals` are."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        recording.refuse(
            "jvp", "primals and tangents must be tuples, with an entry for each argument"
        )
    primals = tuple(primals)
    directions = _matching(tuple(tangents), primals, "tangent", "argument")
    result, pull_back = vjp(function, *primals)
    # Pulling back is linear, so its own derivative, at any point, pushes forward.
    push_forward = vjp(pull_back, trees.mapped(zeros_like, result))[1]
    return result, push_forward(trees.rebuilt(primals, iter(directions)))[0]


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
        if dtypes.is_complex(loss.dtype):
            recording.refuse("grad", f"the loss must be a real scalar, but is {loss.dtype}")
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


def _floats(tree: Any, what: str) -> list[Tensor]:
    found = []
    for leaf in trees.leaves(tree):
        tensor = asarray(leaf) if isinstance(leaf, np.ndarray | np.generic | float) else leaf
        if not isinstance(tensor, Tensor) or not dtypes.is_inexact(tensor.dtype):
            kind = tensor.dtype if isinstance(tensor, Tensor) else leaf.__class__.__name__
            recording.refuse("vjp", f"only float tensors have derivatives, but {what} is of {kind}")
        found.append(tensor)
    return found


def _matching(given: Any, like: Any, noun: str, other: str) -> list[Tensor]:
    """The leaves of `given`, in the order and the types of those of `like`."""
    if like is None:
        return []
    keys, given_keys = _keys(like), _keys(given)
    if (
        given is None
        or (keys is None) != (given_keys is None)
        or {*(keys or ())} != {*(given_keys or ())}
    ):
        recording.refuse("vjp", f"the {noun}s must be nested as the {other}s are")
    if keys is not None:
        return [x for key in keys for x in _matching(given[key], like[key], noun, other)]
    (wanted,) = _floats(like, f"an {other}")
    shape = given._shape if isinstance(given, Tensor) else getattr(given, "shape", None)
    if isinstance(given, Tensor | np.ndarray) and shape != wanted._shape:
        recording.refuse(
            "vjp",
            f"a {noun} has the shape {sizes.format_shape(shape or ())}, "
            f"but its {other} has {sizes.format_shape(wanted._shape)}",
        )
    return [full(wanted.shape, given, wanted.dtype)]


def _keys(tree: Any) -> Sequence[Any] | None:
    if isinstance(tree, Mapping):
        return list(tree)
    return range(len(tree)) if isinstance(tree, tuple | list) else None
