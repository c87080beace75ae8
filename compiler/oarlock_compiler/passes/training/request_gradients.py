from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler import training
from oarlock_compiler.parameters import Naming, stored_ops
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.remarks import remark
from oarlock_compiler.passes.training import loss_scaling
from oarlock_compiler.passes.training.step_parts import matching, set_outputs
from oarlock_compiler.training import Training
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program, output_names, returned
from oarlock_dialects.rules import Kind, kind_of


@dataclass(frozen=True)
class RequestGradients(Pass):
    """In a training step, makes a state of each trained weight, and asks for its gradient.

    `@forward` then returns the loss, and an `oar.gradient` under each parameter's name. The state
    of a narrow weight is f32. A step that computes in f16 differentiates its loss times a scale.
    """

    name = "request-gradients"
    precision: str = ""

    def run(self, program: Program) -> None:
        if (step := Training.of(program)) is None:
            return
        main = program.main()
        loss = _find_loss(main)
        weights = _trained_weights(program, step, loss)
        kinds = {tensors.dtype(op.result) for op in weights.values()}
        is_scaled = self.precision == "f16" or (not self.precision and dtypes.F16 in kinds)
        first = 1 + max(_variable_numbers(main), default=-1)
        variables = {
            name: _make_variable(program, op, number)
            for number, (name, op) in enumerate(weights.items(), first)
        }
        end = operations.ops_in(operations.body(main))[-1]
        with ir.InsertionPoint(end), loss.location:
            loss = ops.cast(loss, dtypes.widened(tensors.dtype(loss)))
            seed = loss_scaling.first_scale(program) if is_scaled else ops.full_like(loss, 1)
            seed = ops.cast(seed, tensors.dtype(loss))
            gradients = {name: ops.gradient([loss], [seed], by) for name, by in variables.items()}
        set_outputs(main, [(training.LOSS, loss), *gradients.items()])
        dataclasses.replace(step, parameters=list(variables)).record(program)
        if signature := program.get("oar.signature"):
            result = {"result": {"tensor": training.LOSS}}
            program.set("oar.signature", json.dumps(json.loads(signature) | result))
        if idle := _idle_weights(program, step, weights):
            more = f", nor are {len(idle) - 1} more" * (len(idle) > 1)
            cause = "no gradient of the loss reaches it"
            remark(program, self.name, idle[0], f"{_name(idle[0])} is not trained{more}: {cause}")


def _name(op: ir.Operation) -> str:
    return str(attribute(op, "name"))


def _find_loss(main: ir.Operation) -> ir.Value:
    outputs = dict(zip(output_names(main), returned(main), strict=True))
    if not outputs:
        raise CompileError("a model that is trained must return its loss, but returns no tensor")
    name = training.LOSS if training.LOSS in outputs else next(iter(outputs))
    shape, kind = tensors.describe_type(outputs[name].type)
    if shape:
        remedy = "pass labels, or return a loss" if name == "logits" else "take its mean"
        raise CompileError(
            f"the loss must be a scalar, but the model's output {name!r} has the shape "
            f"{sizes.format_shape(shape)}; {remedy}"
        )
    if not dtypes.is_float(kind):
        raise CompileError(f"the loss must be a float, but the model's output {name!r} is {kind}")
    return outputs[name]


def _candidates(program: Program, step: Training) -> dict[str, ir.Operation]:
    """The float weights that have a name in the source model, and that nothing freezes."""
    stored = stored_ops(program.main())
    left_out = {*Naming.of(program).fixed, *program.get(training.UNTRAINED, ())}
    left_out |= matching(program, "frozen", step.optimizer.frozen)
    return {
        name: op
        for name, op in stored.items()
        if "#" not in name and name not in left_out and op.name == "oar.weight"
        if dtypes.is_float(tensors.dtype(op.result)) and tensors.dtype(op.result).itemsize > 1
    }


def _trained_weights(program: Program, step: Training, loss: ir.Value) -> dict[str, ir.Operation]:
    # As in PyTorch, a parameter with no gradient does not even decay.
    reached, pending = {loss}, [loss]
    while pending:
        op = operations.producer(pending.pop())
        if op is not None and op.name != "oar.stop_gradient":
            found = {v for v in op.operands if dtypes.is_float(tensors.dtype(v))} - reached
            reached |= found
            pending += found
    candidates = _candidates(program, step)
    weights = {name: op for name, op in candidates.items() if op.result in reached}
    if not weights:
        raise CompileError(
            "there is nothing to train: "
            + (
                "no gradient of the loss reaches a parameter"
                if candidates
                else "the loss uses no parameter that is not frozen. A function's parameters are "
                "the named arrays that it closes over, not its arguments"
            )
        )
    return weights


def _idle_weights(program: Program, step: Training, trained: Collection[str]) -> list[ir.Operation]:
    return [op for name, op in _candidates(program, step).items() if name not in trained]


def _variable_numbers(main: ir.Operation) -> list[int]:
    markers = (op for op in operations.nested_ops(main) if kind_of(op) == Kind.DERIVATIVE)
    return [attribute(op, "number", 0) for op in markers]


def _make_variable(program: Program, weight: ir.Operation, number: int) -> ir.Value:
    name, (shape, kind) = _name(weight), tensors.describe_type(weight.result.type)
    wide = dtypes.widened(kind)
    if wide != kind and name in program.weights:
        program.weights = {**program.weights, name: program.weights[name].astype(wide)}
    with ir.InsertionPoint(weight), weight.location:
        variable = ops.variable(ops.state(name, shape, wide), number)
        weight.result.replace_all_uses_with(ops.cast(variable, kind))
    weight.erase()
    return variable
