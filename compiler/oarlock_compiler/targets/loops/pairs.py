"""Numbers of twice f64's precision, each held as the sum of two f64s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes, multiply_add
from oarlock_dialects.dtypes import F64


class Pair(NamedTuple):
    high: Lanes
    low: Lanes


def of(number: Lanes) -> Pair:
    return Pair(number, lanes.constant(0.0, F64))


def constant(pieces: Sequence[float]) -> Pair:
    return Pair(*(lanes.constant(piece, F64) for piece in pieces))


def exact_sum(left: Lanes, right: Lanes) -> Pair:
    total = left + right
    from_right = total - left
    return Pair(total, (left - (total - from_right)) + (right - from_right))


def add(left: Pair, right: Pair) -> Pair:
    high, low = exact_sum(left.high, right.high)
    return Pair(high, low + (left.low + right.low))


def multiply(left: Pair, right: Pair) -> Pair:
    high = left.high * right.high
    lost = multiply_add(left.high, right.high, -high)
    return Pair(high, multiply_add(left.high, right.low, multiply_add(left.low, right.high, lost)))


def divide(dividend: Lanes, divisor: Pair) -> Pair:
    high = dividend / divisor.high
    rest = multiply_add(-high, divisor.low, multiply_add(-high, divisor.high, dividend))
    return Pair(high, rest / divisor.high)
