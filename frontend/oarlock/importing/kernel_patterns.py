"""What a custom kernel replaces, written as a function of Oarlock tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

import numpy as np

from oarlock.op_builders import scope
from oarlock.tensors import recording
from oarlock.tensors.tensor import Tensor, unwrap
from oarlock_compiler.custom.kernel import Traceable
from oarlock_dialects.dtypes import F32, Array, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import is_coordinate
from oarlock_dialects.program import Program
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Shape
from oarlock_runtime import Error

# Square, so that sums, products and transposes all have a meaning.
_DEFAULT_EXAMPLE = ((8, 8), F32)


class Pattern(Traceable):
    """For `Kernel`: the ops that a function of tensors computes, at any sizes.

    Args:
        function: It takes tensors and returns one.
        example: NumPy arrays that the function accepts, by default square float32 matrices. Only
            an operand that is broadcast here is broadcast in a match, along the same axes.
    """

    def __init__(
        self, function: Callable[..., Tensor], example: Sequence[Array] | None = None
    ) -> None:
        if not callable(function):
            raise Error(f"a pattern is a function of Oarlock tensors, not {function!r:.80}")
        if example is None:
            parameters = inspect.signature(function).parameters.values()
            self._types = [_DEFAULT_EXAMPLE for each in parameters if each.default is each.empty]
        elif isinstance(example, list | tuple) and all(isinstance(x, np.ndarray) for x in example):
            self._types = [(array.shape, array.dtype) for array in example]
        else:
            raise Error(f"a pattern's example is a list of NumPy arrays, not {example!r:.80}")
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)

    def _example_types(self) -> list[tuple[Shape, DType]]:
        return list(self._types)

    def _trace(self, types: Sequence[tuple[Shape, DType]], ranges: Ranges) -> Program:
        with scope.building() as builder, recording.Recording({}).active():
            for dim in ranges.dimensions.values():
                if not is_coordinate(dim.name):
                    builder.dimension(dim.name, dim.minimum, dim.maximum, dim.example)
            builder.ranges.slacks = ranges.slacks
            inputs = [Tensor(builder.input(f"input{n}", *kind)) for n, kind in enumerate(types)]
            try:
                result = self._function(*inputs)
            except Exception as error:
                raise CompileError(f"{type(error).__name__}: {error}") from error
            if not isinstance(result, Tensor):
                raise CompileError(f"it must return one tensor, not a {type(result).__name__}")
            return builder.finish({"output": unwrap(result)})
