"""Asks a kernel's declaration about one place where it may be called."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mlir import ir

from oarlock_compiler.custom.call import MOST_BLOCKS, NULL, bounds_of
from oarlock_compiler.custom.kernel import Kernel
from oarlock_compiler.custom.prototype import Parameter
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.dtypes import DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.custom import inputs_of, result_types
from oarlock_dialects.sizes import Shape, Size, Symbolic, format_shape

_MOST_THREADS = 1024


@dataclass(frozen=True)
class Buffer:
    """A tensor in row-major memory. A dynamic size has `+`, `-`, `*`, `//` and `%`."""

    shape: Shape
    dtype: DType
    _number: int = field(repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"


class Site:
    def __init__(
        self,
        kernel: Kernel,
        inputs: Sequence[ir.Type],
        results: Sequence[ir.Type],
        named: Mapping[str, Any],
    ) -> None:
        self._kernel, self._named = kernel, named
        types = map(tensors.describe_type, (*inputs, *results))
        buffers = [Buffer(*kind, number) for number, kind in enumerate(types)]
        self.inputs, self.results = buffers[: len(inputs)], buffers[len(inputs) :]
        self._positional: list[Any] = buffers

    @staticmethod
    def of(kernel: Kernel, op: ir.Operation) -> Site:
        """At an `oar.custom`."""
        inputs = [value.type for value in inputs_of(op)]
        site = Site(kernel, inputs, result_types(op), attribute(op, "replaced", {}))
        if (text := attribute(op, "settings")) is not None:
            tables = {"tensor": site.inputs, "size": attribute(op, "sizes", ())}
            try:
                given, named = json.loads(text, object_hook=lambda item: _look_up(item, tables))
                site._positional, site._named = [*given, *site.results], dict(named)
            except (ValueError, LookupError, TypeError):
                raise CompileError(f"{operations.where(op)} has damaged settings") from None
        return site

    def __str__(self) -> str:
        return " -> ".join(", ".join(map(str, side)) for side in (self.inputs, self.results))

    def objection(self) -> str | None:
        """Why the kernel does not take these tensors, or None if it does."""
        if self._kernel.when is not None and not self._ask("when", self._kernel.when):
            return f"its condition is false for {self}"
        for parameter, value in self._arguments():
            is_tensor = parameter.is_pointer and isinstance(value, Buffer)
            if is_tensor and not parameter.points_to(value.dtype):
                return f"its parameter {parameter.label} is {parameter.spelling}, but gets {value}"
        return None

    def attributes(self) -> dict[str, object]:
        """Those that say how an `oar.custom` passes its arguments and is launched."""
        arguments = self._arguments()
        values = [self._value(*pair) for pair in arguments]
        passed = [value for _, value in arguments if isinstance(value, Buffer)]
        if missing := [result for result in self.results if result not in passed]:
            raise self._error(f"its arguments leave out the result {missing[0]}")
        if self._kernel.cuda is None:
            return {"values": values}
        blocks, threads = self._geometry("blocks"), self._geometry("threads")
        static = [size for size in threads if isinstance(size, int)]
        if len(static) < len(threads) or not 1 <= math.prod(static) <= _MOST_THREADS:
            raise self._error(
                f"a block needs static sizes and 1 to {_MOST_THREADS} threads, "
                f"not {format_shape(threads)}"
            )
        if isinstance(count := sizes.product(blocks), int) and count > MOST_BLOCKS:
            raise self._error(f"a grid has at most {MOST_BLOCKS} blocks, not {count}")
        return {"values": values, "blocks": tensors.sizes_attribute(blocks), "threads": threads}

    def _arguments(self) -> list[tuple[Parameter, Any]]:
        given, wanted = (
            self._ask("arguments", self._kernel.arguments),
            self._kernel._prototype.parameters,
        )
        if not isinstance(given, list | tuple) or len(given) != len(wanted):
            got = len(given) if isinstance(given, list | tuple) else f"{given!r:.80}"
            raise self._error(f"arguments must give a list of {len(wanted)} values, not {got}")
        return list(zip(wanted, map(_plain, given), strict=True))

    def _value(self, parameter: Parameter, value: Any) -> object:
        problem = f"its parameter {parameter.label} is {parameter.spelling}"
        if parameter.is_pointer and value is None:
            return NULL
        if parameter.is_pointer and isinstance(value, Buffer):
            if parameter.is_const == (value in self.results):
                rule = "a result is written" if parameter.is_const else "an operand must be const"
                raise self._error(f"{problem}, but {rule}")
            return value._number
        if not parameter.is_pointer and isinstance(value, Symbolic):
            return tensors.sizes_attribute([value])
        if not parameter.is_pointer and isinstance(value, int | float):
            if parameter.dtype.kind == "f":
                return float(value)
            least, most = bounds_of(parameter)
            if isinstance(value, int) and least <= value <= most:
                return tensors.sizes_attribute([int(value)])
        raise self._error(f"{problem}, and cannot take {value!s:.80}")

    def _geometry(self, name: str) -> tuple[Size, ...]:
        given = getattr(self._kernel, name)
        given = self._ask(name, given) if callable(given) else given
        found = [_plain(size) for size in (given if isinstance(given, list | tuple) else [given])]
        if not 1 <= len(found) <= 3 or not all(map(_is_count, found)):
            raise self._error(f"{name} must be one to three sizes, not {given!r:.80}")
        return (*found, 1, 1)[:3]

    def _ask(self, name: str, function: Callable[..., Any]) -> Any:
        try:
            parameters = inspect.signature(function).parameters.values()
            wanted = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
            named = {key: value for key, value in self._named.items() if key in wanted}
            return function(*self._positional, **named)
        except Exception as error:
            known = f", with {', '.join(self._named)} by keyword" if self._named else ""
            cause = f"{type(error).__name__}: {error}"
            raise self._error(f"{name} failed on {self}{known}: {cause}") from error

    def _error(self, problem: str) -> CompileError:
        return CompileError(f"{self._kernel}: {problem}")


def _look_up(item: Mapping[str, int], tables: Mapping[str, Sequence[Any]]) -> Any:
    ((kind, number),) = item.items()
    return np.dtype(str(number)) if kind == "dtype" else tables[kind][number]


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _is_count(size: object) -> bool:
    return isinstance(size, Symbolic) or (type(size) is int and 0 <= size <= MOST_BLOCKS)
