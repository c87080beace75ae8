"""How one `oar.custom` calls its function, as the targets read it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir

from oarlock_compiler.custom.prototype import Parameter, Prototype, parse_prototype
from oarlock_dialects import operations, sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.custom import CUSTOM
from oarlock_dialects.program import returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.sizes import Size

NULL = -1
MOST_BLOCKS = 2**31 - 1
_FIELDS = ("prototype", "values", "library", "cuda", "blocks", "threads")


@dataclass(frozen=True)
class Limit:
    """A size that each call must check, since its range does not keep it in bounds."""

    size: Size
    least: int
    most: int
    what: str


@dataclass(frozen=True)
class Call:
    prototype: Prototype
    # For a pointer, the number of a buffer or `NULL`. For any other parameter, a size or a float.
    values: tuple[Size | float, ...]
    library: str | None
    cuda: str | None
    blocks: tuple[Size, ...]
    threads: tuple[int, ...]

    @staticmethod
    def of(op: ir.Operation) -> Call:
        if "prototype" not in op.attributes:
            origin = operations.attribute(op, "origin")
            raise CompileError(f"{operations.where(op)}: no kernel has been bound to {origin}")
        fields = {name: operations.from_attribute(a) for name, a in Call.attributes(op).items()}
        return Call.from_fields(fields)

    @staticmethod
    def attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
        return {name: op.attributes[name] for name in _FIELDS if name in op.attributes}

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> Call:
        prototype, given = parse_prototype(fields["prototype"]), fields["values"]
        if len(given) != len(prototype.parameters) or not all(
            map(_suits, prototype.parameters, given)
        ):
            raise CompileError(
                f"the values of a call do not suit the prototype of {prototype.name}"
            )
        values = tuple(value[0] if isinstance(value, tuple) else value for value in given)
        geometry = (fields.get(name, ()) for name in ("blocks", "threads"))
        return Call(prototype, values, fields.get("library"), fields.get("cuda"), *geometry)

    @property
    def language(self) -> str:
        return "c" if self.cuda is None else "cuda"

    def arguments(self) -> Iterator[tuple[Parameter, Any]]:
        return zip(self.prototype.parameters, self.values, strict=True)

    def limits(self, ranges: Ranges) -> list[Limit]:
        """They are the launch's first checks, and the status is the next."""
        wanted = [
            Limit(value, *bounds_of(parameter), f"the {parameter.type_name} {parameter.label}")
            for parameter, value in self.arguments()
            if not parameter.is_pointer and parameter.dtype.kind != "f"
        ]
        wanted += [Limit(size, 0, MOST_BLOCKS, "the grid") for size in self.blocks]
        wanted.append(Limit(sizes.product(self.blocks), 0, MOST_BLOCKS, "the grid"))
        return [limit for limit in dict.fromkeys(wanted) if not _is_proved(limit, ranges)]


def bounds_of(parameter: Parameter) -> tuple[int, int]:
    if parameter.dtype.kind == "b":
        return 0, 1
    limits = np.iinfo(parameter.dtype)
    return limits.min, min(limits.max, 2**63 - 1)


def custom_op(kernel: ir.Operation) -> ir.Operation | None:
    """The call that a kernel makes, if it is a custom one."""
    return operations.producer(returned(kernel)[0], CUSTOM)


def _suits(parameter: Parameter, value: object) -> bool:
    if parameter.is_pointer:
        return isinstance(value, int)
    return isinstance(value, tuple) or (isinstance(value, float) and parameter.dtype.kind == "f")


def _is_proved(limit: Limit, ranges: Ranges) -> bool:
    least, most = ranges.interval(limit.size)
    return limit.least <= least and most <= limit.most
