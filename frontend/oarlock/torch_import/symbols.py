"""PyTorch's symbolic numbers, which are SymPy expressions, as sizes and run-time scalars."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import sympy
import torch
from mlir import ir

from oarlock.op_builders import arithmetic, scope, transcendental, views
from oarlock.op_builders.promotion import Computed, Operand, Scalar, convert
from oarlock_dialects import sizes
from oarlock_dialects.dtypes import BOOL, F64, I64
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class DataDependentError(CompileError):
    def __init__(self) -> None:
        super().__init__(
            "gives a size that depends on the data; keep sizes fixed, for instance with torch.where"
        )


# By the name of SymPy's or PyTorch's function. Each folds over any number of arguments.
_SIZE_FUNCTIONS: Mapping[str, Callable[[Size, Size], Size]] = {
    "Add": lambda left, right: left + right,
    "Mul": lambda left, right: left * right,
    "Min": scope.smaller,
    "Max": scope.larger,
    "FloorDiv": scope.quotient,
    "CleanDiv": scope.quotient,
    "Mod": scope.modulo,
    "PythonMod": scope.modulo,
}
_BINARY_FUNCTIONS: Mapping[str, arithmetic.Binary] = {
    "Add": arithmetic.add,
    "Mul": arithmetic.mul,
    "Min": arithmetic.minimum,
    "Max": arithmetic.maximum,
    "FloorDiv": arithmetic.floor_divide,
    "Mod": arithmetic.remainder,
    "PythonMod": arithmetic.remainder,
    "IntTrueDiv": arithmetic.div,
    "FloatTrueDiv": arithmetic.div,
    "Pow": arithmetic.power,
    "FloatPow": arithmetic.power,
    "PowByNatural": arithmetic.power,
    "Equality": arithmetic.eq,
    "Unequality": arithmetic.ne,
    "StrictLessThan": arithmetic.lt,
    "LessThan": arithmetic.le,
    "StrictGreaterThan": arithmetic.gt,
    "GreaterThan": arithmetic.ge,
    "And": arithmetic.logical_and,
    "Or": arithmetic.logical_or,
}
_UNARY_FUNCTIONS: Mapping[str, Callable[[ir.Value], ir.Value]] = {
    "ToFloat": lambda value: value,
    "Not": arithmetic.logical_not,
    "Abs": arithmetic.absolute,
    "FloorToInt": arithmetic.floor,
    "CeilToInt": arithmetic.ceil,
    "TruncToInt": arithmetic.trunc,
    "TruncToFloat": arithmetic.trunc,
    "RoundToInt": arithmetic.round_even,
    **{
        f"OpaqueUnaryFn_{name}": getattr(transcendental, name)
        for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "tanh")
    },
}


def expression(number: Any) -> sympy.Basic:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def _only_rules_out_one(condition: sympy.Basic) -> bool:
    is_inequality = isinstance(condition, sympy.Ne) and condition.rhs == 1
    return is_inequality and "Mod" not in str(condition)


class Symbols:
    """The symbols of one graph, and the dimensions that they stand for."""

    def __init__(self, dimensions: Mapping[sympy.Symbol, str]) -> None:
        self._dimensions = dimensions
        # The symbols for numbers that were read from tensors. They cannot be sizes.
        self._data: dict[sympy.Symbol, ir.Value] = {}
        self._sizes: dict[sympy.Basic, Size] = {}
        self._agreed: set[tuple[Size, Size]] = set()

    def shape(self, tensor: torch.Tensor) -> list[Size]:
        return [self.size(size) for size in tensor.shape]

    def size(self, number: int | torch.SymInt) -> Size:
        return number if isinstance(number, int) else self._size(self._known(number))

    def scalar(self, number: Any) -> Scalar:
        """A size if it can be one, or else a number that the program computes."""
        if not isinstance(number, SYMBOLIC):
            return number  # type: ignore[no-any-return]
        formula = expression(number)
        if formula in self._data:
            return Computed(self._data[formula])
        if not formula.free_symbols <= self._dimensions.keys() | self._data.keys():
            raise DataDependentError
        if isinstance(number, torch.SymInt):
            try:
                return self.size(number)
            except CompileError:
                return Computed(convert(self._compute(formula), I64))
        is_bool = isinstance(number, torch.SymBool)
        if not formula.free_symbols:
            return bool(formula) if is_bool else float(formula)
        return Computed(convert(self._compute(formula), BOOL if is_bool else F64))

    def read(self, number: Any, tensor: ir.Value) -> Scalar:
        """`tensor.item()`, which PyTorch traced as `number`."""
        symbols = expression(number).free_symbols - self._dimensions.keys()
        kind = F64 if isinstance(number, torch.SymFloat) else I64
        self._data.update(dict.fromkeys(symbols, convert(views.reshape(tensor, []), kind)))
        return self.scalar(number)

    def depends_on_data(self, number: Any) -> bool:
        return not expression(number).free_symbols <= self._dimensions.keys()

    def require(self, condition: Any, problem: str) -> None:
        """Refuses a condition on sizes that fails somewhere in their ranges."""
        formula = self._known(condition)
        if scope.builder().ranges.slacks and _only_rules_out_one(formula):
            # With slacks, PyTorch's guards arrive as assertions. See guards.py for this kind.
            return
        names = [self._dimensions[symbol] for symbol in formula.free_symbols]
        scope.require(names, lambda values: bool(self._evaluate(formula, values)), problem)

    def require_shape(self, shape: sizes.Shape, tensor: torch.Tensor) -> None:
        """The rest of the graph relies on PyTorch's sizes, which assume dimensions above 1."""
        traced = self.shape(tensor)
        problem = "the result is {}, but was traced as {}"
        if len(shape) != len(traced):
            raise CompileError(problem.format(*map(sizes.format_shape, (shape, traced))))
        for pair in zip(shape, traced, strict=True):
            if pair[0] != pair[1] and pair not in self._agreed:
                scope.require_equal(
                    *pair, problem.format(*map(sizes.format_shape, (shape, traced)))
                )
                self._agreed.add(pair)

    def _known(self, number: Any) -> sympy.Basic:
        formula = expression(number)
        if formula not in self._sizes and self.depends_on_data(number):
            raise DataDependentError
        return formula

    def _evaluate(self, formula: sympy.Basic, values: Mapping[str, int]) -> Any:
        given = {symbol: sympy.Integer(values[name]) for symbol, name in self._dimensions.items()}
        try:
            return formula.xreplace(given)
        except ZeroDivisionError:
            return False

    def _size(self, formula: sympy.Basic) -> Size:
        if formula not in self._sizes:
            self._sizes[formula] = self._translate(formula)
        return self._sizes[formula]

    def _translate(self, formula: sympy.Basic) -> Size:
        function = type(formula).__name__
        if formula.is_Integer:
            return int(formula)
        if formula.is_Symbol:
            return sizes.dimension(self._dimensions[formula])
        if function in _SIZE_FUNCTIONS:
            return functools.reduce(_SIZE_FUNCTIONS[function], map(self._size, formula.args))
        if function in ("Pow", "PowByNatural") and formula.args[1] in range(8):
            return sizes.product([self._size(formula.args[0])] * int(formula.args[1]))
        if function in ("FloorToInt", "TruncToInt", "CeilToInt"):
            return self._rounded(formula, up=function == "CeilToInt")
        raise CompileError(f"{formula} cannot be a size")

    def _rounded(self, formula: sympy.Basic, up: bool) -> Size:
        """A rounded float such as `int(1.5 * n)`, if integer arithmetic always gives the same."""
        numerator, denominator = self._fraction(formula.args[0])
        size = scope.quotient(numerator + (denominator - 1) * up, denominator)
        scope.require(
            sizes.names(size),
            lambda values: self._evaluate(formula, values) == sizes.evaluate(size, values),
            f"floating-point rounding makes {formula} differ from {size}",
        )
        return size

    def _fraction(self, formula: sympy.Basic) -> tuple[Size, Size]:
        function = type(formula).__name__
        if formula.is_Number and math.isfinite(formula):
            return Fraction(float(formula)).limit_denominator().as_integer_ratio()
        if function not in ("ToFloat", "Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self._size(formula), 1
        (top, bottom), *others = map(self._fraction, formula.args)
        for over, under in others:
            if function == "Add":
                top, bottom = top * under + over * bottom, bottom * under
            elif function == "Mul":
                top, bottom = top * over, bottom * under
            else:
                top, bottom = top * under, bottom * over
        return top, bottom

    def _compute(self, formula: sympy.Basic) -> ir.Value:
        """In f64, as Python computes."""
        function = type(formula).__name__
        if formula in self._data:
            return convert(self._data[formula], F64)
        if formula.is_Number or formula.is_Symbol:
            leaf: Operand = float(formula) if formula.is_Number else self._size(formula)
            return convert(leaf, F64)
        if function == "Piecewise" and len(formula.args) == 2:
            (chosen, condition), (other, _) = (branch.args for branch in formula.args)
            return arithmetic.where(*map(self._compute, (condition, chosen, other)))
        operands = [self._compute(argument) for argument in formula.args]
        if function in _BINARY_FUNCTIONS:
            return functools.reduce(_BINARY_FUNCTIONS[function], operands)
        if function in _UNARY_FUNCTIONS:
            return _UNARY_FUNCTIONS[function](*operands)
        raise CompileError(f"the function {function} of a dynamic size is not supported")
