"""`oarlock.jit`: compiles a function when it is first called, and again only when it has to."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from oarlock.api import check_choices, public_errors
from oarlock.functions.creation import asarray
from oarlock.in_process.executables import Executable, load_program
from oarlock.just_in_time.specialization import Specialization, is_number
from oarlock.just_in_time.surroundings import digest
from oarlock.tensors import eager, recording, trees
from oarlock.tensors.tensor import Tensor
from oarlock.tensors.varying_numbers import pinned
from oarlock_compiler.features.recipes import SCHEMES, Recipe
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_runtime import Error

Function = TypeVar("Function", bound=Callable[..., Any])

# Of one function's traces, and of its compiled programs, the oldest go beyond this many.
_MOST_KEPT = 64
_COMPILATIONS_BEFORE_WARNING = 10


@overload
def jit(
    function: Function, /, *, target: str = "cpu", precision: str | Recipe | None = None
) -> Function: ...
@overload
def jit(
    *, target: str = "cpu", precision: str | Recipe | None = None
) -> Callable[[Function], Function]: ...
def jit(
    function: Any = None, /, *, target: str = "cpu", precision: str | Recipe | None = None
) -> Any:
    """The same function of Oarlock tensors, compiled on first use. It also serves as a decorator.

    It takes arrays and tensors, and returns tensors. It is compiled anew for other shapes, dtypes,
    nesting or constants, but not for other values of a float. `target` and `precision` are those
    of `oarlock.compile`.
    """
    if function is None:
        return functools.partial(jit, target=target, precision=precision)
    if not callable(function) or isinstance(function, type):
        raise Error(f"jit takes a function of Oarlock tensors, not {function!r:.80}")
    with public_errors():
        return Jitted(function, target, check_choices(target, precision))


class _Identity:
    """An object without a hash, in a key."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


class _Call:
    """The key of a call's arguments, and the leaves whose values are not part of it."""

    __slots__ = ("arrays", "is_differentiated", "key", "numbers")

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []
        self.is_differentiated = False
        self.key = self._key(args), self._key(kwargs) if kwargs else None

    def _key(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            self.arrays.append(item)
            held = item._read()
            if held.tapes and held.is_differentiated:
                self.is_differentiated = True
            return item._shape, item._dtype
        if isinstance(item, np.ndarray):
            self.arrays.append(item)
            return item.shape, item.dtype
        if isinstance(item, tuple | list):
            return type(item), *map(self._key, item)
        if is_number(item):
            self.numbers.append(pinned(item))
            return item.__class__
        if isinstance(item, Mapping):
            return dict, tuple(item), *map(self._key, item.values())
        if hasattr(item, "__dlpack__"):
            raise CompileError(f"pass oarlock.asarray(x) in the place of a {type(item)}")
        with contextlib.suppress(TypeError):
            hash(item)
            return type(item), item
        if isinstance(item, slice):
            return slice, repr(item)
        if not hasattr(item, "__dict__"):
            raise CompileError(f"a jitted function cannot take a {type(item).__name__}")
        return _Identity(item)


class Jitted:
    def __init__(self, function: Callable[..., Any], target: str, recipe: Recipe | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._target, self._recipe = function, target, recipe
        self._traces: dict[Hashable, list[Specialization]] = {}
        self._executables: dict[Hashable, Executable] = {}
        self._feeds_arrays = False
        self._compilations = 0
        # Held while tracing and compiling. A call that needs neither takes no lock.
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"jit({self._function!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Jitted, (self._function, self._target, self._recipe)

    def __get__(self, instance: object, _: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if recording.is_active() or eager.is_differentiating():
            return self._inline(args, kwargs)
        try:
            call = _Call(args, kwargs)
            if call.is_differentiated:
                return self._inline(args, kwargs)
            if (found := self._find(call)) is None:
                with self._lock:
                    found = self._find(call) or self._specialize(call, (args, kwargs))
            trace, numbers, around = found
            return trace.run(call.arrays, numbers, around)
        except CompileError as error:
            raise Error(str(error)) from error.__cause__

    def _inline(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        borrowed = []

        def as_tensor(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            tensor = asarray(leaf)
            borrowed.append((leaf, tensor, tensor._value))
            return tensor

        args, kwargs = trees.mapped(as_tensor, (args, kwargs))
        result = self._function(*args, **kwargs)
        for array, tensor, value in borrowed:
            if tensor._value is not value:
                np.copyto(array, tensor)
        return result

    def _find(self, call: _Call) -> tuple[Specialization, list[Any], list[Any]] | None:
        for trace in self._traces.get(call.key, ()):
            numbers = trace.calculation.repeat(call.numbers)
            if numbers is not None and (around := trace.surroundings.current()) is not None:
                return trace, numbers, around
        return None

    def _specialize(
        self, call: _Call, arguments: tuple[Sequence[Any], Mapping[str, Any]]
    ) -> tuple[Specialization, list[Any], list[Any]]:
        earlier = self._traces.get(call.key, [])
        changes = [trace.surroundings.changed for trace in earlier if trace.surroundings.changed]
        # A recipe quantizes weights, and would pass over inputs.
        is_quantized = self._recipe and (self._recipe.name in SCHEMES or self._recipe.overrides)
        if not is_quantized and any(place.is_array for place in changes):
            self._feeds_arrays = True
        varying = {
            position
            for trace in earlier
            for position, (old, new) in enumerate(zip(trace.numbers, call.numbers, strict=True))
            if old != new
        }
        if changes:
            cause = f"{changes[0].name!r}, which it captures, has changed"
        elif earlier:
            cause = "a number among its arguments has changed, and is needed as a constant"
        else:
            cause = "the shapes, dtypes, nesting or constants of its arguments have changed"
        build = functools.partial(self._executable, cause=cause)
        trace = Specialization(self._function, arguments, varying, self._feeds_arrays, build)
        kept = [old for old in earlier if not old.surroundings.changed]
        _keep(self._traces, call.key, [trace, *kept][:_MOST_KEPT])
        around = trace.surroundings.current()
        if around is None:
            raise CompileError(f"what {self!r} captures changed while it was compiled")
        return trace, trace.calculation.values, around

    def _executable(self, program: Program, cause: str) -> Executable:
        """Tracing again often gives a program that has been compiled before."""
        key = program.text(), *map(digest, program.weights.values())
        if key not in self._executables:
            _keep(self._executables, key, load_program(program, self._target, self._recipe))
            self._compilations += 1
            if self._compilations == _COMPILATIONS_BEFORE_WARNING:
                name = getattr(self, "__name__", repr(self._function))
                message = (
                    f"{name} has been compiled {self._compilations} times, now because {cause}"
                )
                warnings.warn(message, stacklevel=5)
        return self._executables[key]


def _keep(table: dict[Hashable, Any], key: Hashable, value: object) -> None:
    table[key] = value
    if len(table) > _MOST_KEPT:
        del table[next(iter(table))]
