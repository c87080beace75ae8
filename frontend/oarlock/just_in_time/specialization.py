"""One trace of a jitted function, and how a later call that it serves is run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from oarlock.in_process.executables import Executable
from oarlock.just_in_time.surroundings import Surroundings, data_of
from oarlock.op_builders import scope
from oarlock.tensors import random_keys, recording, trees
from oarlock.tensors.eager import Held
from oarlock.tensors.tensor import Tensor, unwrap
from oarlock.tensors.varying_numbers import REALS, Calculation, Real, Varying, pinned
from oarlock_dialects.dtypes import F64, I64, Array, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

# An input of the program, from a call's numbers and from what surrounds the function.
_Feed = Callable[[Sequence[Any], Sequence[Any]], Array]
# A leaf of the result, from a call's numbers and from the program's outputs.
_Leaf = Callable[[Sequence[Any], Sequence[Array]], Any]
_CONSTANTS = (bool, int, float, complex, str, np.generic, np.dtype)


def is_number(leaf: object) -> bool:
    return isinstance(leaf, REALS) and not isinstance(leaf, bool)


class _Recording(recording.Recording):
    """Numbers, keys and, if they are known to change, captured arrays become further inputs."""

    def __init__(self, named_arrays: Mapping[str, Array], feeds_arrays: bool) -> None:
        super().__init__(named_arrays)
        self._feeds_arrays = feeds_arrays
        self._numbers: dict[int, ir.Value] = {}
        # For each further input: how to find it, or else the identity of a named array.
        self.feeds: list[_Feed | int] = []
        # By the identity of their data: what became ops' operands, and what Python looked at.
        self.used: set[int] = set()
        self.read: set[int] = set()
        self.is_numpy_involved = False
        self.strangers: list[weakref.ref[Any]] = []

    def _input(self, feed: _Feed | int, shape: Sequence[int], dtype: DType) -> ir.Value:
        self.feeds.append(feed)
        return scope.builder().input(f"captured{len(self.feeds)}", shape, dtype)

    def _store(self, name: str | None, data: Array, identity: int) -> ir.Value:
        self.used.add(identity)
        if not self._feeds_arrays:
            return super()._store(name, data, identity)
        return self._input(identity if name else lambda *_: data, data.shape, data.dtype)

    def notice(self, outsider: object) -> None:
        if isinstance(outsider, Tensor):
            if id(data_of(outsider)) not in self._names:
                self.strangers.append(weakref.ref(outsider))
        elif isinstance(outsider, np.ndarray):
            if id(outsider) not in self._names and not self.is_named_transpose(outsider):
                self.is_numpy_involved = True
                owner = outsider.base if isinstance(outsider.base, np.ndarray) else outsider
                self.strangers.append(weakref.ref(owner))
        else:
            self.is_numpy_involved = True

    def notice_reading(self, tensor: Any) -> None:
        self.notice(tensor)
        self.read.add(id(data_of(tensor)))

    def random_key(self) -> ir.Value:
        return self._input(lambda *_: np.asarray(random_keys.next_key(), I64), (), I64)

    def number(self, slot: int, example: Real) -> ir.Value | None:
        kind = I64 if isinstance(example, int | np.integer) else F64
        if recording.active() is not self or (kind == I64 and abs(int(example)) >= 2**62):
            return None
        if slot not in self._numbers:
            self._numbers[slot] = self._input(lambda x, _: np.asarray(x[slot], kind), (), kind)
        return self._numbers[slot]


class Specialization:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        varying_integers: Collection[int],
        feeds_arrays: bool,
        build: Callable[[Program], Executable],
    ) -> None:
        """`varying_integers` are positions among the numbers. Other integers are constants."""
        leaves = list(trees.leaves(arguments))
        objects = [x for x in leaves if not isinstance(x, (Tensor, np.ndarray, *_CONSTANTS))]
        self.numbers = list(filter(is_number, leaves))
        self.surroundings = Surroundings([function, *objects])
        self.calculation = Calculation(self.numbers)
        trace = _Recording(self.surroundings.named_arrays(), feeds_arrays)
        self.calculation.feed = lambda slot: trace.number(slot, self.calculation.values[slot])
        try:
            with scope.building() as builder, trace.active():
                outputs = self._trace(function, arguments, varying_integers)
                program = builder.finish({f"output{n}": x for n, x in enumerate(outputs)})
        finally:
            self.calculation.feed = None
        strangers = [alive for each in trace.strangers if (alive := each()) is not None]
        fed = {feed for feed in trace.feeds if isinstance(feed, int)} - trace.read
        used = trace.used | trace.read | {id(data_of(stranger)) for stranger in strangers}
        places = self.surroundings.settle(used, fed, trace.is_numpy_involved, strangers)
        self._feeds = [_at(places[x]) if isinstance(x, int) else x for x in trace.feeds]
        self._executable: Executable = build(program) if outputs else lambda *_: ()

    def _trace(
        self,
        function: Callable[..., Any],
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        varying_integers: Collection[int],
    ) -> list[ir.Value]:
        inputs: list[tuple[Tensor, ir.Value]] = []
        slots = iter(range(len(self.numbers)))

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Tensor | np.ndarray):
                value = scope.builder().input(
                    f"input{len(inputs)}", data_of(leaf).shape, leaf.dtype
                )
                inputs.append((Tensor(value), value))
                return inputs[-1][0]
            if not is_number(leaf):
                return leaf
            slot = next(slots)
            if isinstance(leaf, int | np.integer) and slot not in varying_integers:
                return self.calculation.pin(slot)
            return Varying(self.calculation, slot)

        args, kwargs = trees.mapped(stand_in, arguments)
        result = function(*args, **kwargs)
        outputs: list[ir.Value] = []
        self._result = trees.mapped(lambda leaf: self._leaf(leaf, outputs), result)
        # For each array among the arguments that is written: its position, and its output's.
        self._writes: list[tuple[int, int]] = []
        for position, (tensor, value) in enumerate(inputs):
            if unwrap(tensor) != value:
                self._writes.append((position, len(outputs)))
                outputs.append(unwrap(tensor))
        return outputs

    def _leaf(self, leaf: Any, outputs: list[ir.Value]) -> _Leaf:
        if isinstance(leaf, Tensor | np.ndarray):
            position = len(outputs)
            outputs.append(unwrap(leaf))
            return lambda _, arrays: Tensor(Held(arrays[position]))
        if type(leaf) is Varying and leaf._calculation is self.calculation:
            slot = leaf._slot
            return lambda numbers, _: numbers[slot]
        if not isinstance(leaf, _CONSTANTS):
            raise CompileError(
                f"the result holds a {type(leaf).__name__}; a jitted function returns tensors, "
                "numbers, strings and None, in tuples, lists and dicts"
            )
        constant = pinned(leaf)
        return lambda *_: constant

    def run(self, given: Sequence[Any], numbers: Sequence[Any], around: Sequence[Any]) -> Any:
        """`given` are the tensors and arrays among the arguments."""
        for position, _ in self._writes:
            _require_writable(given, position)
        further = [feed(numbers, around) for feed in self._feeds]
        outputs = self._executable(*map(data_of, given), *further)
        for position, output in self._writes:
            given[position][...] = outputs[output]
        return trees.mapped(lambda leaf: leaf(numbers, outputs), self._result)


def _at(place: int) -> _Feed:
    return lambda _, around: data_of(around[place])


def _require_writable(given: Sequence[Tensor | Array], position: int) -> None:
    target = given[position]
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise CompileError("the function writes to an argument that is read-only; pass a copy")
    for other in (*given[:position], *given[position + 1 :]):
        if isinstance(target, Tensor) and isinstance(other, Tensor):
            is_shared = target._owner is other._owner
        else:
            is_shared = type(target) is type(other) and np.shares_memory(target, other)
        if is_shared:
            raise CompileError(
                "the function writes to an argument that shares its elements with another; "
                "pass a copy"
            )
