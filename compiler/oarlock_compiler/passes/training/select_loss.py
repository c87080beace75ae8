from __future__ import annotations

import json
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.training import LOSS, Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.training.step_parts import set_outputs
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program, output_names, returned


@dataclass(frozen=True)
class SelectLoss(Pass):
    """Leaves a training step one output: that which is named `loss`, or else the first."""

    name = "select-loss"

    def run(self, program: Program) -> None:
        if Training.of(program) is None:
            return
        main, loss = program.main(), _find_loss(program)
        with ir.InsertionPoint(operations.ops_in(operations.body(main))[-1]), loss.location:
            loss = ops.cast(loss, dtypes.widened(tensors.dtype(loss)))
        set_outputs(main, [(LOSS, loss)])
        if signature := program.get("oar.signature"):
            result = {"result": {"tensor": LOSS}}
            program.set("oar.signature", json.dumps(json.loads(signature) | result))


def _find_loss(program: Program) -> ir.Value:
    main = program.main()
    outputs = dict(zip(output_names(main), returned(main), strict=True))
    if not outputs:
        raise CompileError("a model that is trained must return its loss, but returns no tensor")
    name = LOSS if LOSS in outputs else next(iter(outputs))
    shape, kind = program.outer_type("outputs", name, outputs[name])
    if shape:
        remedy = "pass labels, or return a loss" if name == "logits" else "take its mean"
        raise CompileError(
            f"the loss must be a scalar, but the model's output {name!r} has the shape "
            f"{sizes.format_shape(shape)}; {remedy}"
        )
    if not dtypes.is_float(kind):
        raise CompileError(f"the loss must be a float, but the model's output {name!r} is {kind}")
    return outputs[name]
