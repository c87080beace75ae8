"""What the code of a kernel can reach, on any target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Protocol

from mlir import ir
from mlir.dialects import llvm

from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_dialects.dtypes import I64, DType
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size


class Frame(Protocol):
    # Whether each buffer starts at a multiple of 16 bytes.
    has_aligned_buffers: ClassVar[bool]
    # Whether one instruction rounds an f32 to a bf16.
    rounds_to_bf16: ClassVar[bool]

    @property
    def converts_e4m3(self) -> bool:
        """Whether instructions convert between f32 and E4M3."""

    @property
    def has_exp2(self) -> bool:
        """Whether an instruction raises 2 to the power of an f32."""

    @property
    def index_dtype(self) -> DType:
        """The type of loop variables and offsets."""

    @property
    def ranges(self) -> Ranges: ...

    @property
    def operands(self) -> Mapping[ir.Value, Pointer]: ...

    @property
    def results(self) -> Sequence[Pointer]: ...

    @property
    def result(self) -> Pointer:
        """The last of the kernel's results."""

    def dimension(self, name: str) -> Lanes: ...

    def zeros(self, dtype: DType, count: int) -> Pointer | None:
        """Constant zeros that stand in for padding, where that is cheaper than a branch."""

    def report(self, failed: Lanes, number: int, value: Lanes, bound: Lanes) -> None:
        """Fails the call, through `record_failure`."""

    def for_each_item(self, count: Size, body: Callable[[Lanes], object]) -> None:
        """Runs the body for this thread's share of the kernel's work items."""


def record_failure(error: Pointer, code: Lanes, failed: Lanes, value: Lanes, bound: Lanes) -> None:
    """Writes the error words, if a lane has failed and nothing else in the call has yet."""

    def record() -> None:
        relaxed, none = llvm.AtomicOrdering.monotonic, lanes.constant(0).value
        exchange = llvm.cmpxchg(error.address, none, code.value, relaxed, relaxed)
        earlier = Lanes(llvm.extractvalue(none.type, exchange, [0]), I64)
        culprit = lanes.select(failed, value, -(2**63)).reduce(lanes.maximum)

        def describe() -> None:
            (error + 1).store(culprit)
            (error + 2).store(bound)

        lanes.branch(earlier.equals(0), describe)

    lanes.branch(failed.any(), record)
