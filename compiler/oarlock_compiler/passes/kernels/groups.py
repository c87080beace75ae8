"""The ops of one kernel, while fusion gathers them."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir

from oarlock_compiler.passes.kernels.loops import KernelLoops
from oarlock_dialects import tensors
from oarlock_dialects.rules import Index

# Keeps a kernel's source, and the time to compile it, small.
MOST_OPS = 96


@dataclass(eq=False)
class Group:
    loops: KernelLoops
    # Counts from the last kernel to run.
    number: int
    # The root first, and each op before its operands.
    ops: list[ir.Operation] = field(default_factory=list)
    # For each reduction, the outer loops that it runs inside.
    reduction_scopes: set[tuple[str, ...]] = field(default_factory=set)
    has_contraction: bool = False
    quantizes: bool = False
    # What it stores besides its root.
    side_results: list[ir.Value] = field(default_factory=list)
    # Where it needs each operand of its ops. None is under a guard, or anywhere in memory.
    indices: dict[ir.Value, set[Index | None]] = field(default_factory=dict)

    def reads_in_step(self, value: ir.Value) -> bool:
        """Whether element `i` of the root needs only element `i` of a value that is as large."""
        count = tensors.element_count(value)
        return count == tensors.element_count(self.ops[0].result) and all(
            index is not None and (count == 1 or self.loops.covers(index, value))
            for index in self.indices[value]
        )
