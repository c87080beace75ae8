from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.parameters import BIND
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.kernels.fusion import find_groups
from oarlock_compiler.passes.kernels.merging import Cluster, merge_groups
from oarlock_compiler.passes.placement import (
    FALLBACK,
    is_fallback,
    joins_any_kernel,
    mark_fallback,
    mark_launch,
)
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program, finish_function, new_function
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import RULES, Kind, kind_of

# The kinds of op that a kernel is named after, the most telling first.
_NAMING_ORDER = (
    Kind.ATTENTION,
    Kind.CONTRACTION,
    Kind.SEQUENTIAL,
    Kind.REDUCTION,
    Kind.GATHER,
    Kind.ELEMENTWISE,
    Kind.PIECEWISE,
    Kind.VIEW,
    Kind.GENERATED,
    Kind.BARRIER,
)


@dataclass(frozen=True)
class FormKernels(Pass):
    """Turns a graph of primitives into launches of private functions, one for each fused group.

    Groups that are equal in all but their operands share a function.
    """

    name = "form-kernels"
    # 1 if the backend's kernels may store several results. Those that quantize always may.
    several_results: int = 0

    def run(self, program: Program) -> None:
        kernels: dict[Hashable, str] = {}
        for function in compiled_functions(program):
            _form_kernels(function, program.ranges(), kernels, bool(self.several_results))
        clean_up(program)


def compiled_functions(program: Program) -> list[ir.Operation]:
    """Those that the target runs: the entry points, and the binding of a checkpoint."""
    bind = program.functions().get(BIND)
    return program.entry_points() + ([bind] if bind else [])


def launched_kernels(program: Program) -> dict[str, ir.Operation]:
    """By name, the kernels that run on the backend's own device."""
    return {name: op for name, op in all_kernels(program).items() if not is_fallback(op)}


def all_kernels(program: Program) -> dict[str, ir.Operation]:
    functions = program.functions()
    body = (op for f in compiled_functions(program) for op in operations.ops_in(operations.body(f)))
    names = [attribute(op, "kernel") for op in body if op.name == "oar.launch"]
    return {name: functions[name] for name in names}


def _form_kernels(
    function: ir.Operation, ranges: Ranges, kernels: dict[Hashable, str], several_results: bool
) -> None:
    for op in operations.ops_in(operations.body(function)):
        if kind_of(op) == Kind.FUSED:
            raise CompileError(f"{operations.where(op)} must be decomposed first")
        if op.name == "oar.update":
            snapshot_stored_value(op)

    stored: dict[ir.Value, ir.Value] = {}
    located: set[ir.Value] = set()
    groups = find_groups(function, ranges, several_results)
    for cluster in merge_groups(function, groups) if several_results else map(Cluster.of, groups):
        members = _in_order_of_use(cluster)
        results = [op.result for op in members if op.result in cluster.results[:-1]]
        results.append(cluster.results[-1])
        inputs, structure = _describe(members, results)
        principal = min(members[::-1], key=lambda op: _NAMING_ORDER.index(RULES[op.name].kind))
        if structure not in kernels:
            kernels[structure] = f"{principal.name.removeprefix('oar.')}_{len(kernels)}"
            with ir.InsertionPoint(function), principal.location:
                _outline(kernels[structure], members, inputs, results)
        # A shared kernel has the locations of its first launch, so each launch keeps its own. An op
        # in several groups counts for the first: most are equal ops of many layers, made one.
        own = [op for op in members if op.result not in located]
        located.update(op.result for op in own)
        places = ir.Location.fused([op.location for op in (principal, *own)])
        with ir.InsertionPoint(cluster.anchor), places:
            launch = _launch(kernels[structure], members, inputs, results)
        _make_room(launch, results)
        if is_fallback(members[-1]):
            mark_launch(launch, _refusals(members))
        for old, new in zip(results, launch.results, strict=True):
            stored[old] = new
    for old, new in stored.items():
        old.replace_all_uses_with(new)


def _refusals(members: Sequence[ir.Operation]) -> list[tuple[str, str, str]]:
    refused = [op for op in members if is_fallback(op) and not joins_any_kernel(op)]
    return [
        (op.name, operations.where(op), attribute(op, FALLBACK)) for op in refused or members[-1:]
    ]


def snapshot_stored_value(update: ir.Operation) -> None:
    """Another update may overwrite an input or a state before this one has read it."""
    source = operations.producer(update.operands[1])
    if source is None or kind_of(source) == Kind.STORED or source.name == "oar.append":
        with ir.InsertionPoint(update), update.location:
            update.operands[1] = ops.materialize(update.operands[1])


def _make_room(launch: ir.Operation, results: Sequence[ir.Value]) -> None:
    """A merged kernel may run before its weights are named, or after its results are assigned."""
    _name_before(launch)
    for user in (user for result in results[::-1] for user in operations.users(result)):
        if user.name == "oar.update" and user.is_before_in_block(launch):
            user.move_after(launch)


def _name_before(user: ir.Operation) -> None:
    for op in map(operations.producer, user.operands):
        if op is not None and kind_of(op) == Kind.STORED and user.is_before_in_block(op):
            op.move_before(user)
            _name_before(op)


def _in_order_of_use(cluster: Cluster) -> list[ir.Operation]:
    """Operands first, in an order that does not depend on where the ops stood in the graph."""
    waiting = {op.result: op for op in cluster.ops}
    ordered = []

    def visit(value: ir.Value) -> None:
        if op := waiting.pop(value, None):
            for operand in op.operands:
                visit(operand)
            ordered.append(op)

    for result in cluster.results[::-1]:
        visit(result)
    return ordered


def _describe(
    members: Sequence[ir.Operation], results: Sequence[ir.Value]
) -> tuple[list[ir.Value], Hashable]:
    """A group's operands, and a key that equal groups share."""
    numbers: dict[ir.Value, int] = {}
    inputs = []
    structure = []
    for op in members:
        for operand in op.operands:
            if operand not in numbers:
                numbers[operand] = len(numbers)
                inputs.append(operand)
        operands = tuple((numbers[operand], operand.type) for operand in op.operands)
        attributes = tuple(a for a in operations.attributes_of(op).items() if a[0] != FALLBACK)
        structure.append((op.name, operands, attributes, op.result.type))
        numbers[op.result] = len(numbers)
    return inputs, (is_fallback(members[-1]), *structure, *(numbers[result] for result in results))


def _outline(
    name: str,
    members: Sequence[ir.Operation],
    inputs: Sequence[ir.Value],
    results: Sequence[ir.Value],
) -> None:
    function = new_function(name, private=True)
    if is_fallback(members[-1]):
        mark_fallback(function)
    block = operations.body(function)
    copies = {value: block.add_argument(value.type, function.location) for value in inputs}
    for op in members:
        with ir.InsertionPoint(block), op.location:
            operands = [copies[operand] for operand in op.operands]
            copies[op.result] = operations.rebuild(op, operands, tensors.shape(op.result))
    finish_function(function, [copies[result] for result in results])


def _launch(
    kernel: str,
    members: Sequence[ir.Operation],
    inputs: Sequence[ir.Value],
    results: Sequence[ir.Value],
) -> ir.Operation:
    checks = [
        {"kind": kind, "where": operations.where(op)}
        for op in members
        if (kind := RULES[op.name].check(op))
    ]
    attributes = {"kernel": ir.FlatSymbolRefAttr.get(kernel), "checks": checks or None}
    return operations.create("oar.launch", inputs, [r.type for r in results], **attributes)
