"""Reads the C declaration of a custom kernel's function."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

import numpy as np

from oarlock_dialects.dtypes import DType
from oarlock_dialects.errors import CompileError

_NAME = r"[A-Za-z_]\w*"
# As on 64-bit Linux.
_TYPES = {
    "bool": "bool", "float": "float32", "double": "float64",
    "signed char": "int8", "short": "int16", "int": "int32", "long": "int64", "long long": "int64",
    "unsigned char": "uint8", "unsigned short": "uint16", "unsigned": "uint32",
    "unsigned int": "uint32", "unsigned long": "uint64", "unsigned long long": "uint64",
    "size_t": "uint64",
    **{f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_TYPE_WORDS = {"void", *(word for name in _TYPES for word in name.split())}
_QUALIFIERS = ("const", "restrict", "__restrict", "__restrict__")


@dataclass(frozen=True)
class Parameter:
    # Without `const` and `*`.
    type_name: str
    is_pointer: bool
    # Whether a pointer's elements are.
    is_const: bool
    # For messages: its name, or else its position.
    label: str

    @property
    def dtype(self) -> DType:
        return np.dtype(_TYPES[self.type_name])

    @property
    def spelling(self) -> str:
        return f"{'const ' * self.is_const}{self.type_name}{' *' * self.is_pointer}"

    def points_to(self, dtype: DType) -> bool:
        return self.type_name == "void" or self.dtype == dtype


@dataclass(frozen=True)
class Prototype:
    name: str
    parameters: tuple[Parameter, ...]
    # The type of a result that is 0 on success, if it has one.
    status: DType | None


@functools.cache
def parse_prototype(text: str) -> Prototype:
    found = re.fullmatch(rf"\s*([\w\s]+?)\s+({_NAME})\s*\(([\w\s,*]*)\)\s*;?\s*", text, re.ASCII)
    if found is None:
        raise CompileError(
            f"{text!r:.200} is not a C declaration such as 'void f(const float *, float *, int)'"
        )
    result, name, listed = (
        " ".join(found[1].split()).removeprefix("__global__ "),
        *found.groups()[1:],
    )
    status = np.dtype(_TYPES[result]) if result in _TYPES else None
    if result != "void" and (status is None or status.kind not in "iu"):
        raise CompileError(f"{name} must return void or an integer status, not {result}")
    items = [] if listed.strip() in ("", "void") else listed.split(",")
    parameters = (_parameter(item, position, name) for position, item in enumerate(items, 1))
    return Prototype(name, tuple(parameters), status)


def _parameter(text: str, position: int, function: str) -> Parameter:
    words = [word for word in text.replace("*", " ").split() if word not in _QUALIFIERS]
    label = words.pop() if words[1:] and words[-1] not in _TYPE_WORDS else str(position)
    type_name, stars = " ".join(words), text.count("*")
    if stars > 1 or not (type_name in _TYPES or (type_name == "void" and stars)):
        raise CompileError(
            f"the parameter {text.strip()!r} of {function} must be a number or a pointer, in the "
            "types of C or <stdint.h>; write int for an enum, and void * for other elements"
        )
    is_const = bool(stars) and "const" in text.partition("*")[0].split()
    return Parameter(type_name, bool(stars), is_const, label)
