"""Follows the ops between a product of queries and keys and the sum over the values.

Each op is absorbed by what it means, into the one form that `oar.attention` has.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mlir import ir

from oarlock_dialects import dtypes, ops
from oarlock_dialects.dtypes import F32
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, rank, shape

# Added to a number this low, any score is rounded away.
_ABSORBING = -1e38


class NearMissError(Exception):
    """Says why some ops cannot be proved to be attention."""


def _flipped(value: ir.Value) -> ir.Value:
    return ops.transpose(value, _with_last_swapped(range(rank(value))))


def _with_last_swapped(order: Sequence[int]) -> list[int]:
    return [*order[:-2], order[-1], order[-2]]


def _repeated(matrices: ir.Value, times: Size, batch: Sequence[Size]) -> ir.Value:
    """Each matrix so many times in a row, in new batch axes."""
    *outer, rows, columns = shape(matrices)
    axes = [*range(len(outer)), len(outer) + 1, len(outer) + 2]
    spread = ops.broadcast(matrices, [*outer, times, rows, columns], axes)
    return ops.reshape(spread, [*batch, rows, columns])


def _in_batch(matrices: ir.Value, batch: Sequence[Size]) -> ir.Value:
    if rank(matrices) > 2:
        return matrices
    return ops.broadcast(matrices, [*batch, *shape(matrices)], [len(batch), len(batch) + 1])


class Scores:
    """`where(mask, cap(scale * rows @ columns^T) + bias, fill)`, with its axes in some order."""

    def __init__(self, product: ir.Operation) -> None:
        self._rows = product.operands[0]
        self._columns = _flipped(_in_batch(product.operands[1], shape(self._rows)[:-2]))
        self._order = list(range(rank(product.result)))
        # With a cap, it is `cap * tanh(scale * ...)`.
        self._scale = 1.0
        self._cap: float | None = None
        self._terms: dict[str, ir.Value] = {}
        self._is_normalized = False
        # What dropout multiplies the weights by.
        self._gain: float | None = None
        # The shape that the weights have been given since their rows were last their own.
        self._merged_shape: Sequence[Size] | None = None

    def absorb(self, op: ir.Operation, position: int) -> None:
        """`position` says which operand is the scores."""
        name = op.name.removeprefix("oar.")
        if name == "transpose" and self._merged_shape is None:
            self._order = [self._order[axis] for axis in attribute(op, "permutation")]
        elif name == "reshape":
            self._reshape(shape(op.result))
        elif name == "cast":
            self._cast(op)
        elif self._is_normalized:
            if not self._drop(
                name, position, [x for n, x in enumerate(op.operands) if n != position]
            ):
                raise NearMissError(
                    f"its weights pass through {op.name} before they meet the values"
                )
        elif name == "softmax":
            self._normalize(attribute(op, "axis"))
        else:
            order = inverse(self._order)
            others = [ops.transpose(x, order) for n, x in enumerate(op.operands) if n != position]
            numbers = [ops.splat_value(x) for n, x in enumerate(op.operands) if n != position]
            if not self._arithmetic(name, position, others, numbers[0] if numbers else None):
                raise NearMissError(f"its scores pass through {op.name} in a way that has no place")

    def _arithmetic(
        self, name: str, position: int, others: list[ir.Value], number: float | None
    ) -> bool:
        if name == "select" and position > 0:
            condition, fill = others
            self._hide(condition if position == 1 else ops.elementwise("not", condition), fill)
        elif name == "add" or (name, position) == ("sub", 0):
            term = ops.cast(others[0], F32)
            self._add(term if name == "add" else ops.elementwise("neg", term))
        elif name == "neg":
            return self._multiply(-1)
        elif name == "mul" or (name, position) == ("div", 0):
            if number is None:
                return self._scale_rows(name, others[0])
            return bool(number) and self._multiply(number if name == "mul" else 1 / number)
        elif name == "tanh" and self._cap is None and not self._terms:
            self._cap = 1.0
        elif name == "max" and number is not None and number <= _ABSORBING:
            self._map_terms(lambda term: ops.elementwise("max", term, ops.full_like(term, number)))
        else:
            return False
        return True

    def _drop(self, name: str, position: int, others: list[ir.Value]) -> bool:
        """Dropout is a constant factor, and then a choice between the weights and zeros.

        A choice alone is how models clear a row of NaN, which the op would leave NaN.
        """
        number = ops.splat_value(others[-1]) if others else None
        if name == "mul" and number is not None and math.isfinite(number):
            self._gain = number * (1 if self._gain is None else self._gain)
            return True
        if (name, position, number) != ("select", 1, 0) or self._gain is None:
            return False
        if self._merged_shape:
            keep = ops.reshape(others[0], [*shape(self._rows)[:-1], shape(self._columns)[-2]])
        else:
            keep = ops.transpose(others[0], inverse(self._order))
        earlier = self._terms.get("keep")
        self._terms["keep"] = keep if earlier is None else ops.elementwise("and", earlier, keep)
        return True

    def _map_terms(self, change: Callable[[ir.Value], ir.Value]) -> None:
        for name in self._terms.keys() - {"mask"}:
            self._terms[name] = change(self._terms[name])

    def _add(self, term: ir.Value) -> None:
        self._map_terms(lambda earlier: ops.elementwise("add", earlier, term))
        self._terms.setdefault("bias", term)

    def _hide(self, visible: ir.Value, fill: ir.Value) -> None:
        terms, fill = self._terms, ops.cast(fill, F32)
        if "mask" in terms:
            fill = ops.select(visible, terms["fill"], fill)
            visible = ops.elementwise("and", terms["mask"], visible)
        terms.update(mask=visible, fill=fill)

    def _multiply(self, factor: float) -> bool:
        if not math.isfinite(factor):
            return False
        self._map_terms(lambda term: ops.elementwise("mul", term, ops.full_like(term, factor)))
        if self._cap is None:
            self._scale *= factor
        else:
            self._scale, self._cap = self._scale * math.copysign(1, factor), self._cap * abs(factor)
        return True

    def _scale_rows(self, name: str, factor: ir.Value) -> bool:
        """A factor that is the same for all columns, such as a learned temperature."""
        spread, last = producer(factor, "oar.broadcast"), rank(factor) - 1
        if spread is None or last in attribute(spread, "axes") or self._terms or self._cap:
            return False
        factor = ops.broadcast(spread.operands[0], shape(self._rows), attribute(spread, "axes"))
        scaled = ops.elementwise(name, ops.cast(self._rows, dtype(factor)), factor)
        self._rows = ops.cast(scaled, dtype(self._rows))
        return True

    def _cast(self, op: ir.Operation) -> None:
        source, target = dtype(op.operands[0]), dtype(op.result)
        if not dtypes.is_float(target) or target.itemsize not in (2, 4):
            raise NearMissError(f"it computes in {target}")
        if target != F32 and not self._is_normalized and target != dtype(self._rows):
            raise NearMissError(f"its scores are rounded from {source} to {target}")

    def _swap(self) -> None:
        self._rows, self._columns = self._columns, self._rows
        self._terms = {name: _flipped(term) for name, term in self._terms.items()}
        swapped = _with_last_swapped(range(len(self._order)))
        self._order = [swapped[axis] for axis in self._order]

    def _settle(self, refusal: str) -> None:
        """Puts the batch axes in the order that the scores have been given."""
        last = len(self._order) - 1
        if self._order[-2:] == [last, last - 1] and not self._is_normalized:
            self._swap()
        if self._order[-2:] != [last - 1, last]:
            raise NearMissError(refusal)
        self._rows, self._columns = (
            ops.transpose(x, self._order) for x in (self._rows, self._columns)
        )
        self._terms = {name: ops.transpose(term, self._order) for name, term in self._terms.items()}
        self._order = sorted(self._order)

    def _reshape(self, new: Sequence[Size]) -> None:
        refusal = "a reshape mixes its queries or keys with other axes"
        self._settle(refusal)
        (rows, depth), columns = shape(self._rows)[-2:], shape(self._columns)[-2]
        if len(new) < 2 or new[-1] != columns or 0 in new:
            raise NearMissError(refusal)
        self._order, self._merged_shape = list(range(len(new))), None
        if rows % new[-2] == 0:
            self._rows = ops.reshape(self._rows, [*new[:-1], depth])
            self._columns = _repeated(self._columns, rows // new[-2], new[:-2])
            self._terms = {name: ops.reshape(term, new) for name, term in self._terms.items()}
        elif new[-2] % rows == 0 and self._is_normalized:
            # Heads that share their values are multiplied as one matrix.
            self._merged_shape, self._order = new, list(range(rank(self._rows)))
        else:
            raise NearMissError(refusal)

    def _normalize(self, axis: int) -> None:
        last = len(self._order) - 1
        if self._order[axis] < last - 1:
            raise NearMissError("its softmax runs over a batch axis")
        if self._order[axis] != last:
            self._swap()
        self._is_normalized = True

    def attend(self, product: ir.Operation, position: int) -> ir.Value:
        """The result of the matmul that has the weights as its operand `position`."""
        refusal = "its second product does not sum over the axis of the softmax"
        value = product.operands[1 - position]
        if position == 1:
            if self._merged_shape or rank(value) != len(self._order):
                raise NearMissError(refusal)
            self._order, value = _with_last_swapped(self._order), _flipped(value)
        self._settle(refusal)
        *batch, rows, _ = shape(self._rows)
        weights = self._merged_shape or [*batch, rows, 0]
        value = _repeated(
            _in_batch(value, weights[:-2]), weights[-2] // rows if self._merged_shape else 1, batch
        )

        factors = [self._rows, self._columns, value]
        if len(set(map(dtype, factors))) > 1:
            factors = [ops.cast(factor, F32) for factor in factors]
        query, key, value = factors
        fill, keep = self._terms.get("fill"), self._terms.get("keep")
        result = ops.attention(
            query,
            key,
            value,
            self._scale * (self._cap or 1),
            bias=self._terms.get("bias"),
            mask=self._terms.get("mask"),
            fill=None if fill is None or ops.splat_value(fill) == -math.inf else fill,
            keep=keep,
            gain=None if keep is None else self._gain,
            softcap=self._cap,
            empty_is_nan=bool(self._terms.keys() - {"keep"}),
        )
        if self._gain is not None and keep is None:
            result = (Term(result).wide() * self._gain).cast(dtype(result)).value
        result = _flipped(result) if position else ops.reshape(result, shape(product.result))
        return ops.cast(result, dtype(product.result))
