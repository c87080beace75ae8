"""The conditions on input sizes under which PyTorch traced the graph.

They are kept as Python source, also in a saved program. They are interpreted, never executed.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlir import ir
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument

from oarlock.op_builders import scope
from oarlock.torch_import import call_structure
from oarlock_dialects import sizes, tensors
from oarlock_dialects.sizes import Size

_OPERATORS: Mapping[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: lambda *operands: all(operands),
    ast.Or: lambda *operands: any(operands),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (min, max, abs, round, float)},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    "torch.sym_float": float,
    "torch.sym_min": min,
    "torch.sym_max": max,
    "torch._sym_sqrt": math.sqrt,
}

# A guard's value, from the values of the dimensions.
Formula = Callable[[Mapping[str, int]], Any]


def require_all(exported: ExportedProgram, inputs: Sequence[ir.Value]) -> None:
    """Refuses a guard that fails in range. `inputs` are the tensors, in the order of the export."""
    remaining = iter(inputs)
    specs = (s for s in exported.graph_signature.input_specs if s.kind == InputKind.USER_INPUT)
    leaves = [next(remaining) if isinstance(s.arg, TensorArgument) else None for s in specs]
    arguments: dict[str, Any] = {}
    for parameter in call_structure.parameters(exported, leaves):
        arguments[parameter.name] = parameter.value
        # The elements of `*xs` are named xs_0, xs_1, but guards call them L['xs'][0].
        group, _, number = parameter.name.rpartition("_")
        if number.isdigit() and isinstance(arguments.setdefault(group, {}), dict):
            arguments[group][int(number)] = parameter.value
    for guard in exported._guards_code:
        if guard.endswith(" != 1") and "%" not in guard:
            # PyTorch assumes this of every size, for its own reasons, such as contiguity.
            continue
        reader = _Reader(arguments)
        try:
            holds = reader.read(ast.parse(guard, mode="eval").body)
        except (LookupError, SyntaxError, TypeError):
            # It is about strides or offsets, which the graph's meaning does not depend on.
            continue
        readable = guard.replace("L['", "").replace("']", "")
        problem = f"the model was traced assuming {readable}, which fails"
        scope.require(
            reader.names, functools.partial(_holds_above_one, holds, reader.names), problem
        )


def _holds_above_one(holds: Formula, names: set[str], values: Mapping[str, int]) -> bool:
    """Dimensions of 0 and 1 are never traced, so the guards say nothing of them."""
    try:
        return any(values[name] < 2 for name in names) or bool(holds(values))
    except (ArithmeticError, ValueError):
        return False


class _Reader:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self.names: set[str] = set()

    def read(self, node: ast.AST) -> Formula:
        match node:
            case ast.Constant(int() | float() as number):
                return lambda _: number
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                size: Size = tensors.shape(self._tensor(tensor))[axis]
                self.names |= sizes.names(size)
                return functools.partial(sizes.evaluate, size)
            case ast.UnaryOp(op, operand):
                return self._call(_OPERATORS[type(op)], [operand])
            case ast.BinOp(left, op, right):
                return self._call(_OPERATORS[type(op)], [left, right])
            case ast.BoolOp(op, operands):
                return self._call(_OPERATORS[type(op)], operands)
            case ast.Compare(left, comparisons, rights):
                pairs = zip(comparisons, itertools.pairwise([left, *rights]), strict=True)
                links = [self._call(_OPERATORS[type(test)], pair) for test, pair in pairs]
                return lambda values: all(link(values) for link in links)
            case ast.Call(function, operands):
                return self._call(_FUNCTIONS[ast.unparse(function)], operands)
        raise LookupError(ast.unparse(node))

    def _call(self, function: Callable[..., Any], operands: Sequence[ast.AST]) -> Formula:
        formulas = [self.read(operand) for operand in operands]
        return lambda values: function(*(formula(values) for formula in formulas))

    def _tensor(self, node: ast.AST) -> ir.Value:
        found = self._argument(node)
        if not isinstance(found, ir.Value):
            raise LookupError(ast.unparse(node))
        return found

    def _argument(self, node: ast.AST) -> Any:
        match node:
            case ast.Name("L"):
                return self._arguments
            case ast.Subscript(container, ast.Constant(key)) | ast.Attribute(container, key):
                return self._argument(container)[key]
        raise LookupError(ast.unparse(node))
