"""What passes need to know about each op. The modules of `ops` fill the table."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mlir import ir

from oarlock_dialects.dtypes import Array
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.signatures import Signature, alike
from oarlock_dialects.sizes import Size

# A position in a tensor, in terms of the loops of a kernel.
Index = tuple[Size, ...]
Gradient = Callable[[ir.Operation, ir.Value, int], ir.Value | None]


class Kind(enum.Enum):
    """How an op takes part in a kernel."""

    # Already in memory.
    STORED = enum.auto()
    # Each element follows from its position.
    GENERATED = enum.auto()
    ELEMENTWISE = enum.auto()
    # Each element is an element of the one operand.
    VIEW = enum.auto()
    # Each element comes from the first operand whose guards hold, or else is the op's `value`.
    PIECEWISE = enum.auto()
    GATHER = enum.auto()
    REDUCTION = enum.auto()
    CONTRACTION = enum.auto()
    # Elements depend on each other, or the data orders the work: each target has its own kernel.
    SEQUENTIAL = enum.auto()
    # Each target has a kernel of its own, in which the ops behind the mask and the bias run.
    ATTENTION = enum.auto()
    # A user's function is the whole kernel, and only the device can run it.
    CUSTOM = enum.auto()
    # Always the result of a kernel.
    BARRIER = enum.auto()
    # Says how its operand is sharded, and is gone once the program is partitioned.
    CONSTRAINT = enum.auto()
    # Stands for a derivative, or bears on one, and is gone once the program is differentiated.
    DERIVATIVE = enum.auto()
    # Replaced by its decomposition before kernels are formed.
    FUSED = enum.auto()


@dataclass(frozen=True)
class Read:
    """The element of an operand that is needed wherever no guard is negative."""

    index: Index
    guards: tuple[Size, ...] = ()


class Loops(Protocol):
    """The loops around the element that is being computed."""

    ranges: Ranges

    def reduce_over(self, extent: Size) -> Size:
        """The variable of a new, inner loop whose steps the op combines."""


class InvalidValueError(Exception):
    """A reference met a value that fails the op's check."""


@dataclass(frozen=True)
class Rules:
    kind: Kind
    # The result in NumPy, from the op, its operands and the values of the dimensions.
    reference: Callable[[ir.Operation, Sequence[Array], Mapping[str, int]], Array] | None = None
    # For one element of the result, a `Read` of each operand.
    reads: Callable[[ir.Operation, Index, Loops], Sequence[Read]] | None = None
    # One element of the result from signless scalars: those read, after the running sum if the
    # op is a contraction.
    scalar: Callable[[ir.Operation, Sequence[ir.Value]], ir.Value] | None = None
    # For a generated op that is not constant: its element at a position.
    position: Callable[[ir.Operation, Index], Size] | None = None
    # An equal value that is simpler, or None.
    simplify: Callable[[ir.Operation], ir.Value | None] | None = None
    # The result, when each operand is `transpose(x, permutation)` of one of the given values.
    permuted: (
        Callable[[ir.Operation, Sequence[ir.Value], Sequence[int]], ir.Value | None] | None
    ) = None
    # The result from other ops.
    decompose: Callable[[ir.Operation], ir.Value] | None = None
    # From a float result's cotangent, that of the float operand at a position. None means zeros.
    # It is built from ops that have gradients too.
    gradient: Gradient | None = None
    # Whether its decomposition's gradient serves in the place of that.
    has_smooth_decomposition: bool = False
    # How its dimensions correspond. An op that is stored, generated or elementwise needs none.
    signature: Callable[[ir.Operation], Signature] | None = None
    # Whether the op of several sums is the sum of the op of their terms.
    is_additive: bool = False
    # Whether that holds of any one operand, with the others whole.
    is_linear: Callable[[ir.Operation], bool] = lambda op: False
    # How the op can fail a call: "index", "divisor" or "finite".
    check: Callable[[ir.Operation], str | None] = lambda op: None


RULES: dict[str, Rules] = {}


def define(name: str, rules: Rules) -> None:
    RULES[f"oar.{name}"] = rules


def kind_of(op: ir.Operation | None) -> Kind | None:
    rules = None if op is None else RULES.get(op.name)
    return None if rules is None else rules.kind


def reads_of(op: ir.Operation, index: Index, loops: Loops) -> Sequence[Read]:
    reads = RULES[op.name].reads
    assert reads is not None, f"{op.name} has no rule for its reads"
    return reads(op, index, loops)


def signature_of(op: ir.Operation) -> Signature:
    return (RULES[op.name].signature or alike)(op)


def scalar_of(op: ir.Operation, values: Sequence[ir.Value]) -> ir.Value:
    scalar = RULES[op.name].scalar
    assert scalar is not None, f"{op.name} has no scalar rule"
    return scalar(op, values)
