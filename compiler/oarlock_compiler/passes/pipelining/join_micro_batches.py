from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.pipelining.own_maxima import use_own_maxima
from oarlock_compiler.passes.pipelining.stages import mark_of
from oarlock_compiler.passes.rewriting import clean_up, rewrite, rewrite_if_any
from oarlock_compiler.passes.sharding.partition import PARTITIONED
from oarlock_compiler.passes.sharding.propagate import SHARDINGS
from oarlock_compiler.passes.sharding.split_state import split_states
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import MICRO_BATCH, Axes, Axis
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops import collectives, pipelining, reductions
from oarlock_dialects.ops.sources import fill_value
from oarlock_dialects.program import Program
from oarlock_dialects.ranks import axes_named, mentioned_dimensions

_ELEMENTWISE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_LOGICAL = {"sum": "or", "prod": "and", "max": "or", "min": "and"}
_REARRANGING = ("oar.reshape", "oar.transpose")


@dataclass(frozen=True)
class JoinMicroBatches(Pass):
    """Takes the axis of micro-batches out of a partitioned program's mesh, since they run in turn.

    An all-reduce over it becomes a running total, and an all-gather a concatenation. What they do
    on other axes is done once, afterwards. The position on the axis becomes a dimension. Codes are
    scaled by the maxima of their own micro-batch.
    """

    name = "join-micro-batches"

    def run(self, program: Program) -> None:
        mesh = program.mesh()
        axis = next((axis for axis in mesh if axis.name == MICRO_BATCH), None)
        if axis is None or not program.get(PARTITIONED):
            return
        for name, state in split_states(program).items():
            if any(axis.name in run["axes"] for runs in state["runs"] for run in runs):
                raise refusal(f"the parameter {name} has a row for each example")
        use_own_maxima(program.main(), axis, mesh)
        clean_up(program)
        rewrite_if_any(program, "oar.scatter", _scatter_apart)
        for op in operations.ops_in(operations.body(program.main())):
            if op.name in collectives.COLLECTIVES and axis.name in attribute(op, "axes"):
                with ir.InsertionPoint(op), op.location:
                    op.results[0].replace_all_uses_with(_join(op, axis, axes_named(op, mesh)))
                op.erase()
        _make_dimension(program, axis)
        _unlist(program, axis)
        rewrite(program, *SIMPLIFICATIONS)


def refusal(cause: str) -> CompileError:
    return CompileError(
        f"the batch cannot be cut into micro-batches, because {cause}. "
        "Pass --micro-batches 1 (in Python, micro_batches=1)."
    )


def _scatter_apart(op: ir.Operation) -> ir.Value | None:
    """A tied embedding's rows go into zeros, and not into another stage's part of its gradient."""
    base, *rest = op.operands
    is_plain = ops.splat_value(base) is not None or _marks_of_terms(base) <= {mark_of(op)}
    if is_plain or attribute(op, "kind") != "sum" or not dtypes.is_float(tensors.dtype(base)):
        return None
    rows = operations.rebuild(op, [ops.full_like(base, 0), *rest], tensors.shape(base))
    return ops.elementwise("add", base, rows)


def _join(op: ir.Operation, axis: Axis, axes: Axes) -> ir.Value:
    value, others = op.operands[0], tuple(other for other in axes if other != axis)
    if op.name == "oar.all_reduce":
        total = _total(attribute(op, "kind"), value, axis.size)
        total = collectives.all_reduce(attribute(op, "kind"), total, others) if others else total
        return ops.cast(total, tensors.dtype(op.result))
    if op.name != "oar.all_gather":
        raise refusal(f"{operations.where(op)} moves data from one example to another")
    shape, each = tensors.shape(value), pipelining.finish(value)
    rows = [ops.reshape(pipelining.instance(each, n), [1, *shape]) for n in range(axis.size)]
    joined = ops.concat(rows, 0)
    if not others:
        return joined
    joined = collectives.all_gather(joined, others, attribute(op, "delivery", False))
    held = (*others, axis)
    grid = ops.reshape(joined, [*(each.size for each in held), *shape])
    order = [*map(held.index, axes), *range(len(held), tensors.rank(grid))]
    return ops.reshape(ops.transpose(grid, order), tensors.shape(op.result))


def _total(kind: str, term: ir.Value, count: int) -> ir.Value:
    """In a wide type. The terms of a tied weight's gradient each stay on their own stage."""
    op, wide = producer(term), dtypes.widened(tensors.dtype(term))
    if op is not None and op.name in _REARRANGING:
        with op.location:
            total = _total(kind, op.operands[0], count)
            return operations.rebuild(op, [total], tensors.shape(term), wide)
    if op is not None and kind == "sum" and len(_marks_of_terms(term)) > 1:
        with op.location:
            totals = [ops.cast(_total(kind, x, count), tensors.dtype(x)) for x in op.operands]
            return ops.cast(operations.rebuild(op, totals, tensors.shape(term)), wide)
    place = ir.InsertionPoint.after(op) if op else ir.InsertionPoint.current
    with place, op.location if op else ir.Location.current:
        first = ops.full(tensors.shape(term), reductions.identity(kind, wide), wide)
        so_far = pipelining.running(first)
        each = pipelining.finish(_combined(kind, so_far, term), so_far)
    return pipelining.instance(each, count - 1)


def _combined(kind: str, so_far: ir.Value, term: ir.Value) -> ir.Value:
    wide, scatter = tensors.dtype(so_far), producer(term, "oar.scatter")
    is_sum = scatter and attribute(scatter, "kind") == kind == "sum" and term.type == so_far.type
    if scatter and is_sum and ops.splat_value(scatter.operands[0]) == 0:
        # An embedding's gradient then touches only the rows that it changes.
        return operations.rebuild(
            scatter, [so_far, *list(scatter.operands)[1:]], tensors.shape(term)
        )
    name = (_LOGICAL if wide == dtypes.BOOL else _ELEMENTWISE)[kind]
    return ops.elementwise(name, so_far, ops.cast(term, wide))


def _is_linear(op: ir.Operation) -> bool:
    if not all(dtypes.is_float(tensors.dtype(value)) for value in (*op.operands, *op.results)):
        return False
    if op.name == "oar.pad":
        return bool(fill_value(op) == 0) and not mentioned_dimensions(op)
    is_sum = op.name in collectives.COLLECTIVES and attribute(op, "kind") == "sum"
    return is_sum or op.name in ("oar.add", "oar.cast", *_REARRANGING)


def _marks_of_terms(value: ir.Value) -> set[int | None]:
    if (op := producer(value)) is None:
        return set()
    if _is_linear(op) and len(operations.users(value)) == 1:
        return {mark for each in op.operands for mark in _marks_of_terms(each)}
    return {mark_of(op)}


def _unlist(program: Program, axis: Axis) -> None:
    """The summary lists only what the user's own axes split."""
    entries = []
    for entry in program.get(SHARDINGS, ()):
        axes = [[name for name in names if name != axis.name] for names in entry["axes"]]
        entries += [entry | {"axes": axes}] * any(axes)
    program.set(SHARDINGS, entries)


def _make_dimension(program: Program, axis: Axis) -> None:
    renamed = {axis.coordinate: sizes.dimension(MICRO_BATCH)}
    for op in operations.ops_in(operations.body(program.main())):
        if axis.coordinate in mentioned_dimensions(op):
            for name, stored in operations.attributes_of(op).items():
                items = operations.from_attribute(stored)
                if isinstance(items, tuple) and any(isinstance(x, sizes.Symbolic) for x in items):
                    new = [sizes.substitute(item, renamed) for item in items]
                    op.attributes[name] = tensors.sizes_attribute(new)
    top = operations.ops_in(program.module.body)
    old = next(op for op in top if op.name == "oar.axis" and attribute(op, "name") == axis.name)
    with ir.InsertionPoint(old):
        bounds = {"minimum": 0, "maximum": axis.size - 1, "example": 0}
        operations.create("oar.dim", [], [], name=MICRO_BATCH, **bounds)
    old.erase()
