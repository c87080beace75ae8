from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features import training
from oarlock_compiler.features.parameters import Naming, stored_ops
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.remarks import remark
from oarlock_compiler.passes.sharding import annotating
from oarlock_compiler.passes.training import loss_scaling
from oarlock_compiler.passes.training.step_parts import matching, set_outputs, trained_state
from oarlock_dialects import dtypes, operations, ops, shardings, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.control import LEAVE
from oarlock_dialects.program import Program, returned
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
        _keep_annotations(main)
        (loss,) = returned(main)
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
            seed = loss_scaling.first_scale(program) if is_scaled else ops.full_like(loss, 1)
            seed = ops.cast(seed, tensors.dtype(loss))
            gradients = {name: ops.gradient([loss], [seed], by) for name, by in variables.items()}
        set_outputs(main, [(training.LOSS, loss), *gradients.items()])
        dataclasses.replace(step, parameters=list(variables)).record(program)
        if idle := _idle_weights(program, step, weights):
            more = f", nor are {len(idle) - 1} more" * (len(idle) > 1)
            cause = "no gradient of the loss reaches it"
            remark(program, self.name, idle[0], f"{_name(idle[0])} is not trained{more}: {cause}")


def _name(op: ir.Operation) -> str:
    return str(attribute(op, "name"))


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
            floats = (v for v in op.operands if dtypes.is_float(tensors.dtype(v)))
            found = set(op.operands if op.name == LEAVE else floats) - reached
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
        state = trained_state(name, shape, wide)
        annotating.note(state, annotating.spelled_annotation(weight.result))
        variable = ops.variable(state, number)
        weight.result.replace_all_uses_with(ops.cast(variable, kind))
    weight.erase()
    return variable


def _keep_annotations(main: ir.Operation) -> None:
    """A plan's notes on activations become constraints, which rewrites keep and gradients share."""
    for op in operations.ops_in(operations.body(main)):
        if shardings.SHARDING in op.attributes and kind_of(op) != Kind.STORED:
            uses = [(use.owner, use.operand_number) for use in op.result.uses]
            with ir.InsertionPoint.after(op), op.location:
                constrained = ops.shard(op.result, op.attributes[shardings.SHARDING])
            del op.attributes[shardings.SHARDING]
            for user, position in uses:
                user.operands[position] = constrained
