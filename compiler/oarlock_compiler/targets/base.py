"""What the pipeline needs of a target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_dialects.sizes import Size

_CODE = "code"
_LAUNCHES = "oar.launches"
_COUNTS = ("work", "grain", "scratch_bytes")


@dataclass(frozen=True)
class Binary:
    code: bytes
    device: str
    architecture: str
    features: tuple[str, ...]
    # What `--dump-dir` keeps of it, by file name.
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class LaunchShape:
    """How to launch one function of a kernel. A kernel's launches run in order.

    The buffers are the kernel's operands and then its results. The scalars are the error code of
    its first check, and then `scalars`. A function is chosen by size through `work` that may be 0.
    """

    symbol: str
    scalars: tuple[Size, ...]
    work: Size
    grain: Size = 1
    scratch_bytes: Size = 0


def declare_kernel(kernel: ir.Operation, launches: Sequence[LaunchShape]) -> None:
    """Replaces a kernel, whose code has been generated, by a declaration of how to launch it."""
    entries = [
        {
            "symbol": launch.symbol,
            "scalars": tensors.sizes_attribute(launch.scalars),
            **{name: tensors.sizes_attribute([getattr(launch, name)]) for name in _COUNTS},
        }
        for launch in launches
    ]
    attributes = {**operations.attributes_of(kernel), _LAUNCHES: operations.to_attribute(entries)}
    ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(kernel))
    kernel.erase()


def launches_of(kernel: ir.Operation) -> list[LaunchShape]:
    return [
        LaunchShape(
            entry["symbol"],
            entry["scalars"],
            **{name: entry[name][0] for name in _COUNTS},
        )
        for entry in operations.attribute(kernel, _LAUNCHES)
    ]


def new_code_module(program: Program, kind: str) -> ir.Operation:
    """`kind` is the name of the op."""
    name = operations.to_attributes({"sym_name": _CODE})
    with ir.InsertionPoint(program.module.body):
        code = ir.Operation.create(kind, attributes=name, regions=1).operation
    code.regions[0].blocks.append()
    return code


def code_module(program: Program) -> ir.Operation:
    """The nested module that holds the generated code."""
    for op in operations.ops_in(program.module.body):
        if op.name.endswith(".module") and operations.attribute(op, "sym_name") == _CODE:
            return op
    raise CompileError(f"the module has no @{_CODE}: its kernels have not been generated")


class Target(Protocol):
    # The last stage, which is text and not IR, and its file name's suffix.
    listing_stage: ClassVar[str]
    listing_suffix: ClassVar[str]

    def fused_passes(self) -> Sequence[Pass]:
        """Claim the fused ops that the target has kernels for. The others are decomposed."""

    def layout_passes(self) -> Sequence[Pass]:
        """Run on the graph of primitives, before work on weights is hoisted."""

    def stages(self) -> Mapping[str, Sequence[Pass]]:
        """The passes that lead from the stage `plan` to each of the target's own stages."""

    def require_tools(self) -> None:
        """Refuses at once if `binary` would lack a program or a library."""

    def listing(self, program: Program) -> str: ...

    def binary(self, program: Program) -> Binary: ...
