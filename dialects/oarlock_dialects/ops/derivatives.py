"""The ops that ask for a derivative. `differentiation` replaces them."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock_dialects.operations import build
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.tensors import dtype, shape


def variable(value: ir.Value, number: int) -> ir.Value:
    return build("variable", [value], shape(value), dtype(value), number=number)


def stop_gradient(value: ir.Value) -> ir.Value:
    return build("stop_gradient", [value], shape(value), dtype(value))


def gradient(outputs: Sequence[ir.Value], cotangents: Sequence[ir.Value], by: ir.Value) -> ir.Value:
    return build("gradient", [by, *outputs, *cotangents], shape(by), dtype(by))


define("variable", Rules(Kind.DERIVATIVE, lambda op, x, _: x[0], gradient=lambda op, dy, _: dy))
define("stop_gradient", Rules(Kind.DERIVATIVE, lambda op, x, _: x[0], gradient=lambda *_: None))
define("gradient", Rules(Kind.DERIVATIVE))
