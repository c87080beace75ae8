"""What a backend makes of kernels: their code, and how to launch them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlir import ir

from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_dialects.sizes import Size

_CODE = "code"
_LAUNCHES = "oar.launches"
_REUSED = "oar.reused"
_COUNTS = ("work", "grain", "scratch_bytes")


@dataclass(frozen=True)
class Binary:
    """The device's `load_program` gets the code, the architecture and the features."""

    code: bytes
    # The `name` in the device library's table.
    device: str
    architecture: str
    features: tuple[str, ...] = ()
    # What `--dump-dir` keeps of it, by file name.
    files: Mapping[str, bytes] = field(default_factory=dict)
    # The text of the listing, if the code was made from it. That spares a call of `listing`.
    listing: str | None = None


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


def declare_kernel(
    kernel: ir.Operation, launches: Sequence[LaunchShape], *, reused: bool = False
) -> None:
    """Replaces a kernel, whose code has been generated, by a declaration of how to launch it.

    `reused` is for the builders that all backends share, and `oarlock inspect` counts it.
    """
    entries = [
        {
            "symbol": launch.symbol,
            "scalars": tensors.sizes_attribute(launch.scalars),
            **{name: tensors.sizes_attribute([getattr(launch, name)]) for name in _COUNTS},
        }
        for launch in launches
    ]
    added = operations.to_attributes({_LAUNCHES: entries, _REUSED: reused})
    attributes = operations.attributes_of(kernel) | added
    ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(kernel))
    kernel.erase()


def is_declared(kernel: ir.Operation) -> bool:
    return _LAUNCHES in kernel.attributes


def is_reused(kernel: ir.Operation) -> bool:
    return _REUSED in kernel.attributes


def launches_of(kernel: ir.Operation) -> list[LaunchShape]:
    if not is_declared(kernel):
        name = operations.attribute(kernel, "sym_name")
        raise CompileError(
            f"the backend has neither declared nor refused @{name}, "
            f"the kernel of {operations.where(kernel)}"
        )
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


def find_code_module(program: Program) -> ir.Operation | None:
    for op in operations.ops_in(program.module.body):
        if op.name.endswith(".module") and operations.attribute(op, "sym_name") == _CODE:
            return op
    return None


def code_module(program: Program) -> ir.Operation:
    """The nested module that holds the generated code."""
    if (code := find_code_module(program)) is None:
        raise CompileError(f"the module has no @{_CODE}: its kernels have not been generated")
    return code
