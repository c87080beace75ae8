"""The request to detect silent data corruption. docs/corruption.md describes the checks."""

from __future__ import annotations

from mlir import ir

from oarlock_compiler.artifact.words import WordWriter
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program

SECTION = "corruption"
DEFAULT_PERIOD = 16
# On a launch: a period and a remainder. It runs only when the calls so far leave that remainder.
TURN = "oar.sampled"

_ATTRIBUTE = "oar.detect_corruption"
_LONGEST_PERIOD = 1 << 20
_VERSION = 1


def checked_period(setting: object) -> int | None:
    """From `detect_corruption`: the most calls that it takes to check every matmul."""
    if isinstance(setting, bool):
        return DEFAULT_PERIOD if setting else None
    if type(setting) is not int or not 1 <= setting <= _LONGEST_PERIOD:
        raise CompileError(
            f"detect_corruption must be True, False or a number N from 1 to {_LONGEST_PERIOD}, "
            f"to check one matmul in N; not {setting!r:.80}"
        )
    return setting


def record_period(program: Program, period: int | None) -> None:
    if period is None:
        return
    if program.get("oar.stage", "import") not in ("import", "graph"):
        raise CompileError(
            f"the kernels of a module at the stage {program.get('oar.stage')} are settled; "
            "start from the stage graph to detect corruption"
        )
    program.set(_ATTRIBUTE, period)


def period_of(program: Program) -> int | None:
    return checked_period(program.get(_ATTRIBUTE, False))


def turn_of(launch: ir.Operation) -> tuple[int, int] | None:
    turn: tuple[int, int] | None = attribute(launch, TURN)
    return turn


def encode_section(period: int) -> bytes:
    words = WordWriter()
    words.integer(_VERSION)
    words.integer(period)
    return bytes(words.data)
