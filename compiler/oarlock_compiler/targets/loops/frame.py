"""What the code of a kernel can reach, on any target."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from mlir import ir

from oarlock_compiler.targets.loops.lanes import Lanes
from oarlock_compiler.targets.loops.memory import Pointer
from oarlock_dialects.dtypes import DType
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size


class Frame(Protocol):
    @property
    def ranges(self) -> Ranges: ...

    @property
    def operands(self) -> Mapping[ir.Value, Pointer]: ...

    @property
    def result(self) -> Pointer: ...

    def dimension(self, name: str) -> Lanes: ...

    def zeros(self, dtype: DType, count: int) -> Pointer:
        """Constant zeros, which stand in for padding so that reading it needs no branch."""

    def report(self, failed: Lanes, number: int, value: Lanes, bound: Lanes) -> None:
        """Records the first failure of the call in the error words."""

    def for_each_item(self, count: Size, body: Callable[[Lanes], object]) -> None:
        """Runs the body for this thread's share of the kernel's work items."""
