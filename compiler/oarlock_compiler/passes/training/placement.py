"""Where on the mesh a parameter, its gradient and its optimizer's tensors lie. This is ZeRO."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.sharding.strategies import zero_stages
from oarlock_dialects import layouts, operations, ops, shardings, sizes, tensors
from oarlock_dialects.layouts import Layout
from oarlock_dialects.mesh import Axis
from oarlock_dialects.program import Program
from oarlock_dialects.shardings import Annotation, Sharding
from oarlock_dialects.sizes import Shape


@dataclass(frozen=True)
class Placement:
    # As the model multiplies by it.
    used: Sharding
    # Between calls.
    parameter: Sharding
    # Once it has been summed over the devices.
    gradient: Sharding
    # The moments, and so the work of the update.
    optimizer: Sharding

    @staticmethod
    def of(program: Program, state: ir.Value) -> Placement:
        """Propagation has said how the state is used."""
        shape = tensors.shape(state)
        found = annotating.annotation_of(state, program.mesh())
        used = Sharding(tuple(map(_unfolded, found.sharding.dimensions))) if found else None
        used = used or Sharding.replicated(len(shape))
        # From the stage 1, 2 and 3 on.
        split = [used, used, used]
        for axis, stage in sorted(zero_stages(program).items(), key=lambda item: -item[1]):
            # Gathering a vector at each use would cost more than its share saves.
            count = stage if len(shape) > 1 else min(stage, 2)
            split[:count] = [_with_axis(split[0], tuple(state.type.shape), axis)] * count
        return Placement(used, *split[::-1])


def _unfolded(layout: Layout) -> Layout:
    """A checkpoint knows a share as one chunk of each run."""
    return tuple(layouts.evenly(r.size, r.axes)[0] if r.folded else r for r in layout)


def _with_axis(sharding: Sharding, shape: tuple[int, ...], axis: Axis) -> Sharding:
    """Split further, with the least padding. The first dimension is gathered without a shuffle."""
    if axis in sharding.axes:
        return sharding
    options = []
    for number, layout in enumerate(sharding.dimensions):
        if not layout:
            options.append(sharding.with_layout(number, layouts.evenly(shape[number], [axis])))
        elif (last := layout[-1]).chunk % axis.size == 0:
            run = dataclasses.replace(last, axes=(*last.axes, axis), chunk=last.chunk // axis.size)
            options.append(sharding.with_layout(number, (*layout[:-1], run)))
    return min([sharding, *options], key=lambda each: _count(each.local_shape(shape)))


def _count(shape: Shape) -> int:
    return sizes.evaluate(sizes.product(shape), {})


def place(value: ir.Value, sharding: Sharding) -> ir.Value:
    """Says where a value is computed."""
    is_split = sharding.axes or sharding.pending
    annotating.note(value, shardings.to_attribute(Annotation(sharding)) if is_split else None)
    return value


def moved(value: ir.Value, sharding: Sharding) -> ir.Value:
    return ops.shard(value, shardings.to_attribute(Annotation(sharding)))


def gather_for_use(state: ir.Value, placement: Placement) -> None:
    """Has the model read a state that lies elsewhere. It travels in the type that is read."""
    source = place(state, placement.parameter)
    if placement.parameter == placement.used:
        return
    users = operations.users(state)
    if len(users) == 1 and users[0].name == "oar.cast":
        source = place(users[0].result, placement.parameter)
    uses = [(use.owner.operation, use.operand_number) for use in source.uses]
    with ir.InsertionPoint.after(source.owner.operation), source.location:
        gathered = moved(source, placement.used)
    for user, position in uses:
        user.operands[position] = gathered
