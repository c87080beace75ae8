from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.custom.kernel import Kernel, checked_kernels, read_kernels
from oarlock_compiler.custom.matching import matcher_for, own_attributes
from oarlock_compiler.custom.site import Site
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.custom import CUSTOM, custom, rule_factors
from oarlock_dialects.program import Program
from oarlock_dialects.rules import RULES


@dataclass(frozen=True)
class KernelPass(Pass):
    # A Python file that defines `KERNELS`, for `oarlock opt`.
    file: str = ""
    given: tuple[Kernel, ...] = ()
    # The backend's own, which need not match anything.
    offered: tuple[Kernel, ...] = ()

    def __post_init__(self) -> None:
        checked_kernels(self.given)
        checked_kernels(self.offered)

    def kernels(self) -> tuple[Kernel, ...]:
        """The user's come first."""
        return (*(read_kernels(self.file) if self.file else ()), *self.given, *self.offered)


@dataclass(frozen=True)
class BindKernels(KernelPass):
    """Replaces by `oar.custom` each op or pattern that a custom kernel takes.

    The first kernel that takes an op has it. Work on nothing but weights is left for the compiler
    to do. An imported op that no kernel takes is an error, and so is a user's kernel with no use.
    """

    name = "bind-kernels"

    def run(self, program: Program) -> None:
        kernels = self.kernels()
        searches = [_Search(kernel, number, program) for number, kernel in enumerate(kernels)]
        for search in searches:
            for function in program.entry_points():
                search.run(function)
            clean_up(program)
        for search in searches[: len(kernels) - len(self.offered)]:
            if not search.has_bound:
                raise CompileError(search.explain(program))
        _require_bound(program, searches)


class _Search:
    def __init__(self, kernel: Kernel, number: int, program: Program) -> None:
        self.kernel, self.has_bound = kernel, False
        self.objections: list[str] = []
        self._marks = {"kernel": number, "rule": kernel.sharding}
        self._matcher = matcher_for(kernel, program)

    def run(self, function: ir.Operation) -> None:
        constants = find_constants(function)
        # From the end, so that a match takes all that it can.
        for op in reversed(operations.ops_in(operations.body(function))):
            if op.name not in RULES:
                continue
            if not operations.is_used(op.result):
                op.erase()
            elif op.name == CUSTOM:
                is_free = attribute(op, "origin") == self.kernel._origin and not _is_bound(op)
                if is_free and self._takes(Site.of(self.kernel, op), op):
                    for name, value in operations.to_attributes(self._marks).items():
                        op.attributes[name] = value
            else:
                self._replace(op, op.result in constants)

    def _matches(self, op: ir.Operation) -> Iterator[list[ir.Value]]:
        if self._matcher is not None:
            yield from self._matcher.matches(op.result)
        elif op.name == self.kernel._origin:
            yield list(op.operands)

    def _replace(self, op: ir.Operation, is_constant: bool) -> None:
        for operands in self._matches(op):
            if is_constant:
                self.objections.append(f"{operations.where(op)} is computed ahead, from weights")
                return
            replaced = None if self._matcher else own_attributes(op)
            named = {name: operations.from_attribute(a) for name, a in (replaced or {}).items()}
            types = [operand.type for operand in operands]
            if self._takes(Site(self.kernel, types, [op.result.type], named), op):
                with ir.InsertionPoint(op), op.location:
                    origin, marks = self.kernel._origin, self._marks | {"replaced": replaced}
                    (result,) = custom(origin, operands, [op.result.type], **marks)
                for name, noted in operations.attributes_of(op).items():
                    if "." in name:
                        result.owner.attributes[name] = noted
                op.result.replace_all_uses_with(result)
                op.erase()
                return

    def _takes(self, site: Site, op: ir.Operation) -> bool:
        if objection := site.objection():
            self.objections.append(f"at {operations.where(op)}, {objection}")
            return False
        if self.kernel.sharding is not None:
            shapes = ([buffer.shape for buffer in side] for side in (site.inputs, site.results))
            try:
                rule_factors(self.kernel.sharding, *shapes)
            except CompileError as error:
                raise CompileError(f"{self.kernel}, at {operations.where(op)}: {error}") from None
        self.has_bound = True
        return True

    def explain(self, program: Program) -> str:
        if self.objections:
            return f"{self.kernel} takes nothing: {self.objections[-1]}"
        body = operations.ops_in(operations.body(program.main()))
        names = {_name_of(op) for op in body if op.name in RULES}
        return (
            f"{self.kernel} matches nothing. The graph has {', '.join(sorted(names)) or 'no ops'}; "
            "`oarlock compile --emit graph` prints it."
        )


def _name_of(op: ir.Operation) -> str:
    if op.name != CUSTOM:
        return str(op.name)
    return f"{attribute(op, 'origin')}{' (bound to another kernel)' * _is_bound(op)}"


def _is_bound(op: ir.Operation) -> bool:
    return "kernel" in op.attributes or "prototype" in op.attributes


def _require_bound(program: Program, searches: Sequence[_Search]) -> None:
    unbound: dict[str, str] = {}
    for function in program.entry_points():
        for op in operations.ops_in(operations.body(function)):
            if op.name == CUSTOM and not _is_bound(op):
                unbound.setdefault(attribute(op, "origin"), operations.where(op))
    lines = [f"{where}: no kernel takes the custom op {name}" for name, where in unbound.items()]
    lines += [
        f"{search.kernel} declines: {search.objections[-1]}"
        for search in searches
        if search.kernel._origin in unbound and search.objections
    ]
    if lines:
        remedy = "Bind it with an oarlock.Kernel, in kernels=[...] or in --kernels FILE.py."
        raise CompileError("\n".join([*lines, remedy]))
