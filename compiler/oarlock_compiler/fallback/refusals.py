"""Passes that ask a backend what it does not take."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend import Backend
from oarlock_compiler.backend.registry import find_backend
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.kernels.form_kernels import (
    compiled_functions,
    launched_kernels,
    snapshot_stored_value,
)
from oarlock_compiler.passes.placement import is_fallback, mark_fallback, mark_launch
from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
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
        found = [op for op in _ops(program) if has_factors(op) or op.name == "oar.attention"]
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
                reasons[name] = reason
        for op in _ops(program) if reasons else ():
            if op.name == "oar.launch" and (name := operations.attribute(op, "kernel")) in reasons:
                principal = f"oar.{name.rpartition('_')[0]}"
                mark_launch(op, [(principal, operations.where(op), reasons[name])])


def _ops(program: Program) -> list[ir.Operation]:
    bodies = map(operations.body, compiled_functions(program))
    return [op for body in bodies for op in operations.ops_in(body)]


def _mark_refused(backend: Backend, ops: list[ir.Operation]) -> None:
    dtypes = backend.chip().dtypes
    for op in ops:
        if is_fallback(op):
            continue
        used = map(tensors.dtype, (*op.operands, *op.results)) if dtypes is not None else ()
        lacking = (f"the chip has no {dtype}" for dtype in used if dtype not in (dtypes or ()))
        if reason := next(lacking, None) or _checked(backend.refuse_op(op)):
            mark_fallback(op, reason)


def _checked(reason: object) -> str | None:
    if reason is None or (isinstance(reason, str) and reason):
        return reason
    raise CompileError(f"a backend refuses with a reason or takes with None, not with {reason!r}")
