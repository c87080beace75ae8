"""What passes tell the user of their decisions. It travels in the IR, on the module.

A remark says that something is slower or wider than the user may expect, and the summary shows it.
An explanation gives the cause of an ordinary decision, and only `oarlock inspect --remarks` does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from mlir import ir

from oarlock_dialects import operations
from oarlock_dialects.program import Program

_REMARKS = "oar.remarks"
_EXPLANATIONS = "oar.explanations"
_pending: dict[int, list[dict[str, str]]] = {}


def remark(program: Program, pass_name: str, op: ir.Operation, message: str) -> None:
    entry = {"pass": pass_name, "where": operations.where(op), "message": message}
    if (pending := _pending.get(id(program))) is not None:
        pending.append(entry)
    else:
        program.set(_REMARKS, [*remarks_of(program), entry])


@contextlib.contextmanager
def gathering_remarks(program: Program) -> Iterator[None]:
    """Stores them all at the end: an attribute cannot grow, and MLIR never frees an old one."""
    if id(program) in _pending:
        yield
        return
    pending = _pending.setdefault(id(program), [])
    try:
        yield
    finally:
        del _pending[id(program)]
        if pending:
            program.set(_REMARKS, [*remarks_of(program), *pending])


def remarks_of(program: Program) -> list[dict[str, str]]:
    return [dict(entry) for entry in program.get(_REMARKS, ())]


def explain(program: Program, pass_name: str, causes: Iterable[tuple[str, str]]) -> None:
    """Each cause is a place, as `operations.where` gives it, and a message."""
    if added := [{"pass": pass_name, "where": where, "message": text} for where, text in causes]:
        program.set(_EXPLANATIONS, [*explanations_of(program), *added])


def explanations_of(program: Program) -> list[dict[str, str]]:
    return [dict(entry) for entry in program.get(_EXPLANATIONS, ())]
