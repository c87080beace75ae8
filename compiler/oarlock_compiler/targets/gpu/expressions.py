"""Scalar ops as C expressions.

Integers are held unsigned, so that they wrap as MLIR's do, and are cast where the sign matters.
Floats narrower than f32 are held as their bits.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np
from mlir import ir
from mlir.dialects import arith

from oarlock_compiler.targets.gpu.spellings import Spellings
from oarlock_dialects import operations
from oarlock_dialects.dtypes import Number
from oarlock_dialects.errors import CompileError

_TYPES = {
    "i1": "bool", "i8": "u8", "i16": "u16", "i32": "u32", "i64": "u64", "index": "u32",
    "f8E4M3FN": "u8", "f16": "u16", "bf16": "u16", "f32": "float", "f64": "double",
}  # fmt: skip
_NARROW_FLOATS = ("f8E4M3FN", "f16", "bf16")
_BITS = {"bool": 1, "u8": 8, "u16": 16, "u32": 32, "u64": 64, "float": 32, "double": 64}
_OPERATORS = {
    "addf": "+", "subf": "-", "mulf": "*", "divf": "/",
    "addi": "+", "subi": "-", "muli": "*", "divui": "/", "remui": "%",
    "andi": "&", "ori": "|", "xori": "^", "shli": "<<", "shrui": ">>",
}  # fmt: skip
_SIGNED_OPERATORS = {"divsi": "/", "remsi": "%", "shrsi": ">>"}
_CHOICES = {"maxui": ">", "minui": "<", "maxsi": ">", "minsi": "<"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGNED_CASTS = ("extsi", "sitofp")
_PLAIN_CASTS = ("extui", "uitofp", "trunci", "index_castui", "extf", "truncf")


def element_type(kind: ir.Type) -> ir.Type:
    return kind.element_type if isinstance(kind, ir.VectorType) else kind


def c_type(kind: ir.Type) -> str:
    """Of a number, or of each lane of a vector."""
    name = str(element_type(kind))
    if name not in _TYPES:
        raise CompileError(f"the type {kind} cannot be printed as source")
    return _TYPES[name]


def size_of(name: str) -> int:
    return -(-_BITS[name] // 8)


def signed(text: str, name: str) -> str:
    if (number := re.fullmatch(r"(\d+)u(l*)", text)) and int(number[1]) < 2**31:
        return number[1] + number[2]
    return f"-(i32){text}" if name == "bool" else f"(i{name[1:]}){text}"


def literal(number: Number, kind: ir.Type, spellings: Spellings) -> str:
    name = c_type(kind)
    suffix = "u" + spellings.long_suffix * (_BITS[name] == 64)
    if name == "bool":
        return "true" if number else "false"
    if name in ("float", "double"):
        value = np.float32(number) if name == "float" else np.float64(number)
        if math.isfinite(value):
            text = f"{value!s}{'f' * (name == 'float')}"
            return f"({text})" if text.startswith("-") else text
        bits = f"0x{value.view(f'u{value.itemsize}'):x}{suffix}"
        return spellings.bit_cast.format(type=name, from_type=f"u{_BITS[name]}", value=bits)
    if isinstance(number, float):
        raise CompileError(f"a constant of the type {kind} cannot be printed as source")
    unsigned = int(number) % 2 ** _BITS[name]
    if name in ("u8", "u16"):
        return f"({name}){unsigned}"
    return f"(-{-number}{suffix})" if number < 0 else f"{unsigned}{suffix}"


def expression(op: ir.Operation, operands: Sequence[str], spellings: Spellings) -> str:
    """The result's value. Its variable's type does the last conversion."""
    result = c_type(op.results[0].type)
    source = c_type(op.operands[0].type) if operands else result
    types = [str(element_type(value.type)) for value in (*op.operands, *op.results)]
    narrow = [kind for kind in types if kind in _NARROW_FLOATS]
    name = op.name.removeprefix("arith.")
    if name in ("extf", "truncf") and len(narrow) == 2:
        # MLIR merges two conversions by way of f32.
        wide = spellings.ops[f"arith.extf {narrow[0]}"].format(*operands)
        return spellings.ops[f"arith.truncf {narrow[1]}"].format(wide)
    for key in (f"{op.name} {next(iter(narrow), result)}", op.name):
        if key in spellings.ops:
            return spellings.ops[key].format(*operands)
    match name:
        case "sitofp" | "uitofp" if narrow:
            # MLIR merges the two roundings of such a cast, and PyTorch does not.
            wide = f"(float){_arithmetic(name, operands, source, 'float')}"
            return spellings.ops[f"arith.truncf {narrow.pop()}"].format(wide)
        case "select":
            return "{} ? {} : {}".format(*operands)
        case "negf":
            return f"-{operands[0]}"
        case "bitcast" if result == source:
            return operands[0]
        case "bitcast":
            return spellings.bit_cast.format(type=result, from_type=source, value=operands[0])
        case "cmpi":
            predicate = arith.CmpIPredicate(operations.attribute(op, "predicate")).name
            left, right = (signed(x, source) if predicate[0] == "s" else x for x in operands)
            return f"{left} {_RELATIONS[predicate[-2:]]} {right}"
        case "cmpf":
            predicate = arith.CmpFPredicate(operations.attribute(op, "predicate")).name
            return _compare_floats(predicate.lower(), *operands)
    text = None if narrow else _arithmetic(name, operands, source, result)
    if text is None:
        raise CompileError(f"{operations.where(op)}: {op.name} cannot be printed as source")
    return f"({text}) & 1" if result == "bool" and name[:-1] not in ("and", "or", "xor") else text


def _arithmetic(name: str, operands: Sequence[str], source: str, result: str) -> str | None:
    if name in _OPERATORS:
        # C would promote a narrow integer to a signed one, which must not overflow.
        widened = "(u32)" * (source in ("u8", "u16"))
        return f"{widened}{operands[0]} {_OPERATORS[name]} {operands[1]}"
    if name in _SIGNED_OPERATORS:
        return (
            f"{signed(operands[0], source)} {_SIGNED_OPERATORS[name]} {signed(operands[1], source)}"
        )
    if name in _CHOICES:
        left, right = (signed(x, source) if name.endswith("si") else x for x in operands)
        return f"{left} {_CHOICES[name]} {right} ? {operands[0]} : {operands[1]}"
    if name == "math.absi":
        return f"{signed(operands[0], source)} < 0 ? -{operands[0]} : {operands[0]}"
    if name == "fptosi":
        return signed(operands[0], result)
    if name in _SIGNED_CASTS:
        return signed(operands[0], source)
    return operands[0] if name in _PLAIN_CASTS else None


def _compare_floats(predicate: str, left: str, right: str) -> str:
    ordered = {f"o{name}": f"{left} {sign} {right}" for name, sign in _RELATIONS.items()}
    ordered["one"] = f"{left} < {right} || {left} > {right}"
    ordered["ord"] = f"{left} == {left} && {right} == {right}"
    if predicate in ordered:
        return ordered[predicate]
    opposite = {"ueq": "one", "une": "oeq", "ult": "oge", "ule": "ogt", "ugt": "ole", "uge": "olt"}
    return f"!({ordered[opposite.get(predicate, 'ord')]})"
