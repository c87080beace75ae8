"""The program that is being built, and what its dimensions' ranges say about sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar

from oarlock_dialects import sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.sizes import Size

# A claim that resists proof is tried on this many sizes at each end of a range.
_TRIAL_RUN = 130

_BUILDER: ContextVar[ProgramBuilder] = ContextVar("builder")


class SizeError(CompileError):
    """A claim fails when some dimensions take `values` and the others keep their examples."""

    def __init__(self, message: str, values: Mapping[str, int]) -> None:
        when = " and ".join(f"{name} = {value}" for name, value in values.items())
        super().__init__(f"{message} when {when}; narrow the dynamic range" if when else message)
        self.values = values

    @property
    def is_at_small_size(self) -> bool:
        return any(value < 2 for value in self.values.values())


@contextlib.contextmanager
def building() -> Iterator[ProgramBuilder]:
    with ProgramBuilder() as new:
        token = _BUILDER.set(new)
        try:
            yield new
        finally:
            _BUILDER.reset(token)


def builder() -> ProgramBuilder:
    return _BUILDER.get()


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` is proved for the whole range."""
    return builder().ranges.at_most(left, right)


def smaller(left: Size, right: Size) -> Size:
    return builder().ranges.apply("min", left, right)


def larger(left: Size, right: Size) -> Size:
    return builder().ranges.apply("max", left, right)


def quotient(dividend: Size, divisor: Size) -> Size:
    if divisor == 0:
        raise CompileError(f"the size {dividend} is divided by zero")
    return builder().ranges.apply("floordiv", dividend, divisor)


def modulo(dividend: Size, divisor: Size) -> Size:
    return dividend - quotient(dividend, divisor) * divisor


def is_negative(size: Size) -> bool:
    """The sign of a position, which must be the same over the whole range."""
    negative = builder().ranges.example(size) < 0
    low, high = (size, -1) if negative else (0, size)
    require_at_most(low, high, f"the position {size} changes its sign")
    return negative


def static(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise CompileError(f"{what} must be static, but is {size}")
    return size


def require_at_most(left: Size, right: Size, problem: str) -> None:
    if not at_most(left, right):
        slack = right - left
        require(sizes.names(slack), lambda values: sizes.evaluate(slack, values) >= 0, problem)


def require_equal(left: Size, right: Size, problem: str) -> None:
    if left != right and not (at_most(left, right) and at_most(right, left)):
        gap = right - left
        require(sizes.names(gap), lambda values: sizes.evaluate(gap, values) == 0, problem)


def require(
    names: Collection[str], holds: Callable[[Mapping[str, int]], bool], problem: str
) -> None:
    """Searches the ranges of the named dimensions for values that break a claim."""
    examples = {name: dim.example for name, dim in builder().ranges.dimensions.items()}
    for values in _trials(names):
        trial = {**examples, **values}
        if builder().ranges.admits({name: trial[name] for name in names}) and not holds(trial):
            raise SizeError(problem, values)


def _trials(names: Collection[str]) -> Iterator[dict[str, int]]:
    ranges = builder().ranges
    yield {}
    for name in sorted(names):
        whole = range(ranges.dimensions[name].minimum, ranges.dimensions[name].maximum + 1)
        # 1 and 0 come last, so that a failure there means that the larger sizes are fine.
        ends = sorted(
            {*whole[:_TRIAL_RUN], *whole[-_TRIAL_RUN:]}, key=lambda n: (n < 2, abs(n - 1))
        )
        yield from ({name: value} for value in ends)
    if len(names) > 1:
        yield from ranges.corners(names)
