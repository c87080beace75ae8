from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.custom.call import custom_op
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.kernels.bodies import Bodies, Fetch, Stage, locate
from oarlock_compiler.passes.kernels.form_kernels import all_kernels
from oarlock_compiler.passes.kernels.loop_shaping import Formula, merge_loops, split_loops
from oarlock_compiler.passes.kernels.loops import KernelLoops, loop_name, rename, value_name
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.dtypes import DType
from oarlock_dialects.ops.attending import is_score_term
from oarlock_dialects.ops.scaled_products import factors_of
from oarlock_dialects.program import Program, returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import Kind, kind_of
from oarlock_dialects.sizes import Size

# Marks the generic that is a matmul or a convolution. Its first two inputs are the factors.
CONTRACTION = "oar.contraction"
# Marks one whose f32 factors are already rounded to TF32.
TF32 = "oar.tf32"
# Marks an `oar.scaled_matmul`. For each factor it has the lines, and then the terms, that share a
# scale; or zeros. The scales are further inputs.
BLOCKS = "oar.blocks"
# Numbers the generics of all results but the last, so that equal ones are not made one.
_SIDE_RESULT = "oar.side_result"
# The innermost loop is not split into one shorter than this: it would not fill a vector.
_SHORTEST_INNER_LOOP = 8


@dataclass(frozen=True)
class LowerToLinalg(Pass):
    """Rewrites each kernel as `linalg.generic` ops over `oar.load`s of its operands.

    There is a generic for each reduction and each result. The last runs over its result in
    row-major order, and the parallel loops of the others are its first few. Views become the loads'
    offsets. A scan, sort, scatter, grouped matmul or flash attention stays as it is, over loads.
    Attention's mask and bias become generics with a loop for each axis of the scores.
    """

    name = "lower-to-linalg"

    def run(self, program: Program) -> None:
        ranges = program.ranges()
        for function in all_kernels(program).values():
            if custom_op(function):
                continue
            *_, root = results = returned(function)
            terminator = operations.ops_in(operations.body(function))[-1]
            with ir.InsertionPoint(terminator), function.location:
                if kind_of(operations.producer(root)) in (Kind.SEQUENTIAL, Kind.ATTENTION):
                    for result in results:
                        _lower_operands(function, result.owner.operation, ranges)
                else:
                    for position, value in enumerate(
                        _Lowering(function, results, ranges).results()
                    ):
                        terminator.operands[position] = value
        clean_up(program)


def _load(
    source: ir.Value, shape: Sequence[Size], dtype: DType, offset: Size, guards: Sequence[Size] = ()
) -> ir.Value:
    attributes = {"offset": [offset], "guards": guards}
    lists = {name: tensors.sizes_attribute(values) for name, values in attributes.items()}
    return operations.build("load", [source], shape, dtype, **lists)


def _lower_operands(function: ir.Operation, op: ir.Operation, ranges: Ranges) -> None:
    with ir.InsertionPoint(op):
        for position, operand in enumerate(op.operands):
            if is_score_term(op, position):
                (op.operands[position],) = _Lowering(function, [operand], ranges, True).results()
            else:
                op.operands[position] = _load_through_views(operand, ranges)


def _load_through_views(operand: ir.Value, ranges: Ranges) -> ir.Value:
    shape = tensors.shape(operand)
    loops = KernelLoops(ranges, shape)
    source, offset = locate(operand, loops.index, loops)
    offset = loops.ranges.simplify(offset)
    axes = [loop_name(axis) for axis, size in enumerate(shape) if size != 1]
    return _load(source, shape, tensors.dtype(operand), rename(offset, loops.parallel, axes))


def _blocks(stage: Stage) -> tuple[int, ...] | None:
    if stage.contraction is None or stage.contraction.name != "oar.scaled_matmul":
        return None
    left, right = (factor.block or (0, 0) for factor in factors_of(stage.contraction))
    return (*left[-2:], *right[::-1])


class _Lowering:
    def __init__(
        self,
        function: ir.Operation,
        results: Sequence[ir.Value],
        ranges: Ranges,
        keeps_axes: bool = False,
    ) -> None:
        self._wanted = results
        self._loops = KernelLoops(ranges, tensors.shape(results[-1]), keeps_axes)
        self._bodies = Bodies(function, results, self._loops)
        self._results: dict[Stage, ir.Value] = {}
        # The loops that stand for each stage's scope.
        self._scopes = {self._loops.parallel: list(self._loops.parallel)}
        if not keeps_axes:
            self._shape_loops()

    def results(self) -> list[ir.Value]:
        for stage in self._bodies.stages:
            with stage.location:
                self._results[stage] = self._generic(stage, self._scopes[stage.scope])
        self._bodies.holder.erase()
        found = {stage.result: value for stage, value in self._results.items()}
        return [
            ops.cast(ops.reshape(found[value], tensors.shape(value)), tensors.dtype(value))
            for value in self._wanted
        ]

    def _shape_loops(self) -> None:
        """No loop is merged with one that some stage runs outside of."""
        stages = self._bodies.stages
        formulas = [f for stage in stages for fetch in stage.fetches for f in fetch.formulas]
        contraction = next((stage for stage in stages if stage.contraction), None)
        scopes = sorted({stage.scope for stage in stages}, key=len)
        nests = [list(inner[len(outer) :]) for outer, inner in itertools.pairwise([(), *scopes])]

        def may_split(formula: Formula, name: str, extent: Size) -> bool:
            if [name] != nests[-1][-1:]:
                return True
            if contraction:
                # Only into the groups of a convolution: panels are the target's business.
                return formula is contraction.fetches[0].offset
            return not isinstance(extent, int) or extent >= _SHORTEST_INNER_LOOP

        # A kernel for codes takes the terms of its sum as one loop, and finds the blocks in it.
        reduced = [stage.reduced for stage in stages if not _blocks(stage)]
        split_loops(self._loops, [*nests, *reduced], formulas, may_split)
        columns = [nests[-1].pop()] if contraction and nests[-1] else []
        for nest in (*nests, *reduced):
            merge_loops(self._loops, nest, formulas)
        nests[-1] += columns
        self._scopes = dict(zip(scopes, itertools.accumulate(nests), strict=True))

    def _generic(self, stage: Stage, parallel: list[str]) -> ir.Value:
        domain = parallel + stage.reduced
        # Each input, the loops that index it, and what stands for its element in the body.
        inputs: list[tuple[ir.Value, list[str], ir.Operation | None]] = []
        for fetch in stage.fetches:
            used = sizes.names_in(formula.size for formula in fetch.formulas)
            if fetch.source is None or not used.isdisjoint(self._bodies.values):
                self._fetch_in_body(fetch, domain, used)
                continue
            axes = [name for name in domain if name in used]
            offset, *guards = (
                rename(formula.size, axes, map(loop_name, range(len(axes))))
                for formula in fetch.formulas
            )
            dtype = dtypes.signless(fetch.dtype)
            loaded = _load(fetch.source, self._loops.extents(axes), dtype, offset, guards)
            inputs.append((loaded, axes, fetch.placeholder))
        inputs += [
            (self._results[early], self._scopes[early.scope], stand)
            for early, stand in stage.earlier
        ]
        if not set(stage.reduced) <= {name for _, axes, _ in inputs for name in axes}:
            # Linalg takes each loop's extent from an operand.
            extents = ops.full(self._loops.extents(stage.reduced), False, dtypes.BOOL)
            inputs.append((extents, stage.reduced, None))
        start = ops.full(
            self._loops.extents(parallel), stage.identity, dtypes.signless(stage.dtype)
        )
        operands = [*inputs, (start, parallel, stage.running)]

        maps = []
        for value, axes, placeholder in operands:
            argument = stage.block.add_argument(value.type.element_type, stage.location)
            if placeholder is not None:
                placeholder.result.replace_all_uses_with(argument)
                placeholder.erase()
            positions = [ir.AffineDimExpr.get(domain.index(name)) for name in axes]
            maps.append(ir.AffineMapAttr.get(ir.AffineMap.get(len(domain), 0, positions)))
        kinds = ["parallel"] * len(parallel) + ["reduction"] * len(stage.reduced)
        attributes: dict[str, object] = {
            "indexing_maps": maps,
            "iterator_types": [ir.Attribute.parse(f"#linalg.iterator_type<{k}>") for k in kinds],
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), 1]),
            CONTRACTION: stage.contraction is not None,
            TF32: stage.contraction is not None and "tf32" in stage.contraction.attributes,
            BLOCKS: _blocks(stage),
        }
        if stage.result is not None and stage.result != self._wanted[-1]:
            attributes[_SIDE_RESULT] = self._wanted.index(stage.result)
        values = [value for value, _, _ in operands]
        generic = ir.Operation.create(
            "linalg.generic", [start.type], values, operations.to_attributes(attributes), regions=1
        )
        stage.block.append_to(generic.regions[0])
        return generic.result

    def _fetch_in_body(self, fetch: Fetch, domain: list[str], used: frozenset[str]) -> None:
        data = [name for name in self._bodies.values if name in used]
        names = [*map(loop_name, range(len(domain))), *map(value_name, range(len(data)))]
        offset, *guards = (rename(formula.size, domain + data, names) for formula in fetch.formulas)
        values = [self._bodies.values[name] for name in data]
        result = [fetch.placeholder.result.type]
        position = tensors.sizes_attribute([offset])
        with ir.InsertionPoint(fetch.placeholder), fetch.placeholder.location:
            if fetch.source is None:
                op = operations.create("oar.evaluate", values, result, size=position)
            else:
                conditions = tensors.sizes_attribute(guards)
                operands = [fetch.source, *values]
                op = operations.create(
                    "oar.read", operands, result, offset=position, guards=conditions
                )
        fetch.placeholder.result.replace_all_uses_with(op.result)
        fetch.placeholder.erase()
