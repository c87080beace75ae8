"""Random numbers, as a hash of each element's position under a key that every call changes.

They are therefore elementwise work, which fuses, can be recomputed, and is the same on any mesh.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

import ml_dtypes
import numpy as np
from mlir import ir

from oarlock_dialects import operations, scalars, sizes
from oarlock_dialects.dtypes import F32, I64, Array, DType
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import sources
from oarlock_dialects.ops.pointwise import permuted_elementwise, same_position
from oarlock_dialects.ops.views import broadcast, materialize
from oarlock_dialects.rules import Kind, Rules, define
from oarlock_dialects.sizes import Size

# The generator's states: the user's seed, and the number of calls so far.
SEED, DRAWS = "#seed", "#draws"
# On a module: the number of tensors that it draws.
STREAMS = "oar.streams"
# A counter holds a tensor's number above an element's position.
_POSITION_BITS = 44

_U32, _U64 = np.dtype(np.uint32), np.dtype(np.uint64)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_Word = TypeVar("_Word")
# A key that stands in for the generator's state, and the numbers of the tensors drawn under it.
_GIVEN: ContextVar[tuple[ir.Value, Iterator[int]] | None] = ContextVar("key", default=None)
# The number of the iteration, in each loop that is being built.
_ITERATIONS: ContextVar[tuple[ir.Value, ...]] = ContextVar("iterations", default=())


@contextlib.contextmanager
def varying_with(iteration: ir.Value) -> Iterator[None]:
    """What is drawn here differs for each value of a 0-d integer."""
    token = _ITERATIONS.set((*_ITERATIONS.get(), iteration))
    try:
        yield
    finally:
        _ITERATIONS.reset(token)


@contextlib.contextmanager
def keyed(key: ir.Value) -> Iterator[None]:
    """What is drawn here follows from a 0-d integer alone, and the program gets no state for it."""
    token = _GIVEN.set((key, itertools.count()))
    try:
        yield
    finally:
        _GIVEN.reset(token)


def random_bits(shape: Sequence[Size], dtype: DType = _U32) -> ir.Value:
    """Fresh unsigned integers, whose bits are all random."""
    position = Term(broadcast(_first_counter(), shape, []))
    for axis, size in enumerate(shape):
        if size != 1:
            stride = Term(sources.size(sizes.product(shape[axis + 1 :]), shape))
            position += Term(sources.iota(shape, axis)) * stride
    key = _key()
    for iteration in _ITERATIONS.get():
        key = key.apply("threefry", Term(iteration).cast(_U64))
    key = Term(broadcast(key.value, shape, []))
    return key.apply("threefry", position.cast(_U64)).cast(dtype).value


def uniform(shape: Sequence[Size], dtype: DType = F32) -> ir.Value:
    """Fresh floats in [0, 1), evenly spaced as far as the dtype tells them apart near 1."""
    return unit_interval(random_bits(shape, _U64 if dtype.itemsize == 8 else _U32), dtype)


def unit_interval(bits: ir.Value, dtype: DType) -> ir.Value:
    digits = ml_dtypes.finfo(dtype).nmant + 1  # type: ignore[no-untyped-call]
    # Signed integers convert faster.
    whole = Term(bits).apply("and", 2**digits - 1).cast(np.dtype("int32") if digits < 32 else I64)
    return (whole.cast(dtype) * 2.0**-digits).value


def _state(name: str) -> ir.Value:
    return sources.state(name, [], I64, zeroed=True)


def _key() -> Term:
    if given := _GIVEN.get():
        return Term(given[0]).cast(_U64)
    seed, draws = (Term(_state(name)).cast(_U64) for name in (SEED, DRAWS))
    return seed.apply("threefry", draws)


def _first_counter() -> ir.Value:
    function = ir.InsertionPoint.current.block.owner.operation
    if given := _GIVEN.get():
        return materialize(sources.full([], next(given[1]) << _POSITION_BITS, I64))
    module = function.parent
    number = attribute(module, STREAMS, 0)
    module.attributes[STREAMS] = operations.to_attribute(number + 1)
    if number == 0:
        draws = _state(DRAWS)
        sources.update(draws, (Term(draws) + 1).value)
    # In memory, so that equal layers still share their kernels.
    return materialize(sources.full([], number << _POSITION_BITS, I64))


def _threefry(
    key: Sequence[_Word],
    counter: Sequence[_Word],
    apply: Callable[[str, _Word, _Word], _Word],
    word: Callable[[int], _Word],
) -> tuple[_Word, _Word]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). `apply` takes the names of `arith`."""
    keys = [*key, apply("xori", apply("xori", *key), word(_KEY_PARITY))]
    low, high = (apply("addi", *pair) for pair in zip(counter, key, strict=True))
    for group in range(1, 6):
        for bits in _ROTATIONS[1 - group % 2]:
            low = apply("addi", low, high)
            halves = apply("shli", high, word(bits)), apply("shrui", high, word(32 - bits))
            high = apply("xori", apply("ori", *halves), low)
        low = apply("addi", low, keys[group % 3])
        high = apply("addi", high, apply("addi", keys[(group + 1) % 3], word(group)))
    return low, high


_IN_NUMPY = {
    "addi": np.add,
    "xori": np.bitwise_xor,
    "ori": np.bitwise_or,
    "shli": np.left_shift,
    "shrui": np.right_shift,
}


def _reference(key: Array, counter: Array) -> Array:
    words = ([x.astype(_U32), (x >> np.uint64(32)).astype(_U32)] for x in (key, counter))
    low, high = _threefry(
        next(words),
        next(words),
        lambda name, a, b: _IN_NUMPY[name](a, b),
        lambda n: np.asarray(n, _U32),
    )
    return np.asarray(low.astype(_U64) | high.astype(_U64) << np.uint64(32))


def _scalar(_: ir.Operation, values: Sequence[ir.Value]) -> ir.Value:
    def apply(name: str, left: ir.Value, right: ir.Value) -> ir.Value:
        return scalars.apply(f"arith.{name}", left, right)

    half = scalars.constant(32, _U64)
    key, counter = (
        [scalars.convert(part, _U64, _U32) for part in (x, apply("shrui", x, half))] for x in values
    )
    words = _threefry(key, counter, apply, lambda number: scalars.constant(number, _U32))
    low, high = (scalars.convert(word, _U32, _U64) for word in words)
    return apply("ori", low, apply("shli", high, half))


define(
    "threefry",
    Rules(
        Kind.ELEMENTWISE,
        lambda op, operands, _: _reference(*operands),
        same_position,
        _scalar,
        permuted=permuted_elementwise,
    ),
)
