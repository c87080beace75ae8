"""What an artifact holds, as plain data. docs/artifact-format.md gives the encoding."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray


@dataclass(frozen=True)
class DimValue:
    """The value that a call binds to the entry point's dimension of this index."""

    index: int


@dataclass(frozen=True)
class Coordinate:
    """The rank's position on the mesh axis of this index. No tensor's shape may depend on it."""

    axis: int


@dataclass(frozen=True)
class Arithmetic:
    """Two expressions combined. A division by zero gives zero."""

    operator: Literal["add", "mul", "floordiv", "min", "max"]
    left: Expression
    right: Expression


Expression = int | DimValue | Coordinate | Arithmetic
OPERATORS: Mapping[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda left, right: left // right if right else 0,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Dimension:
    """A dynamic size, bound from a required input: `shape[axis] == scale * value + offset`."""

    name: str
    minimum: int
    maximum: int
    example: int
    input: int
    axis: int
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class TensorSpec:
    """An input or output: dense and row-major. `dtype` is NumPy's or ml_dtypes' name for it."""

    name: str
    dtype: str
    shape: tuple[Expression, ...]
    # An input that has a default may be left out, and is then filled with it.
    default: int | None = None
    # The model writes to this input.
    written: bool = False


@dataclass(frozen=True)
class Buffer:
    """`size` bytes at `offset` in a memory space. `index` picks the tensor, except in the arena."""

    space: Literal["input", "output", "weight", "state", "arena"]
    index: int
    offset: Expression
    size: Expression
    # In the host's memory, for a kernel that falls back, and not in the device's.
    on_host: bool = False


@dataclass(frozen=True)
class Launch:
    """Runs a kernel over the items `[0, work)`, in ranges of at least `grain` items."""

    kernel: int
    buffers: tuple[Buffer, ...]
    scalars: tuple[Expression, ...]
    work: Expression
    grain: Expression
    # For each thread that takes part.
    scratch_bytes: Expression
    # The layer and source line, for profiles.
    label: str
    on_host: bool = False


@dataclass(frozen=True)
class Copy:
    """Each side may be on the host or on the device."""

    source: Buffer
    destination: Buffer
    # Between the host's arena or state and the device, it may only start, as a collective may.
    overlapped: bool = False


class RowCounts(NamedTuple):
    """Makes an all-to-all ragged. Both buffers are int64, with as many counts for each member."""

    # A member's add up to the number of rows that travel, from the start of its block.
    sent: Buffer
    # Receives each member's counts for this one. The rest of a block is undefined.
    received: Buffer
    row_bytes: Expression


@dataclass(frozen=True)
class Collective:
    """Among the ranks that differ only on `axes`, numbered row-major in the order given.

    The buffers share no byte, except that an all-reduce may have the same on both sides.
    """

    # The last two are the ends of a permute of one pair, and have one buffer on both sides.
    kind: Literal[
        "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute", "send", "recv"
    ]
    axes: tuple[int, ...]
    dtype: str
    source: Buffer
    destination: Buffer
    label: str
    combiner: Literal["sum", "prod", "max", "min"] = "sum"
    # A permute's senders and receivers. A member that receives nothing gets zeros.
    pairs: tuple[tuple[int, int], ...] = ()
    counts: RowCounts | None = None
    # It only starts. Until its `Wait`, no step may write its buffers or read its results.
    overlapped: bool = False


@dataclass(frozen=True)
class Wait:
    """Completes the overlapped collective or copy that has this index among the steps."""

    step: int


@dataclass(frozen=True)
class Test:
    """Waits for the earlier steps, and reads one bool from the device."""

    predicate: Buffer


@dataclass(frozen=True)
class Jump:
    """Goes on at the step `target` if the `Test` of this index last read `when`."""

    test: int
    when: bool
    target: int


@dataclass(frozen=True)
class Commit:
    """Waits for the earlier steps. If a check has failed, on any rank, no later step writes."""


@dataclass(frozen=True)
class Turn:
    """Skips the next step, a launch, unless the number of earlier calls leaves this remainder."""

    period: int
    remainder: int


Step = Launch | Copy | Collective | Wait | Test | Jump | Commit | Turn


@dataclass(frozen=True)
class Check:
    """What the error code `1 + index in Plan.checks` means. `where` names the op and its line."""

    kind: Literal["index", "divisor", "finite", "status", "size", "checksum"]
    where: str


@dataclass(frozen=True)
class EntryPoint:
    name: str
    dimensions: tuple[Dimension, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    arena_bytes: Expression
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class State:
    """A tensor that lasts from call to call. Each context has its own."""

    name: str
    dtype: str
    # On one rank.
    shape: tuple[int, ...]
    # It starts as a copy of this weight, or else as zeros.
    initial_weight: int | None


@dataclass(frozen=True)
class Plan:
    # As the user wrote it, such as "cpu:x86-64-v3".
    target: str
    # The device that runs it, such as "cpu".
    device: str
    # "x86_64" or "aarch64", and LLVM's names for the extensions that the code uses.
    architecture: str
    features: tuple[str, ...]
    # The symbols of the kernels in the code, and then of those that fall back.
    kernels: tuple[str, ...]
    checks: tuple[Check, ...]
    states: tuple[State, ...]
    entry_points: tuple[EntryPoint, ...]
    # Each axis's name and size, major first. A rank is a row-major position.
    mesh: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Weight:
    """A stored tensor, with the names and shapes of the source model's tensors that made it."""

    name: str
    data: NDArray[Any]
    sources: Mapping[str, tuple[int, ...]]
    # With mesh axes, `data[k]` is the shard for the row-major position `k` on them.
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class AbsentWeight:
    """A weight that the artifact leaves out. The section "binding" says how to make it."""

    name: str
    # On one rank.
    byte_count: int


@dataclass(frozen=True)
class Contents:
    plan: Plan
    code: bytes
    weights: Sequence[Weight | AbsentWeight]
    # Named extras: "binding", "summary", "signature", "assets/<file>".
    sections: Mapping[str, bytes]
