"""What the pipeline needs of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from oarlock_compiler.backend.chip import Chip
from oarlock_compiler.backend.code import Binary
from oarlock_compiler.backend.stages import Pipeline
from oarlock_compiler.custom.kernel import Kernel
from oarlock_compiler.passes.base import Pass
from oarlock_dialects.program import Program

API_VERSION = 1


@dataclass(frozen=True)
class Backend(ABC):
    """An entry point of the group `oarlock.backends` names a subclass.

    The first line of its docstring is shown by `oarlock backend list`. Every method refuses by
    raising `CompileError`.
    """

    # The `API_VERSION` that it was written for, as a literal.
    api_version: ClassVar[int]
    # The last stage, which is text and not IR, and its file name's suffix.
    listing_stage: ClassVar[str] = "source"
    listing_suffix: ClassVar[str] = ".txt"
    # The target that runs what it refuses.
    fallback_target: ClassVar[str] = "cpu"
    # The custom kernels that its stages build, of "c" and "cuda". Those in C otherwise fall back.
    custom_languages: ClassVar[tuple[str, ...]] = ()
    # Whether its kernels may store several results, each from a generic of its own.
    stores_several_results: ClassVar[bool] = False
    # Whether an elementwise kernel or a scatter may be given an operand's memory for a result.
    overwrites_operands: ClassVar[bool] = False
    # If it needs a variant, the one that `oarlock backend list` examines.
    example_variant: ClassVar[str] = ""

    # What follows the colon in the target's name, if anything does.
    variant: str = ""

    @abstractmethod
    def chip(self) -> Chip: ...

    def refuse_op(self, op: ir.Operation) -> str | None:
        """Why an op must run on the CPU, or None if the chip takes it.

        It is asked about `oar.attention` and `oar.attention_gradient`, which are decomposed if no
        pass claims them, and about the primitives. Views and `oar.full` join any kernel, and come
        here only if they are stored.
        """
        return None

    def refuse_kernel(self, kernel: ir.Operation, program: Program) -> str | None:
        """The same for a whole kernel in linalg, whose addresses are known."""
        return None

    def kernels(self) -> Sequence[Kernel]:
        """Custom kernels for every model. The user's come first, and these need not match."""
        return []

    def fused_passes(self) -> Sequence[Pass]:
        """Claim the fused ops that the chip has kernels for. The others are decomposed."""
        return []

    def layout_passes(self) -> Sequence[Pass]:
        """Run on the graph of primitives, before work on weights is hoisted."""
        return []

    @abstractmethod
    def stages(self) -> Mapping[str, Sequence[Pass]]:
        """The passes that lead from the stage `plan` to each of the backend's own stages.

        They must call `declare_kernel` for each of `launched_kernels`.
        """

    def edit_pipeline(self, pipeline: Pipeline) -> None:
        """Adds, replaces or removes passes anywhere else."""
        return None

    def require_tools(self) -> None:
        """Refuses at once if `binary` would lack a program or a library."""
        return None

    @abstractmethod
    def listing(self, program: Program) -> str:
        """The code as text, for `--emit` and `--dump-dir`."""

    @abstractmethod
    def binary(self, program: Program) -> Binary: ...
