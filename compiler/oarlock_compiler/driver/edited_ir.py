"""The last guard against IR that verifies, but is not what its stage or a pass expects.

Passes assume what the earlier ones leave, and a file can hold anything.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_dialects import _native, operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

_VERDICT = "the IR is malformed, is of another stage, or has met a fault in Oarlock"


@contextlib.contextmanager
def explaining_faults(*refusals: type[Exception]) -> Iterator[None]:
    """Makes any exception but these a `CompileError` that names the pass and the op at hand."""
    try:
        yield
    except (CompileError, MemoryError, OSError, Warning):
        raise
    except Exception as error:
        if isinstance(error, refusals):
            raise
        cause = traceback.format_exception_only(error)[0].partition("\n")[0]
        raise CompileError(f"{_place(error)}{_VERDICT} ({cause:.200})") from error


@contextlib.contextmanager
def blaming(file: object, refusal: type[Exception]) -> Iterator[None]:
    """Puts the file's name before each error about its program, and raises that as a `refusal`."""
    try:
        with explaining_faults(refusal):
            yield
    except (CompileError, refusal) as error:
        has_program = any(_locals_of(each, Program) for each in (error, error.__context__) if each)
        has_program = has_program or _VERDICT in str(error)
        prefix = f"{file}: " if has_program and str(file) not in str(error) else ""
        raise refusal(f"{prefix}{error}") from error.__cause__


@contextlib.contextmanager
def exiting_on_crash(file: object) -> Iterator[None]:
    """For a command. MLIR's own passes assert what they assume, and no exception leaves them."""
    message = f"error: {file}: MLIR stopped: {_VERDICT}\n"
    _native.exit_on_crash(message.encode(errors="replace").decode())
    try:
        yield
    finally:
        _native.exit_on_crash("")


def _locals_of(error: BaseException, kind: type[Any]) -> list[Any]:
    """Of the frames that the error left, the innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = (value for frame in reversed(frames) for value in frame.f_locals.values())
    return [value for value in values if isinstance(value, kind)]


def _place(error: BaseException) -> str:
    # A frame may still hold an op that was erased, and reading that one would crash.
    alive = {
        op
        for program in {id(each): each for each in _locals_of(error, Program)}.values()
        for op in operations.nested_ops(program.module.operation)
    }
    parts = [f"in {step}: " for step in _locals_of(error, Pass)[-1:]]
    for op in _locals_of(error, ir.Operation):
        with contextlib.suppress(RuntimeError, UnicodeError):
            if op in alive:
                return "".join(parts) + f"at {operations.where(op)}: "
    return "".join(parts)
