from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.auto.goal import calls_of
from oarlock_compiler.passes.sharding.strategies import PRESETS
from oarlock_dialects import layouts, operations, shardings, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import MICRO_BATCH, Axis, device_count
from oarlock_dialects.program import Program
from oarlock_dialects.shardings import Annotation, Sharding

# By default, for each position on the axis.
_MICRO_BATCHES = 2


@dataclass(frozen=True)
class SplitBatch(Pass):
    """Makes a pipeline's micro-batches one more axis of the mesh, which splits the batch first.

    Partitioning then gives the program of one micro-batch, padded and masked like any other share.
    `@step` stays whole, as its caches do.
    """

    name = "split-batch"

    def run(self, program: Program) -> None:
        if (settings := Pipelining.of(program)) is None:
            return
        _check_unused(program, settings.axis)
        inputs = [value for value, _ in PRESETS["data"](program.main())]
        count = _count(program, settings, inputs[0] if inputs else None)
        dataclasses.replace(settings, micro_batches=count).record(program)
        if count == 1:
            return
        if MICRO_BATCH in program.ranges().dimensions:
            raise CompileError(f"the dimension name {MICRO_BATCH} is taken by the pipeline")
        axis = Axis(MICRO_BATCH, count)
        with ir.InsertionPoint(program.main()):
            operations.create("oar.axis", [], [], name=axis.name, size=axis.size)
        for value in inputs:
            old = _annotation(program, value)
            axes = (axis, *layouts.axes_of(old.sharding.dimensions[0]))
            new = old.sharding.with_layout(0, layouts.evenly(tensors.shape(value)[0], axes))
            annotating.note(value, shardings.to_attribute(Annotation(new, old.open)))


def _check_unused(program: Program, axis: str) -> None:
    for block in map(operations.body, program.entry_points()):
        results = (result for op in operations.ops_in(block) for result in op.results)
        for value in (*block.arguments, *results):
            given = annotating.spelled_annotation(value)
            if given is not None and axis in shardings.axis_names(given):
                raise CompileError(
                    f"the sharding of {annotating.name_of(value)} uses the axis {axis}, which "
                    "holds the stages of a pipeline and can split no tensor"
                )


def _annotation(program: Program, value: ir.Value) -> Annotation:
    rank = tensors.rank(value)
    unsaid = Annotation(Sharding.replicated(rank), frozenset(range(rank)))
    return annotating.annotation_of(value, program.mesh()) or unsaid


def _count(program: Program, settings: Pipelining, first_input: ir.Value | None) -> int:
    batch = 1 if first_input is None else tensors.shape(first_input)[0]
    if asked := settings.micro_batches:
        if isinstance(batch, int) and asked > max(batch, 1):
            raise CompileError(
                f"a batch of {batch} cannot be cut into {asked} micro-batches; the batch is the "
                "first dimension of the first input"
            )
        return asked
    most = _MICRO_BATCHES * settings.positions(program)
    if first_input is None:
        return 1
    if not isinstance(batch, int) and Training.of(program):
        return most
    sharers = layouts.axes_of(_annotation(program, first_input).sharding.dimensions[0])
    return max(1, min(most, calls_of(program)[0].evaluate(batch) // device_count(sharers)))
