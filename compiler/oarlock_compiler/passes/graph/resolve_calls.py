from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.custom.call import Call
from oarlock_compiler.custom.kernel import Kernel
from oarlock_compiler.custom.libraries import library_name
from oarlock_compiler.custom.matching import matcher_for
from oarlock_compiler.custom.site import Site
from oarlock_compiler.passes.graph.bind_kernels import KernelPass
from oarlock_dialects import operations, ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.custom import CUSTOM, inputs_of
from oarlock_dialects.program import Program, finish_function, new_function, returned
from oarlock_dialects.rules import Kind, kind_of

# On the module: what the summary says of the functions that it calls.
CUSTOM_KERNELS = "oar.custom_kernels"


@dataclass(frozen=True)
class ResolveCalls(KernelPass):
    """Writes into each bound `oar.custom` how it calls its function, on one device's shares.

    After it, no pass needs the declarations. What the op replaced becomes its reference.
    """

    name = "resolve-calls"

    def run(self, program: Program) -> None:
        bodies = (operations.body(function) for function in program.entry_points())
        found = [op for body in bodies for op in operations.ops_in(body) if op.name == CUSTOM]
        if not found:
            return
        kernels = self.kernels()
        resolver = functools.cache(lambda number: _Resolver(kernels[number], number, program))
        for op in found:
            if (number := attribute(op, "kernel")) is not None:
                if not 0 <= number < len(kernels):
                    raise CompileError(f"{operations.where(op)} is bound to a kernel not given")
                resolver(number).resolve(op)
        listed = dict.fromkeys((attribute(op, "origin"), *_needs(Call.of(op))) for op in found)
        fields = ("op", "function", "language", "library")
        program.set(CUSTOM_KERNELS, [dict(zip(fields, entry, strict=True)) for entry in listed])


def _needs(call: Call) -> tuple[str, str, str | None]:
    return call.prototype.name, call.language, call.library


class _Resolver:
    def __init__(self, kernel: Kernel, number: int, program: Program) -> None:
        self._kernel, self._number, self._program = kernel, number, program
        library = kernel.library and library_name(kernel.library)
        self._code = {"prototype": kernel.function, "library": library, "cuda": kernel.cuda}
        self._matcher = matcher_for(kernel, program)
        self._references: dict[object, ir.Attribute | None] = {}

    def resolve(self, op: ir.Operation) -> None:
        site = Site.of(self._kernel, op)
        if objection := site.objection():
            raise CompileError(
                f"{self._kernel} does not take one device's share at {operations.where(op)}: "
                f"{objection}"
            )
        added = self._code | site.attributes() | {"reference": self._reference(op)}
        for name in ("kernel", "settings", "sizes", "replaced"):
            if name in op.attributes:
                del op.attributes[name]
        for name, value in operations.to_attributes(added).items():
            op.attributes[name] = value
        for position, value in enumerate(inputs_of(op)):
            if _is_rearranged(value):
                # It is then an op to be placed, and is done ahead of time for a weight.
                with ir.InsertionPoint(op), op.location:
                    op.operands[position] = ops.materialize(value)

    def _reference(self, op: ir.Operation) -> ir.Attribute | None:
        types = [value.type for value in op.operands]
        key = (*types, op.result.type, operations.attributes_of(op).get("replaced"))
        if key not in self._references:
            name = f"reference_{self._number}_{len(self._references)}"
            with ir.InsertionPoint(self._program.main()), op.location:
                is_built = self._build_reference(name, op, types)
            self._references[key] = ir.FlatSymbolRefAttr.get(name) if is_built else None
        return self._references[key]

    def _build_reference(self, name: str, op: ir.Operation, types: Sequence[ir.Type]) -> bool:
        """Not if the replaced ops, on these shares, would give another type."""
        if self._matcher is not None:
            traced = self._matcher.traced(types)
            if traced is None or returned(traced.main())[0].type != op.result.type:
                return False
            copy = traced.main().clone(ir.InsertionPoint.current)
            names = {"sym_name": name, "sym_visibility": "private"}
            for key, value in operations.to_attributes(names).items():
                copy.attributes[key] = value
            return True
        if "replaced" not in op.attributes:
            return False
        function = new_function(name, private=True)
        block = operations.body(function)
        operands = [block.add_argument(kind, op.location) for kind in types]
        attributes = {entry.name: entry.attr for entry in op.attributes["replaced"]}
        try:
            with ir.InsertionPoint(block):
                old = operations.create(
                    self._kernel._origin, operands, [op.result.type], **attributes
                )
        except CompileError:
            function.erase()
            return False
        finish_function(function, [old.result])
        return True


def _is_rearranged(value: ir.Value) -> bool:
    """Whether it is a view that must be copied, and is no larger than its source."""
    names = set()
    while (view := producer(value)) and kind_of(view) == Kind.VIEW:
        names.add(view.name)
        value = view.operands[0]
    return bool(names - {"oar.reshape"}) and names.isdisjoint(("oar.broadcast", "oar.windows"))
