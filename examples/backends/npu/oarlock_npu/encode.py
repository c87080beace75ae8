"""From `npu.kernel` to the chip's instructions, which device/chip.h describes."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple

from mlir import ir

from oarlock_compiler.backend import Program, code_module
from oarlock_dialects import operations, sizes
from oarlock_dialects.operations import attribute
from oarlock_dialects.sizes import Size

Opcode = IntEnum(
    "Opcode",
    "PUSH GET SET BRANCH ADD MUL FLOORDIV MIN MAX LOAD STORE MATMUL FILL "
    "VADD VSUB VMUL VDIV VMAX VMIN",
    start=0,
)


class Instruction(NamedTuple):
    opcode: Opcode
    operands: tuple[int, ...]


def image(program: Program) -> bytes:
    """For each kernel: its name in 64 bytes, a count, and four words for each instruction."""
    data = bytearray()
    for name, code in _kernels(program).items():
        data += struct.pack("<64sq", name.encode(), len(code))
        for opcode, operands in code:
            data += struct.pack("<4q", opcode, *(*operands, 0, 0, 0)[:3])
    return bytes(data)


def listing(program: Program) -> str:
    lines = []
    for name, code in _kernels(program).items():
        lines.append(f"{name}:")
        for number, (opcode, operands) in enumerate(code):
            lines.append(" ".join([f"{number:5}", opcode.name.lower(), *map(str, operands)]))
    return "\n".join([*lines, ""])


def _kernels(program: Program) -> dict[str, list[Instruction]]:
    kernels = operations.ops_in(operations.body(code_module(program)))
    return {attribute(kernel, "sym_name"): _Encoder(kernel).code for kernel in kernels}


class _Encoder:
    def __init__(self, kernel: ir.Operation) -> None:
        self.code: list[Instruction] = []
        # A launch's scalars start with an error code, which these kernels never report.
        self._registers = ["", *attribute(kernel, "scalars")]
        self._body(kernel)

    def _body(self, parent: ir.Operation) -> None:
        for op in operations.ops_in(operations.body(parent)):
            tiles = [attribute(tile.owner, "address") for tile in (*op.results, *op.operands)]
            match op.name:
                case "npu.loop":
                    self._loop(op)
                case "npu.load" | "npu.store":
                    for part in ("offset", "strides", "extents"):
                        self._push(*attribute(op, part))
                    self._emit(op.name.removeprefix("npu."), *tiles, attribute(op, "buffer"))
                case "npu.fill":
                    (bits,) = struct.unpack("<I", struct.pack("<f", attribute(op, "value")))
                    self._emit("fill", *tiles, bits)
                case "npu.vector":
                    self._emit("v" + attribute(op, "function"), *tiles)
                case _:
                    self._emit(op.name.removeprefix("npu."), *tiles)

    def _loop(self, loop: ir.Operation) -> None:
        register, counter = len(self._registers), sizes.dimension(attribute(loop, "variable"))
        self._registers.append(attribute(loop, "variable"))
        self._push(0)
        top = len(self.code)
        self._emit("set", register)
        self._push(attribute(loop, "extent")[0] - counter)
        leave = len(self.code)
        self._emit("branch")
        self._body(loop)
        self._push(counter + attribute(loop, "step"), 0)
        self._emit("branch", top)
        self.code[leave] = Instruction(Opcode["BRANCH"], (len(self.code),))
        self._registers.pop()

    def _push(self, *values: Size) -> None:
        def leaf(item: int | str) -> list[Instruction]:
            if isinstance(item, int):
                return [Instruction(Opcode["PUSH"], (item,))]
            return [Instruction(Opcode["GET"], (self._registers.index(item),))]

        def combine(name: str, a: list[Instruction], b: list[Instruction]) -> list[Instruction]:
            return [*a, *b, Instruction(Opcode[name.upper()], ())]

        for value in values:
            self.code += sizes.fold(value, leaf, combine)

    def _emit(self, name: str, *operands: int) -> None:
        self.code.append(Instruction(Opcode[name.upper()], operands))
