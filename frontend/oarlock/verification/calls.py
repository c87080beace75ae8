"""The calls on which a model is checked: their inputs, and the dimensions that those give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from mlir import ir

from oarlock_compiler.features.generation import PAST, POSITIONS, can_generate, is_for_step_only
from oarlock_dialects import complexes, dtypes, operations, sizes, tensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import is_coordinate
from oarlock_dialects.program import MAIN, STEP, Program, input_attributes, named_inputs
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import Kind, kind_of

# Past one tile of attention, and a multiple of no vector's length.
_LONGEST = 67
_CACHED_TOKENS = 5


@dataclass(frozen=True)
class Call:
    function: str
    inputs: Mapping[str, Array]
    dimensions: Mapping[str, int]

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, self.dimensions) for size in tensors.shape(value))


def users_inputs(program: Program) -> dict[str, ir.Value]:
    hides = is_for_step_only if can_generate(program) else lambda name: False
    return {n: value for n, value in named_inputs(program.main()).items() if not hides(n)}


def plain_call(program: Program, given: Mapping[str, Array], chosen: Mapping[str, int]) -> Call:
    """Makes up the inputs that are not given. `chosen` sets dimensions."""
    ranges, expected = program.ranges(), users_inputs(program)
    if unknown := sorted(given.keys() - expected.keys()):
        known = ", ".join(expected) or "none"
        raise CompileError(f"the model has no input {unknown[0]!r}; its inputs are: {known}")
    settled = {PAST: 0} if can_generate(program) else {}
    free = [name for name in ranges.dimensions if not is_coordinate(name) and name not in settled]
    if unknown := sorted(chosen.keys() - set(free)):
        raise CompileError(
            f"the model has no dimension {unknown[0]!r}; it has: {', '.join(free) or 'none'}"
        )
    settled |= chosen
    given = {name: complexes.pairs_view(data) for name, data in given.items()}
    for name, data in given.items():
        for size, extent in zip(tensors.shape(expected[name]), data.shape, strict=False):
            if linear := sizes.as_linear(size):
                settled.setdefault(linear[0], (extent - linear[2]) // linear[1])
    call = Call(MAIN, given, _all_dimensions(ranges, settled))
    for name, data in given.items():
        wanted = call.shape(expected[name]), tensors.dtype(expected[name])
        if (data.shape, data.dtype) != wanted:
            raise CompileError(
                f"input {name!r} is {data.dtype} {list(data.shape)}, "
                f"but must be {wanted[1]} {list(wanted[0])}"
            )
    return _completed(program.main(), call)


def step_call(program: Program, plain: Call, is_prompt: bool) -> Call:
    """The plain call's tokens as a prompt, or one more token after a made-up cache."""
    step, ranges = program.functions()[STEP], program.ranges()
    if is_prompt:
        kept = {name: plain.inputs[name] for name in ("input_ids", "attention_mask")}
        return _completed(step, Call(STEP, kept, plain.dimensions))
    length = str(tensors.shape(named_inputs(step)["input_ids"])[1])
    changed = {
        PAST: min(_CACHED_TOKENS, ranges.dimensions[PAST].maximum),
        length: ranges.dimensions[length].minimum,
    }
    return _completed(step, Call(STEP, {}, {**plain.dimensions, **changed}))


def _all_dimensions(ranges: Ranges, settled: Mapping[str, int]) -> dict[str, int]:
    examples = {name: dimension.example for name, dimension in ranges.dimensions.items()}
    awkward = {
        name: max(d.minimum, min(max(d.example, 2), _LONGEST, d.maximum))
        for name, d in ranges.dimensions.items()
    }
    for name, value in settled.items():
        if not (d := ranges.dimensions[name]).minimum <= value <= d.maximum:
            raise CompileError(f"{name} = {value} is outside its range, {d.minimum} to {d.maximum}")
    for defaults in (awkward, examples):
        values = {n: 0 if is_coordinate(n) else v for n, v in {**defaults, **settled}.items()}
        if all(sizes.evaluate(slack, values) >= 0 for slack in ranges.slacks):
            return values
    raise CompileError("the sizes are too large together for the model")


def _completed(function: ir.Operation, call: Call) -> Call:
    random, inputs = np.random.default_rng(0), {}
    for entry, (name, value) in zip(
        input_attributes(function), named_inputs(function).items(), strict=True
    ):
        shape, dtype = call.shape(value), tensors.dtype(value)
        if name in call.inputs:
            data = call.inputs[name]
        elif "oar.default" in entry:
            data = np.full(shape, entry["oar.default"])
        elif name == POSITIONS and PAST in call.dimensions:
            data = np.broadcast_to(call.dimensions[PAST] + np.arange(shape[-1]), shape)
        elif dtypes.is_float(dtype):
            data = random.standard_normal(shape)
        elif rows := _rows_indexed(value, call):
            data = random.integers(0, min(rows, int(dtypes.value_range(dtype)[1]) + 1), shape)
        else:
            # It serves as a mask, a count and a divisor.
            data = np.ones(shape)
        inputs[name] = np.array(data, dtype, order="C")
    return Call(call.function, inputs, call.dimensions)


def _rows_indexed(value: ir.Value, call: Call) -> int | None:
    """The size of the shortest axis that the value indexes."""
    found = []
    for use in value.uses:
        op = use.owner.operation
        if kind_of(op) == Kind.VIEW or op.name == "oar.cast":
            found.append(_rows_indexed(op.result, call))
        elif op.name == "oar.gather" and use.operand_number > 0:
            axes = [n for n, axis in enumerate(operations.attribute(op, "axes")) if axis == -1]
            found.append(call.shape(op.operands[0])[axes[use.operand_number - 1]])
    return min(filter(None, found), default=None)
