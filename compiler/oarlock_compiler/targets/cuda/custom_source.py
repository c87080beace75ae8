"""Puts users' CUDA into the generated file.

Each source goes last, in a namespace of its own, where its `__global__` functions are device
functions. Oarlock's kernels call them, since only those have the parameters that a device passes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from mlir import ir

from oarlock_compiler.backend import Call
from oarlock_compiler.targets.gpu.custom_kernel import CALL
from oarlock_dialects import operations
from oarlock_dialects.operations import attribute

_PLACE = ("u64 block", "u64 x", "u64 y", "u64 z")


def custom_calls(module: ir.Operation) -> dict[str, Call]:
    """By the name of the function that stands for each."""
    found = (op for op in operations.nested_ops(module) if CALL in op.attributes)
    return {attribute(op, "callee"): Call.from_fields(attribute(op, CALL)) for op in found}


def declarations(calls: dict[str, Call]) -> Iterator[str]:
    return (f"{_head(name, call)};\n" for name, call in calls.items())


def definitions(calls: dict[str, Call]) -> Iterator[str]:
    spaces: dict[tuple[str | None, str], str] = {}
    for name, call in calls.items():
        is_flat = str(call.blocks[1:] == (1, 1)).lower()
        geometry = f"custom::Launch<{', '.join(map(str, call.threads))}, {is_flat}>"
        if (key := (call.cuda, geometry)) not in spaces:
            spaces[key] = f"source{len(spaces)}"
            yield _namespace(spaces[key], geometry, call)
        arguments = (
            "nullptr" if parameter.is_pointer and value < 0 else f"({parameter.spelling})a{number}"
            for number, (parameter, value) in enumerate(call.arguments())
        )
        yield (
            f"{_head(name, call)} {{\n"
            f"  {geometry}::enter(block, x, y, z);\n"
            f"  {spaces[key]}::{call.prototype.name}({', '.join(arguments)});\n"
            f"  custom::leave({math.prod(call.threads)});\n"
            "}\n"
        )


def _head(name: str, call: Call) -> str:
    parameters = (
        f"{'void*' if p.is_pointer else 'double' if p.dtype.kind == 'f' else 'u64'} a{number}"
        for number, (p, value) in enumerate(call.arguments())
        if not (p.is_pointer and value < 0)
    )
    return f"OAR_DEVICE void {name}({', '.join((*_PLACE, *parameters))})"


def _namespace(name: str, geometry: str, call: Call) -> str:
    assert call.cuda is not None
    # With C's linkage, a name would be shared by all the namespaces.
    source = re.sub(r'\bextern\s*"C"', 'extern "C++"', call.cuda)
    macros = dict.fromkeys(re.findall(r"^\s*#\s*define\s+(\w+)", source, re.MULTILINE))
    return "\n".join(
        [
            f"namespace {name} {{",
            f"typedef {geometry} OarLaunch;",
            f'#line 1 "{call.prototype.name}.cu"',
            source,
            "",
            '#line 1 "the call of a custom kernel"',
            *(f"#undef {macro}" for macro in macros),
            "}\n",
        ]
    )
