"""What a jitted function can see besides its arguments, and whether that has changed."""

from __future__ import annotations

import dis
import functools
import operator
import sys
import sysconfig
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from oarlock.tensors.tensor import Tensor
from oarlock_dialects.dtypes import Array

_OARLOCK = __name__.partition(".")[0]
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALARS = (bool, int, float, complex, str, bytes, np.generic)
# Of a longer container, only the identity and the length are watched.
_MOST_ITEMS = 1024
# Of a larger array that nothing seems to be computed from, only the type is watched.
_SMALL_ARRAY = 4096
_MOST_DEPTH = 32
_GONE = (LookupError, AttributeError, ValueError, TypeError)


@dataclass
class _Place:
    name: str
    # The number of the place that holds this one, and the way from there.
    parent: int
    read: Callable[[Any], Any]
    # Whether a value would be traced as the first one was.
    holds: Callable[[Any], bool]
    # An earlier place that had the same array or container.
    twin: int | None = None
    is_array: bool = False


def digest(data: Array) -> bytes:
    return xxhash.xxh3_128_digest(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)


def data_of(item: Tensor | Array) -> Array:
    return item._read().data if isinstance(item, Tensor) else item


class Surroundings:
    """Closures, globals and defaults, and from there items, and the attributes that code names."""

    def __init__(self, roots: Sequence[object]) -> None:
        self._attributes = {"__call__", "__wrapped__"}
        # The function's own package is the user's code, wherever it is installed.
        self._package = _package_of(getattr(roots[0], "__module__", None))
        count = 0
        # A function that is found late may name an attribute of an object that was found early.
        while count != len(self._attributes):
            count = len(self._attributes)
            self._places: list[_Place] = []
            self._values: list[Any] = []
            self._numbers: dict[int, int] = {}
            for number, root in enumerate(roots):
                self._visit("self" if number else "", 0, _giving(root), 0)
        self.changed: _Place | None = None

    def named_arrays(self) -> dict[str, Array]:
        named: dict[str, Array] = {}
        for place, value in zip(self._places, self._values, strict=True):
            if place.is_array and place.twin is None:
                named[f"{place.name}#{len(named)}" if place.name in named else place.name] = (
                    data_of(value)
                )
        return named

    def settle(
        self,
        used: Collection[int],
        fed: Collection[int],
        is_numpy_involved: bool,
        strangers: Sequence[Tensor | Array],
    ) -> dict[int, int]:
        """After the trace. It returns the place of each array, by the identity of its data.

        `used` are the data that it used, and `fed` those that only reach it as inputs. `strangers`
        were used without having been found here.
        """
        for stranger in strangers:
            self._visit("a captured array", 0, _giving(stranger), 0)
        places: dict[int, int] = {}
        arrays = zip(self._places, self._values, strict=True)
        # Tensors that share their data now may each get other data.
        shares = Counter(id(data_of(x)) for at, x in arrays if at.is_array and at.twin is None)
        fed = {identity for identity in fed if shares[identity] == 1}
        now: list[Any] = []
        for number, (place, value) in enumerate(zip(self._places, self._values, strict=True)):
            try:
                now.append(place.read(now[place.parent] if now else None))
                is_same = now[-1] is value if place.is_array else place.holds(now[-1])
            except _GONE:
                now.append(None)
                is_same = False
            if not is_same:
                # The function changed it, as it may a log of its calls. That is done only once.
                place.read, place.holds, place.twin = _giving(value), _anything, None
                now[-1] = value
            if place.is_array and place.twin is None:
                data = data_of(value)
                places.setdefault(id(data), number)
                if isinstance(value, Tensor):
                    matters = id(data) in used and id(data) not in fed
                elif id(data) in used:
                    matters = is_numpy_involved or id(data) not in fed
                else:
                    matters = is_numpy_involved or data.size <= _SMALL_ARRAY
                place.holds = _same_data(value) if matters else _same_type(value)
        self._values, self._numbers = [], {}
        return places

    def current(self) -> list[Any] | None:
        """The value at each place, or None if the function has to be traced again."""
        values: list[Any] = []
        try:
            for place in self._places:
                value = place.read(values[place.parent] if values else None)
                if not (place.holds(value) if place.twin is None else value is values[place.twin]):
                    break
                values.append(value)
            else:
                return values
        except _GONE:
            pass
        self.changed = place
        return None

    def _visit(self, name: str, parent: int, read: Callable[[Any], Any], depth: int) -> None:
        try:
            value = read(self._values[parent] if self._values else None)
        except _GONE:
            return
        number = len(self._places)
        place = _Place(name, parent, read, functools.partial(operator.is_, value))
        self._places.append(place)
        self._values.append(value)
        if isinstance(value, _SCALARS):
            place.holds = _same_scalar(value)
            return
        if isinstance(value, Tensor | np.ndarray):
            place.is_array = (
                not value._recording if isinstance(value, Tensor) else not value.dtype.hasobject
            )
            if place.is_array:
                place.holds = _same_type(value)
        if id(value) in self._numbers:
            if place.is_array or isinstance(value, dict | list):
                place.twin = self._numbers[id(value)]
            if not isinstance(value, tuple):
                return
        self._numbers.setdefault(id(value), number)
        if depth == _MOST_DEPTH or isinstance(value, Tensor | np.ndarray):
            return
        if isinstance(value, dict | list | tuple):
            place.holds = _same_container(value)
            keys = list(value) if isinstance(value, dict) else range(len(value))
            for key in keys if len(keys) <= _MOST_ITEMS else ():
                self._visit(f"{name}.{key}", number, operator.itemgetter(key), depth + 1)
        else:
            for child, step in self._parts(value, name):
                self._visit(child, number, step, depth + 1)

    def _parts(self, value: Any, name: str) -> Iterator[tuple[str, Callable[[Any], Any]]]:
        if isinstance(value, types.FunctionType):
            yield from self._variables(value)
        elif isinstance(value, types.MethodType):
            yield from ((name or "self", operator.attrgetter(x)) for x in ("__func__", "__self__"))
        elif isinstance(value, functools.partial):
            yield from ((x, operator.attrgetter(x)) for x in ("func", "args", "keywords"))
        elif isinstance(value, property):
            yield name, operator.attrgetter("fget")
        elif not (isinstance(value, types.ModuleType) and self._is_library(vars(value))):
            own = getattr(value, "__dict__", {})
            for key in sorted(self._attributes.intersection(own)):
                yield f"{name}.{key}".lstrip("."), _attribute(key)
            for kind in value.__mro__[1:] if isinstance(value, type) else type(value).__mro__:
                for key in sorted(self._attributes.intersection(vars(kind)).difference(own)):
                    if isinstance(vars(kind)[key], types.MemberDescriptorType):
                        yield f"{name}.{key}".lstrip("."), operator.attrgetter(key)
                    elif not self._is_library(
                        getattr(sys.modules.get(kind.__module__), "__dict__", {})
                    ):
                        yield key, _entry(vars(kind), key)

    def _is_library(self, module: Mapping[str, Any]) -> bool:
        """It takes a module's globals."""
        package, path = _package_of(module.get("__name__")), module.get("__file__") or ""
        if package == self._package != _OARLOCK:
            return False
        return package in (_OARLOCK, *sys.builtin_module_names) or path.startswith(_LIBRARIES)

    def _variables(
        self, function: types.FunctionType
    ) -> Iterator[tuple[str, Callable[[Any], Any]]]:
        code = function.__code__
        is_own = not self._is_library(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # A library's function matters only as a wrapper of the user's.
            if is_own or _holds_callable(cell):
                yield name, _contents(cell)
        if is_own:
            variables, attributes = _names(code)
            self._attributes |= attributes
            yield from ((name, _entry(function.__globals__, name)) for name in variables)
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    yield function.__name__, operator.attrgetter(name)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[Sequence[str], frozenset[str]]:
    """The globals that code reads, and the attributes that it may."""
    variables = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    attributes = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            variables.update(_names(inner)[0])
            attributes.update(_names(inner)[1])
    return sorted(variables), frozenset(attributes)


def _package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _holds_callable(cell: types.CellType) -> bool:
    try:
        return callable(cell.cell_contents)
    except ValueError:
        return False


def _giving(value: object) -> Callable[[Any], Any]:
    return lambda _: value


def _contents(cell: types.CellType) -> Callable[[Any], Any]:
    return lambda _: cell.cell_contents


def _entry(table: Any, key: str) -> Callable[[Any], Any]:
    return lambda _: table[key]


def _attribute(key: str) -> Callable[[Any], Any]:
    return lambda owner: owner.__dict__[key]


def _anything(_: object) -> bool:
    return True


def _same_scalar(old: object) -> Callable[[Any], bool]:
    return lambda new: new is old or (type(new) is type(old) and repr(new) == repr(old))


def _same_container(old: Collection[Any]) -> Callable[[Any], bool]:
    kind, count = type(old), len(old)
    if count > _MOST_ITEMS:
        return lambda new: new is old and len(new) == count
    if isinstance(old, dict):
        keys = list(old)
        return lambda new: type(new) is kind and list(new) == keys
    return lambda new: type(new) is kind and len(new) == count


def _same_type(old: Tensor | Array) -> Callable[[Any], bool]:
    kind, shape, dtype = type(old), old.shape, old.dtype
    return lambda new: type(new) is kind and new.shape == shape and new.dtype == dtype


def _same_data(old: Tensor | Array) -> Callable[[Any], bool]:
    has_type = _same_type(old)
    if isinstance(old, Tensor):
        held = old._read()
        return lambda new: type(new) is Tensor and not new._recording and new._read() is held
    fingerprint = digest(old)
    return lambda new: has_type(new) and digest(new) == fingerprint
