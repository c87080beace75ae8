"""Has the CPU's backend compile the kernels that fall back."""

from __future__ import annotations

from oarlock_compiler.backend.base import Backend
from oarlock_compiler.backend.code import declare_kernel, launches_of
from oarlock_compiler.passes.kernels.form_kernels import all_kernels
from oarlock_compiler.passes.placement import FALLBACK, is_fallback, mark_fallback
from oarlock_dialects import operations
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.program import Program


def lower_for_host(program: Program, host: Backend) -> Program | None:
    """A copy of the program in which `host` has lowered just those kernels, if there are any.

    They become declarations in the program itself.
    """
    refused = {name: op for name, op in all_kernels(program).items() if is_fallback(op)}
    if not refused:
        return None
    own = program.copy()
    for op in operations.ops_in(own.module.body):
        if op.name != "func.func" and not op.name.startswith("oar."):
            op.erase()
    for name, kernel in all_kernels(own).items():
        if name in refused:
            del kernel.attributes[FALLBACK]
        else:
            mark_fallback(kernel)
    for passes in host.stages().values():
        for step in passes:
            step.apply(own)
    lowered = all_kernels(own)
    with CONTEXT:
        for name, kernel in refused.items():
            with kernel.location:
                declare_kernel(kernel, launches_of(lowered[name]))
    return own
