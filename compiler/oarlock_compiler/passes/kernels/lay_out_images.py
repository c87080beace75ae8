from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.passes.placement import DevicePass, placed_like
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import ops
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.contractions import conv_like, padded_image
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of

# Below this many channels, a tap is too short to pay for finding its address.
_FEWEST_CHANNELS = 16


@dataclass(frozen=True)
class LayOutImages(DevicePass):
    """Puts each convolution's input in memory with its channels adjacent.

    An input with few channels is stored with its padding, so that a whole row of the window is one
    run of memory.
    """

    name = "lay-out-images"

    def run(self, program: Program) -> None:
        own = (op for function in program.entry_points() for op in self.own_ops(function))
        found = [op for op in own if op.name == "oar.conv"]
        for op in found:
            with ir.InsertionPoint(op), op.location:
                _lay_out(op)
        if found:
            clean_up(program)


def _lay_out(conv: ir.Operation) -> None:
    image, kernel = conv.operands
    is_padded = any(attribute(conv, "low") + attribute(conv, "high"))
    if is_padded and kernel.type.shape[-2] < _FEWEST_CHANNELS:
        unpadded = [[0] * len(attribute(conv, "low"))] * 2
        image = ops.materialize(padded_image(conv))
        conv.result.replace_all_uses_with(
            placed_like(conv, conv_like(conv, image, kernel, unpadded))
        )
    elif kind_of(producer(image)) == Kind.VIEW:
        conv.operands[0] = ops.materialize(image)
