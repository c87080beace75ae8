"""What passes tell the user of their decisions. Remarks travel in the IR, as `oar.remarks`."""

from __future__ import annotations

from mlir import ir

from oarlock_dialects import operations
from oarlock_dialects.program import Program

_REMARKS = "oar.remarks"


def remark(program: Program, pass_name: str, op: ir.Operation, message: str) -> None:
    entry = {"pass": pass_name, "where": operations.where(op), "message": message}
    program.set(_REMARKS, [*remarks_of(program), entry])


def remarks_of(program: Program) -> list[dict[str, str]]:
    return [dict(entry) for entry in program.get(_REMARKS, ())]
