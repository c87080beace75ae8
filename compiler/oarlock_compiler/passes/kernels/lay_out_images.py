from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.placement import DevicePass, placed_like
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import ops, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.contractions import conv_like, padded_image
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of

# Below this many channels, a tap is too short to pay for finding its address.
_FEWEST_CHANNELS = 16


@dataclass(frozen=True)
class LayOutImages(DevicePass):
    """Puts each convolution's input in memory with its channels adjacent.

    An input with few channels is stored with its padding, so that a whole row of the window is one
    run of memory. With `keeps_planes` its channels stay where they are, since that copy is faster.
    """

    name = "lay-out-images"
    # 1 if the backend's convolution reads single elements, and not runs of channels.
    keeps_planes: int = 0

    def run(self, program: Program) -> None:
        own = (op for function in program.entry_points() for op in self.own_ops(function))
        found = [op for op in own if op.name == "oar.conv"]
        for op in found:
            with ir.InsertionPoint(op), op.location:
                _lay_out(op, bool(self.keeps_planes))
        if found:
            clean_up(program)


def _lay_out(conv: ir.Operation, keeps_planes: bool) -> None:
    image, kernel = conv.operands
    is_padded = any(attribute(conv, "low") + attribute(conv, "high"))
    has_few = kernel.type.shape[-2] < _FEWEST_CHANNELS
    view = producer(image, "oar.transpose") if keeps_planes and has_few else None
    order = attribute(view, "permutation") if view else range(tensors.rank(image))
    if is_padded and has_few:
        unpadded = [[0] * len(attribute(conv, "low"))] * 2
        stored = ops.materialize(ops.transpose(padded_image(conv), inverse(order)))
        replacement = conv_like(conv, ops.transpose(stored, order), kernel, unpadded)
        conv.result.replace_all_uses_with(placed_like(conv, replacement))
    elif kind_of(producer(source := view.operands[0] if view else image)) == Kind.VIEW:
        conv.operands[0] = ops.transpose(ops.materialize(source), order)
