"""`oarlock.quantize` and `oarlock.dequantize`, in a traced function or at once on arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from mlir import ir

from oarlock.functions.derivatives import stop_gradient
from oarlock.op_builders import scope
from oarlock.tensors import recording
from oarlock.tensors.tensor import Tensor, apply, apply_all
from oarlock_compiler.features.recipes import SCHEMES
from oarlock_dialects import dtypes, ops, sizes, tensors
from oarlock_dialects.dtypes import F32, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formats import Format, block_counts
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.operations import producer
from oarlock_dialects.ops.quantizing import Scaled, straight_through
from oarlock_dialects.sizes import Shape
from oarlock_runtime import Error

_Builder = Callable[..., list[ir.Value]]


def quantize(x: Any, recipe: str) -> tuple[Any, ...]:
    """`(codes, scales)` along the last axis, and for NVFP4 `(codes, scales, tensor_scale)`.

    A `-weights` name gives its recipe's format for weights, and any other that for activations.
    Outside a traced function, a NumPy array gives NumPy arrays.
    """
    results = _apply("quantize", _quantize, recipe, {"x": x})
    if isinstance(x, Tensor) and not recording.is_active() and x._read().is_differentiated:
        results[0]._read().quantized_from = x._read()
    return results


def dequantize(codes: Any, scales: Any, tensor_scale: Any = None, *, recipe: str) -> Any:
    """The float32 values that the results of `quantize` stand for.

    Its gradient passes straight through to the tensor that `quantize` made the codes from.
    """
    operands = {"codes": codes, "scales": scales}
    if tensor_scale is not None:
        operands["tensor_scale"] = tensor_scale
    (values,) = _apply("dequantize", _dequantize, recipe, operands)
    is_eager = isinstance(codes, Tensor) and not recording.is_active()
    if is_eager and (source := codes._read().quantized_from):
        return apply("dequantize", straight_through, stop_gradient(values), Tensor(source))
    return values


def _format(recipe: object) -> Format:
    if not isinstance(recipe, str) or recipe not in SCHEMES:
        raise CompileError(f"unknown recipe {recipe!r:.80}; choose from {', '.join(SCHEMES)}")
    return SCHEMES[recipe].activations or SCHEMES[recipe].weights


def _quantize(recipe: str, x: ir.Value) -> list[ir.Value]:
    form = _format(recipe)
    if not dtypes.is_float(tensors.dtype(x)):
        raise CompileError(f"x must hold floats, not {tensors.dtype(x)}")
    _require_an_axis("x", x)
    scaled = ops.quantize_as(x, form)
    parts = (scaled.codes, scaled.scales, scaled.tensor_scale)
    return [part for part in parts if part is not None]


def _dequantize(
    recipe: str, codes: ir.Value, scales: ir.Value, tensor_scale: ir.Value | None = None
) -> list[ir.Value]:
    form = _format(recipe)
    _require_an_axis("codes", codes)
    shape, block = tensors.shape(codes), form.block_for(tensors.rank(codes))
    _require(f"the codes of {recipe}", codes, form.element, shape)
    subject = f"the scales of {recipe} for codes of shape {sizes.format_shape(shape)}"
    _require(subject, scales, form.scale, block_counts(shape, block))
    if form.has_tensor_scale != (tensor_scale is not None):
        verb = "needs a" if form.has_tensor_scale else "has no"
        raise CompileError(f"{recipe} {verb} tensor_scale")
    if tensor_scale is not None:
        _require(f"the tensor_scale of {recipe}", tensor_scale, F32, ())
    values, origin = (
        Scaled(codes, scales, block, tensor_scale).wide(),
        producer(codes, "oar.quantize"),
    )
    return [straight_through(values, origin.operands[0]) if origin else values]


def _require_an_axis(name: str, value: ir.Value) -> None:
    if tensors.rank(value) == 0:
        raise CompileError(f"{name} must have an axis, along which the blocks lie")


def _require(subject: str, value: ir.Value, dtype: DType, shape: Shape) -> None:
    if tensors.dtype(value) != dtype:
        raise CompileError(f"{subject} must be {dtype}, not {tensors.dtype(value)}")
    if tensors.shape(value) != shape:
        wanted, given = map(sizes.format_shape, (shape, tensors.shape(value)))
        raise CompileError(f"{subject} must have the shape {wanted}, not {given}")


def _apply(name: str, build: _Builder, recipe: str, operands: Mapping[str, Any]) -> tuple[Any, ...]:
    given = {key: np.asarray(x) if isinstance(x, np.generic) else x for key, x in operands.items()}
    if recording.is_active() or any(isinstance(x, Tensor) for x in given.values()):
        with recording.operation(name):
            _require_kinds(given, Tensor | np.ndarray, "a tensor or a NumPy array")
        return tuple(apply_all(name, build, recipe, *given.values(), tensor_count=0))
    try:
        _require_kinds(given, np.ndarray, "a NumPy array or a tensor")
        with scope.building() as builder:
            inputs = [builder.input(key, x.shape, x.dtype) for key, x in given.items()]
            results = build(recipe, *inputs)
            program = builder.finish({str(number): value for number, value in enumerate(results)})
        return tuple(np.asarray(x, order="C") for x in Interpreter(program)(*given.values()))
    except CompileError as error:
        raise Error(f"{name}: {error}") from None


def _require_kinds(operands: Mapping[str, Any], kinds: Any, description: str) -> None:
    for name, operand in operands.items():
        if not isinstance(operand, kinds):
            raise CompileError(f"{name} must be {description}, not a {type(operand).__name__}")
