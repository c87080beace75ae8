"""Passes that ask a backend what it does not take."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import Backend, Call
from oarlock_compiler.backend.registry import find_backend
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.kernels.form_kernels import (
    compiled_functions,
    launched_kernels,
    snapshot_stored_value,
)
from oarlock_compiler.passes.kernels.lower_to_linalg import BLOCKS, CONTRACTION
from oarlock_compiler.passes.placement import is_fallback, mark_fallback, mark_launch
from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops import attending
from oarlock_dialects.ops.experts import has_factors
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of


@dataclass(frozen=True)
class _AsksBackend(Pass):
    target: str = "cpu"


@dataclass(frozen=True)
class RefuseProducts(_AsksBackend):
    """Marks the contractions and attention that the backend refuses, before any is laid out."""

    name = "refuse-products"

    def run(self, program: Program) -> None:
        found = [op for op in _ops(program) if has_factors(op) or op.name in attending.FUSED]
        _mark_refused(find_backend(self.target), found)


@dataclass(frozen=True)
class RefuseOps(_AsksBackend):
    """Marks each primitive that the backend refuses with `oar.fallback`, which says why."""

    name = "refuse-ops"

    def run(self, program: Program) -> None:
        for op in _ops(program):
            if op.name == "oar.update":
                snapshot_stored_value(op)
        found = [op for op in _ops(program) if kind_of(op) not in (None, Kind.STORED)]
        _mark_refused(find_backend(self.target), found)


@dataclass(frozen=True)
class RefuseKernels(_AsksBackend):
    """Marks each linalg kernel that the backend refuses, and its launches."""

    name = "refuse-kernels"

    def run(self, program: Program) -> None:
        backend, reasons = find_backend(self.target), {}
        for name, kernel in launched_kernels(program).items():
            if reason := _checked(backend.refuse_kernel(kernel, program)):
                mark_fallback(kernel)
                _make_plain(kernel)
                reasons[name] = reason
        for op in _ops(program) if reasons else ():
            if op.name == "oar.launch" and (name := operations.attribute(op, "kernel")) in reasons:
                principal = f"oar.{name.rpartition('_')[0]}"
                mark_launch(op, [(principal, operations.where(op), reasons[name])])


def _make_plain(kernel: ir.Operation) -> None:
    """The CPU's tiles take padding and codes only as its own passes lay them out."""
    for op in operations.ops_in(operations.body(kernel)):
        if CONTRACTION in op.attributes:
            loads = filter(None, (operations.producer(v, "oar.load") for v in op.operands))
            if BLOCKS in op.attributes or any(operations.attribute(x, "guards") for x in loads):
                del op.attributes[CONTRACTION]
        elif op.name == "oar.flash" and tensors.dtype(op.operands[0]).itemsize == 1:
            raise CompileError(
                f"the CPU has no kernel for {operations.where(op)} in FP8; refuse it in refuse_op"
            )


def _ops(program: Program) -> list[ir.Operation]:
    bodies = map(operations.body, compiled_functions(program))
    return [op for body in bodies for op in operations.ops_in(body)]


def _mark_refused(backend: Backend, ops: list[ir.Operation]) -> None:
    dtypes = backend.chip().dtypes
    for op in ops:
        if is_fallback(op):
            continue
        if kind_of(op) == Kind.CUSTOM:
            _place_custom(backend, op)
            continue
        # Attention's mask is judged by the ops that come to read it.
        operands = list(op.operands)[
            : attending.factor_count(op) if op.name in attending.FUSED else None
        ]
        used = map(tensors.dtype, (*operands, *op.results)) if dtypes is not None else ()
        lacking = (f"the chip has no {dtype}" for dtype in used if dtype not in (dtypes or ()))
        if reason := next(lacking, None) or _checked(backend.refuse_op(op)):
            mark_fallback(op, reason)


def _place_custom(backend: Backend, op: ir.Operation) -> None:
    call = Call.of(op)
    if call.language in backend.custom_languages:
        return
    if call.library is None:
        raise CompileError(
            f"{operations.where(op)}: the custom kernel {call.prototype.name} is in CUDA, which "
            "this target cannot build; choose cuda or simt, or bind a function of a C library"
        )
    mark_fallback(op, f"{call.prototype.name} is a function of the C library {call.library}")


def _checked(reason: object) -> str | None:
    if reason is None or (isinstance(reason, str) and reason):
        return reason
    raise CompileError(f"a backend refuses with a reason or takes with None, not with {reason!r}")
