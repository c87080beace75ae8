"""How large a program may be. docs/limits.md states these, and those of the runtime."""

from __future__ import annotations

from oarlock_dialects.errors import CompileError

MOST_OPS = 500_000
# Of what the runtime sees: OAR_MAX_RANK.
MOST_OUTER_AXES = 16
# Lowering may double a tensor's axes, and NumPy, which prepares the weights, takes 64.
MOST_AXES = 32
MOST_IR_BYTES = 500_000_000
MOST_NESTING = 100
# safetensors' own, and so an artifact's too.
MOST_HEADER_BYTES = 100_000_000


def check_op_count(count: int) -> None:
    if count > MOST_OPS:
        raise CompileError(f"the program has {count:,} ops, and the limit is {MOST_OPS:,}")
