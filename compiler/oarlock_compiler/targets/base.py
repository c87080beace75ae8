"""What the pipeline needs of a target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_dialects import tensors
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program
from oarlock_dialects.sizes import Size


@dataclass(frozen=True)
class Binary:
    code: bytes
    device: str
    architecture: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class LaunchShape:
    """How to launch a kernel. A target records it on the kernel's declaration.

    A kernel's buffers are its operands and then its result. Its scalars are the error code of its
    first check, and then `scalars`.
    """

    scalars: tuple[Size, ...]
    work: Size
    grain: Size
    scratch_bytes: Size

    def record(self, kernel: ir.Operation) -> None:
        kernel.attributes["oar.scalars"] = tensors.sizes_attribute(self.scalars)
        for name in ("work", "grain", "scratch_bytes"):
            kernel.attributes[f"oar.{name}"] = tensors.sizes_attribute([getattr(self, name)])

    @staticmethod
    def of(kernel: ir.Operation) -> LaunchShape:
        counts = (
            attribute(kernel, f"oar.{name}")[0] for name in ("work", "grain", "scratch_bytes")
        )
        return LaunchShape(attribute(kernel, "oar.scalars"), *counts)


class Target(Protocol):
    def layout_passes(self) -> Sequence[Pass]:
        """Run on the graph of primitives, before work on weights is hoisted."""

    def stages(self) -> Mapping[str, Sequence[Pass]]:
        """The passes that lead from the stage `plan` to each of the target's own stages."""

    def assembly(self, program: Program) -> str: ...

    def binary(self, program: Program) -> Binary: ...
