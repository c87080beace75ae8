"""Calls a function of a C library, through a table that the device fills when it loads the code."""

from __future__ import annotations

import platform
from typing import Any

from mlir import ir
from mlir.dialects import llvm

from oarlock_compiler.backend import Call, Parameter, require_function
from oarlock_compiler.targets.cpu.frame import Frame
from oarlock_compiler.targets.loops import lanes
from oarlock_compiler.targets.loops.custom_arguments import has_work, if_sizes_fit, number
from oarlock_compiler.targets.loops.lanes import Lanes, lanes_type
from oarlock_compiler.targets.loops.memory import Pointer, pointer_type
from oarlock_dialects import dtypes, operations
from oarlock_dialects.dtypes import F32, I32, I64
from oarlock_dialects.sizes import Size

# docs/artifact-format.md describes both.
_NAMES, _SLOTS = "oar_import_names", "oar_imports"


class Imports:
    def __init__(self) -> None:
        self._slots: dict[tuple[str, str], int] = {}

    def address(self, library: str, function: str) -> ir.Value:
        slot = self._slots.setdefault((library, function), len(self._slots))
        table = Pointer(llvm.mlir_addressof(pointer_type(), _SLOTS), I64)
        return llvm.load(pointer_type(), (table + slot).address)

    def define(self) -> None:
        if not self._slots:
            return
        names = "".join(f"{library}\0{function}\0" for library, function in self._slots) + "\0"
        exported, count = ir.Attribute.parse("#llvm.linkage<external>"), len(self._slots)
        text = ir.Type.parse(f"!llvm.array<{len(names.encode())} x i8>")
        llvm.GlobalOp(text, _NAMES, exported, value=ir.StringAttr.get(names), constant=True)
        zeros = ir.Attribute.parse(f"dense<0> : tensor<{count}xi64>")
        llvm.GlobalOp(ir.Type.parse(f"!llvm.array<{count} x i64>"), _SLOTS, exported, value=zeros)


def has_imports(code: ir.Operation) -> bool:
    body = operations.ops_in(operations.body(code))
    return any(operations.attribute(op, "sym_name") == _SLOTS for op in body)


def build_custom_kernel(
    frame: Frame, kernel: ir.Operation, call: Call, imports: Imports
) -> tuple[Size, Size]:
    library, name, status = call.library, call.prototype.name, call.prototype.status
    assert library is not None, "the CPU takes only C"
    # Another processor's library cannot be loaded here, and is checked with the artifact.
    if frame.processor.architecture == platform.machine():
        require_function(library, name)
    buffers = [pointer.address for pointer in (*frame.operands.values(), *frame.results)]

    def argument(parameter: Parameter, value: Any) -> ir.Value:
        if parameter.is_pointer:
            return buffers[value] if value >= 0 else llvm.mlir_zero(pointer_type())
        wide = number(frame, value, as_float=parameter.dtype.kind == "f")
        if parameter.dtype == F32:
            return wide.cast("arith.truncf", F32).value
        # Narrower integers travel in 32 bits, extended, which a value that fits already is.
        return (wide if parameter.dtype.itemsize == 8 else wide.resize(I32)).value

    def invoke() -> None:
        operands = [imports.address(library, name), *(argument(*pair) for pair in call.arguments())]
        attributes = {
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        }
        results = [] if status is None else [lanes_type(dtypes.signless(status))]
        op = ir.Operation.create("llvm.call", results, operands, attributes)
        if status is not None:
            code = Lanes(op.result, dtypes.signless(status))
            is_unsigned = status.kind == "u" and status.itemsize < 8
            code = code.cast("arith.extui", I64) if is_unsigned else code.resize(I64)
            check = len(call.limits(frame.ranges))
            frame.report(code.compare("ne", 0), check, code, lanes.constant(0))

    if_sizes_fit(frame, call, invoke)
    return has_work(kernel), 1
