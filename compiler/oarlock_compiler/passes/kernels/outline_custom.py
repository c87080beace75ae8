from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.custom.call import Call
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.placement import FALLBACK, is_fallback, mark_fallback, mark_launch
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops.custom import CUSTOM, custom, inputs_of, result_types
from oarlock_dialects.program import Program, finish_function, new_function
from oarlock_dialects.ranges import Ranges


@dataclass(frozen=True)
class OutlineCustom(Pass):
    """Makes each call of a custom kernel a launch of its own, which gives all of its results.

    Its operands are then stored whole, but for reshapes, which move nothing.
    """

    name = "outline-custom"

    def run(self, program: Program) -> None:
        kernels: dict[Hashable, str] = {}
        for function in program.entry_points():
            launches: dict[Hashable, ir.Operation] = {}
            for op in operations.ops_in(operations.body(function)):
                if op.name != CUSTOM:
                    continue
                sources = list(map(_behind_reshapes, inputs_of(op)))
                types = tuple(value.type for value in (*sources, *op.operands))
                kind = (types, *result_types(op), *_call_attributes(op).items())
                if kind not in kernels:
                    kernels[kind] = f"custom_{len(kernels)}"
                    with ir.InsertionPoint(function), op.location:
                        _outline(kernels[kind], op, sources)
                if (key := (kind, *sources)) not in launches:
                    launches[key] = _launch(kernels[kind], op, sources, program.ranges())
                op.result.replace_all_uses_with(launches[key].results[attribute(op, "index", 0)])
        if kernels:
            clean_up(program)


def _behind_reshapes(value: ir.Value) -> ir.Value:
    reshape = producer(value, "oar.reshape")
    return _behind_reshapes(reshape.operands[0]) if reshape else value


def _call_attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    listed = operations.attributes_of(op).items()
    return {k: v for k, v in listed if k not in ("origin", "count", "index") and "." not in k}


def _outline(name: str, op: ir.Operation, sources: Sequence[ir.Value]) -> None:
    function = new_function(name, private=True)
    if is_fallback(op):
        mark_fallback(function)
    block = operations.body(function)
    with ir.InsertionPoint(block):
        inputs = [
            ops.reshape(block.add_argument(source.type, op.location), tensors.shape(value))
            for source, value in zip(sources, inputs_of(op), strict=True)
        ]
        results = custom(attribute(op, "origin"), inputs, result_types(op), **_call_attributes(op))
    finish_function(function, results)


def _launch(
    kernel: str, op: ir.Operation, sources: Sequence[ir.Value], ranges: Ranges
) -> ir.Operation:
    call = Call.of(op)
    where = f"the custom kernel {call.prototype.name}, at {operations.where(op)}"
    checks = [
        {"kind": "size", "where": f"{limit.what} of {where}"} for limit in call.limits(ranges)
    ]
    if call.prototype.status is not None:
        checks.append({"kind": "status", "where": where})
    attributes = {"kernel": ir.FlatSymbolRefAttr.get(kernel), "checks": checks or None}
    with ir.InsertionPoint(op), op.location:
        launch = operations.create("oar.launch", sources, result_types(op), **attributes)
    if is_fallback(op):
        mark_launch(launch, [(op.name, operations.where(op), attribute(op, FALLBACK))])
    return launch
