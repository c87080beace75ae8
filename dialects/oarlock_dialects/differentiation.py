"""Replaces each `oar.gradient` by the ops of a backward sweep, from the ops' own rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NoReturn

from mlir import ir

from oarlock_dialects import dtypes, operations, ops, tensors
from oarlock_dialects.control_flow import in_block_order
from oarlock_dialects.errors import CompileError
from oarlock_dialects.loop_gradients import LoopBody
from oarlock_dialects.ops import control
from oarlock_dialects.rules import RULES, Kind, kind_of

Cotangents = dict[ir.Value, ir.Value]


def differentiate(
    function: ir.Operation, merge_equal_ops: Callable[[], None] = lambda: None
) -> bool:
    """Returns whether there was anything to do. It leaves unused ops behind.

    Inner derivatives come first. What several of them compute alike is then merged, so that an
    outer sweep goes through it once.
    """
    if not _markers(function):
        return False
    while sweeps := _innermost_sweeps(function):
        for requests in sweeps:
            _sweep(requests)
        markers = _markers(function)
        if wanted := {op.operands[0] for op in markers if op.name == "oar.gradient"}:
            _remove([op for op in markers if op.name == "oar.variable" and op.result not in wanted])
            merge_equal_ops()
    _remove(_markers(function))
    return True


def _markers(function: ir.Operation) -> list[ir.Operation]:
    body = operations.ops_in(operations.body(function))
    return [op for op in body if kind_of(op) == Kind.DERIVATIVE]


def _remove(markers: Sequence[ir.Operation]) -> None:
    for op in reversed(markers):
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()


def _innermost_sweeps(function: ir.Operation) -> list[list[ir.Operation]]:
    """The requests that wait for no other. Equal outputs and cotangents share a sweep."""
    sweeps: dict[tuple[ir.Value, ...], list[ir.Operation]] = defaultdict(list)
    waiting: set[ir.Value] = set()
    for op in operations.ops_in(operations.body(function)):
        is_ready = waiting.isdisjoint(op.operands)
        if op.name == "oar.gradient" and is_ready:
            sweeps[tuple(op.operands)[1:]].append(op)
        if op.name == "oar.gradient" or not is_ready:
            waiting.update(op.results)
    return list(sweeps.values())


def _sweep(requests: Sequence[ir.Operation]) -> None:
    _, *operands = requests[0].operands
    half = len(operands) // 2
    variables = {request.operands[0] for request in requests}
    with ir.InsertionPoint(requests[0]), requests[0].location:
        found = pull_back(zip(operands[:half], operands[half:], strict=True), variables)
        for request in requests:
            result = found.get(request.operands[0])
            request.result.replace_all_uses_with(result or ops.full_like(request.result, 0))
    for request in requests:
        request.erase()


def pull_back(
    seeds: Iterable[tuple[ir.Value, ir.Value]],
    sources: Collection[ir.Value],
    constants: Collection[ir.Value] = (),
) -> Cotangents:
    """The cotangents of `sources`, from those of some outputs. One that is zero is left out.

    The sweep goes no further back than the sources and the `constants`.
    """
    cotangents: Cotangents = {}
    for output, cotangent in seeds:
        _accumulate(cotangents, output, cotangent)
    loops: dict[ir.Operation, LoopBody] = {}
    active = set(sources)
    behind = _ops_behind(list(cotangents), {*sources, *constants}, loops)
    for op in reversed(_activate(behind, active, loops)):
        if op.name == control.LEAVE:
            continue
        with op.location:
            if op.name == control.REPEAT:
                parts = _through_loop(op, loops[op], cotangents, active)
            else:
                is_reached = any(result in cotangents for result in op.results)
                parts = _through(op, cotangents, active) if is_reached else ()
            for operand, cotangent in parts:
                _accumulate(cotangents, operand, cotangent)
    return {source: cotangents[source] for source in sources if source in cotangents}


def _activate(
    behind: Sequence[ir.Operation], active: set[ir.Value], loops: Mapping[ir.Operation, LoopBody]
) -> list[ir.Operation]:
    """Adds the floats that depend on active values, and returns the ops that give them."""
    between = []
    for op in behind:
        if op in loops:
            _activate_loop(op, loops[op], active)
            between.append(op)
        elif _passes_on(op, active):
            active.update(op.results)
            between.append(op)
    return between


def _passes_on(op: ir.Operation, active: set[ir.Value]) -> bool:
    operands = list(op.operands)
    if op.name == control.LEAVE:
        operands = [operands[0].owner.operands[operations.attribute(op, "index")]]
    carries = any(dtypes.is_float(tensors.dtype(result)) for result in op.results)
    return carries and op.name != "oar.stop_gradient" and not active.isdisjoint(operands)


def _activate_loop(loop: ir.Operation, body: LoopBody, active: set[ir.Value]) -> None:
    """One variable may pass it on to another in each iteration."""
    known = 0
    while known < len(active):
        known = len(active)
        for op in (*(value.owner.operation for value in body.carried), *body.ops, loop):
            if op.name == control.REPEAT:
                pairs = zip(*control.parts_of(op)[:2], strict=True)
                active.update([variable for variable, value in pairs if value in active])
            elif _passes_on(op, active):
                active.update(op.results)


def _through_loop(
    loop: ir.Operation, body: LoopBody, cotangents: Cotangents, active: Collection[ir.Value]
) -> Iterable[tuple[ir.Value, ir.Value]]:
    ends: Cotangents = {}
    for index, op in control.leaves_of(loop):
        if op.result in cotangents and op.result in active:
            _accumulate(ends, body.carried[index], cotangents.pop(op.result))
    return body.pull_back(ends, active, pull_back) if ends else ()


def _through_branch(
    op: ir.Operation, cotangent: ir.Value, active: Collection[ir.Value]
) -> Iterable[tuple[ir.Value, ir.Value]]:
    """The backward sweep takes the same branch, and so finds the forward one's values there."""
    *sources, predicate = op.operands
    if op.name == control.MERGE:
        sides = zip(sources, (True, False), strict=True)
        return [
            (x, control.enter(cotangent, predicate, holds)) for x, holds in sides if x in active
        ]
    parts = [cotangent, ops.full_like(cotangent, 0)][:: -1 if "negated" in op.attributes else 1]
    return [(sources[0], control.merge(predicate, *parts))]


def _through(
    op: ir.Operation, cotangents: Cotangents, active: Collection[ir.Value]
) -> Iterable[tuple[ir.Value, ir.Value]]:
    if op.name in (control.ENTER, control.MERGE):
        return _through_branch(op, cotangents.pop(op.result), active)
    rules = RULES.get(op.name)
    if rules is None or not (rules.gradient or rules.has_smooth_decomposition):
        _refuse(op, f"{op.name} has no rule for one")
    cotangent = cotangents.pop(op.result)
    wanted = [
        (position, operand)
        for position, operand in enumerate(op.operands)
        if operand in active and tensors.element_count(operand) != 0
    ]
    for _, operand in wanted:
        if tensors.dtype(operand).itemsize == 1:
            _refuse(op, f"{tensors.dtype(operand)} cannot hold one")
    if tensors.element_count(cotangent) == 0:
        return []
    if rules.gradient is None:
        assert rules.decompose is not None
        sources = dict.fromkeys(operand for _, operand in wanted)
        return pull_back([(rules.decompose(op), cotangent)], sources, list(op.operands)).items()
    found = ((operand, rules.gradient(op, cotangent, position)) for position, operand in wanted)
    return [(operand, part) for operand, part in found if part is not None]


def _refuse(op: ir.Operation, reason: str) -> NoReturn:
    raise CompileError(
        f"{operations.where(op)} has no gradient: {reason}; "
        "keep it out of the derivative with stop_gradient"
    )


def _accumulate(cotangents: Cotangents, value: ir.Value, part: ir.Value) -> None:
    assert part.type == value.type, f"a gradient has the type {part.type}, and not {value.type}"
    cotangents[value] = _sum(cotangents[value], part) if value in cotangents else part


def _sum(first: ir.Value, second: ir.Value) -> ir.Value:
    """The parts from the two sides of a branch are not added to each other's zeros."""
    left, right = (operations.producer(part, control.MERGE) for part in (first, second))
    if left and right and left.operands[2] == right.operands[2]:
        for on_true, on_false in ((left, right), (right, left)):
            if ops.splat_value(on_true.operands[1]) == ops.splat_value(on_false.operands[0]) == 0:
                return control.merge(left.operands[2], on_true.operands[0], on_false.operands[1])
    return ops.elementwise("add", first, second)


def _ops_behind(
    outputs: Sequence[ir.Value], ends: Collection[ir.Value], loops: dict[ir.Operation, LoopBody]
) -> list[ir.Operation]:
    """In the order of the block. An `oar.repeat` stands for its loop, which goes into `loops`."""
    found: set[ir.Operation] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value not in ends and (op := operations.producer(value)) and op not in found:
            found.add(op)
            if op.name == control.REPEAT:
                loops[op] = body = LoopBody(op)
                pending += [*body.starts, *body.invariants]
            else:
                pending += op.operands
    return in_block_order(found)
