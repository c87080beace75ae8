from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.kernels.bodies import Bodies, Fetch, Stage
from oarlock_compiler.passes.kernels.form_kernels import launched_kernels
from oarlock_compiler.passes.kernels.loop_shaping import Formula, merge_loops, split_loops
from oarlock_compiler.passes.kernels.loops import KernelLoops, loop_name, rename, value_name
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.dtypes import DType
from oarlock_dialects.ops.attending import is_score_term
from oarlock_dialects.program import Program, returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import Kind, kind_of, reads_of
from oarlock_dialects.sizes import Size

# Marks the generic that is a matmul or a convolution. Its two inputs are the factors.
CONTRACTION = "oar.contraction"
# Marks one whose f32 factors are already rounded to TF32.
TF32 = "oar.tf32"
# The innermost loop is not split into one shorter than this: it would not fill a vector.
_SHORTEST_INNER_LOOP = 8


@dataclass(frozen=True)
class LowerToLinalg(Pass):
    """Rewrites each kernel as `linalg.generic` ops over `oar.load`s of its operands.

    There is a generic for each reduction, all with the same parallel loops, and a last one whose
    loops begin with those and run over the result in row-major order. Views become the loads'
    offsets. A scan, sort, scatter or flash attention stays as it is, over loads. Attention's mask
    and bias become generics with a loop for each axis of the scores.
    """

    name = "lower-to-linalg"

    def run(self, program: Program) -> None:
        ranges = program.ranges()
        for function in launched_kernels(program).values():
            (root,) = returned(function)
            terminator = operations.ops_in(operations.body(function))[-1]
            with ir.InsertionPoint(terminator), function.location:
                if kind_of(operations.producer(root)) in (Kind.SEQUENTIAL, Kind.ATTENTION):
                    _lower_operands(function, root.owner.operation, ranges)
                else:
                    terminator.operands[0] = _Lowering(function, root, ranges).result()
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
                op.operands[position] = _Lowering(function, operand, ranges, True).result()
            else:
                op.operands[position] = _load_through_views(operand, ranges)


def _load_through_views(operand: ir.Value, ranges: Ranges) -> ir.Value:
    shape = tensors.shape(operand)
    loops = KernelLoops(ranges, shape)
    source, index = operand, loops.index
    while view := operations.producer(source):
        source, index = view.operands[0], reads_of(view, index, loops)[0].index
    offset = loops.ranges.simplify(sizes.flatten_index(index, tensors.shape(source)))
    axes = [loop_name(axis) for axis, size in enumerate(shape) if size != 1]
    return _load(source, shape, tensors.dtype(operand), rename(offset, loops.parallel, axes))


class _Lowering:
    def __init__(
        self, function: ir.Operation, root: ir.Value, ranges: Ranges, keeps_axes: bool = False
    ) -> None:
        self._root = root
        self._loops = KernelLoops(ranges, tensors.shape(root), keeps_axes)
        self._bodies = Bodies(function, root, self._loops)
        self._results: dict[Stage, ir.Value] = {}
        self._outer, self._inner = (
            ([], list(self._loops.parallel)) if keeps_axes else self._shape_loops()
        )

    def result(self) -> ir.Value:
        *reductions, last = self._bodies.stages
        for stage in reductions:
            with stage.location:
                self._results[stage] = self._generic(stage, self._outer)
        result = self._generic(last, self._outer + self._inner)
        self._bodies.holder.erase()
        return ops.cast(ops.reshape(result, tensors.shape(self._root)), tensors.dtype(self._root))

    def _shape_loops(self) -> tuple[list[str], list[str]]:
        """The parallel loops that are around the reductions, and those that are not."""
        stages, parallel = self._bodies.stages, self._loops.parallel
        formulas = [f for stage in stages for fetch in stage.fetches for f in fetch.formulas]
        contraction = next((stage for stage in stages if stage.is_contraction), None)
        depth = len(parallel if contraction else self._bodies.outer)
        outer, inner = list(parallel[:depth]), list(parallel[depth:])

        def may_split(formula: Formula, name: str, extent: Size) -> bool:
            if [name] != (outer + inner)[-1:]:
                return True
            if contraction:
                # Only into the groups of a convolution: panels are the target's business.
                return formula is contraction.fetches[0].offset
            return not isinstance(extent, int) or extent >= _SHORTEST_INNER_LOOP

        reduced = [stage.reduced for stage in stages]
        split_loops(self._loops, [outer, inner, *reduced], formulas, may_split)
        columns = [outer.pop()] if contraction and outer else []
        for nest in (outer, inner, *reduced):
            merge_loops(self._loops, nest, formulas)
        return outer + columns, inner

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
            dtype = dtypes.signless(tensors.dtype(fetch.source))
            loaded = _load(fetch.source, self._loops.extents(axes), dtype, offset, guards)
            inputs.append((loaded, axes, fetch.placeholder))
        inputs += [(self._results[early], self._outer, stand) for early, stand in stage.earlier]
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
        attributes = {
            "indexing_maps": maps,
            "iterator_types": [ir.Attribute.parse(f"#linalg.iterator_type<{k}>") for k in kinds],
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), 1]),
            CONTRACTION: stage.is_contraction,
            TF32: stage.is_tf32,
        }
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
