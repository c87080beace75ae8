"""The declaration of a custom kernel. docs/custom-kernels.md describes it."""

from __future__ import annotations

import os
import re
import runpy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from oarlock_compiler.custom.prototype import Prototype, parse_prototype
from oarlock_dialects.dtypes import DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.ops.custom import parse_rule
from oarlock_dialects.program import Program
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import RULES, Kind
from oarlock_dialects.sizes import Shape

_NOT_COMPUTED = (Kind.STORED, Kind.CONSTRAINT, Kind.CUSTOM)


class Traceable(ABC):
    """A pattern. The frontend has the tracer, and so the one subclass: `oarlock.Pattern`."""

    _name: str

    @abstractmethod
    def _example_types(self) -> list[tuple[Shape, DType]]: ...

    @abstractmethod
    def _trace(self, types: Sequence[tuple[Shape, DType]], ranges: Ranges) -> Program:
        """With an input of each type, and one output."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """Binds an op or a pattern to a function in a C library or a CUDA source.

    `arguments`, `when`, `blocks` and `threads` are called with the operands and then the results,
    each of which has a `shape`, `dtype`, `ndim` and `size`. A keyword-only parameter gets the op's
    attribute or scalar argument of that name.

    Args:
        op: An op of the dialect, such as `"oar.matmul"`; a `torch.library` op, or its name, such as
            `"mylib::scale"`; or an `oarlock.Pattern`.
        function: Its C declaration. An integer result is a status, and fails the call unless 0.
            The kernel takes only tensors of the types that its pointers have.
        arguments: Gives a value for each parameter: a tensor, `None`, a size or a number.
        library: The name or the path of the shared library that has the function.
        cuda: Or else the CUDA source that has it, as a `__global__` function.
        blocks: For CUDA, the grid: up to three sizes, or a function that gives them.
        threads: The same for a block. Its sizes are static.
        when: Says whether the kernel takes a match.
        sharding: Which axes may be split, as in `"mk,kn->mn"`. By default none may.
    """

    op: object
    _: KW_ONLY
    function: str
    arguments: Callable[..., Sequence[Any]]
    library: str | os.PathLike[str] | None = None
    cuda: str | None = None
    blocks: Any = None
    threads: Any = None
    when: Callable[..., object] | None = None
    sharding: str | None = None

    @property
    def _prototype(self) -> Prototype:
        return parse_prototype(self.function)

    @property
    def _origin(self) -> str:
        """What it is bound to, as `oar.custom` names it."""
        if isinstance(self.op, Traceable):
            return f"pattern {self.op._name}"
        # What `custom_op` returns, one overload, and all the overloads of an op.
        names = (getattr(self.op, a, None) for a in ("_qualname", "_name", "_qualified_op_name"))
        return next((name for name in (self.op, *names) if isinstance(name, str)), "")

    def __str__(self) -> str:
        return f"the kernel {self._prototype.name} for {self._origin}"

    def _check(self) -> None:
        """Refuses a declaration that no model could use."""
        if not isinstance(self.function, str):
            raise CompileError(f"a kernel's function is a C declaration, not {self.function!r:.80}")
        name = self._prototype.name
        try:
            self._check_op()
            self._check_code()
            if not callable(self.arguments) or not (self.when is None or callable(self.when)):
                raise CompileError("arguments and when must be functions of the tensors")
            if not isinstance(self.sharding, str | None):
                raise CompileError(f"sharding must be a string, not {self.sharding!r:.80}")
            if self.sharding is not None:
                parse_rule(self.sharding)
        except CompileError as error:
            raise CompileError(f"the kernel {name}: {error}") from None

    def _check_op(self) -> None:
        if isinstance(self.op, Traceable) or re.fullmatch(r"\w+::\w+(\.\w+)?", self._origin):
            return
        if self._origin not in RULES or RULES[self._origin].kind in _NOT_COMPUTED:
            raise CompileError(
                f"it cannot be bound to {self.op!r:.80}; give an op that computes, such as "
                "'oar.matmul', a torch.library op, or oarlock.Pattern(function)"
            )

    def _check_code(self) -> None:
        if (self.library is None) == (self.cuda is None):
            raise CompileError("give either library or cuda")
        is_text = isinstance(self.cuda, str) or isinstance(self.library, str | os.PathLike)
        text = os.fsdecode(self.library or self.cuda or "") if is_text else ""
        if not text or re.search("[\0\ud800-\udfff]", text):
            raise CompileError("library must be a name or a path, and cuda the text of a source")
        if [self.blocks is None, self.threads is None] != [self.cuda is None] * 2:
            raise CompileError("blocks and threads are both needed for CUDA, and only for CUDA")
        if self.cuda and self._prototype.status is not None:
            raise CompileError("a __global__ function returns void")


def checked_kernels(given: object) -> tuple[Kernel, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(k, Kernel) for k in given):
        raise CompileError(f"kernels must be a list of oarlock.Kernel, not {given!r:.80}")
    for kernel in given:
        kernel._check()
    return tuple(dict.fromkeys(given))


def read_kernels(path: str | os.PathLike[str]) -> tuple[Kernel, ...]:
    """Runs a Python file, which must define the list `KERNELS`."""
    if not os.path.isfile(path):
        raise CompileError(f"cannot read the kernels in {os.fspath(path)}: no such file")
    try:
        names = runpy.run_path(os.path.abspath(path))
    except (Exception, SystemExit) as error:
        raise CompileError(f"{os.fspath(path)} failed: {type(error).__name__}: {error}") from error
    if "KERNELS" not in names:
        raise CompileError(f"{os.fspath(path)} must define KERNELS, a list of oarlock.Kernel")
    return checked_kernels(names["KERNELS"])
