"""The sizes at which a sharded program is judged, and the memory that it may use."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from mlir import ir

from oarlock_compiler.features.generation import PAST, Generation, can_generate, is_for_step_only
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import is_coordinate
from oarlock_dialects.program import Program
from oarlock_dialects.sizes import Size

_GOAL = "oar.goal"
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}

Evaluate = Callable[[Size], int]


@dataclass(frozen=True)
class Goal:
    # In bytes, on each device.
    memory_limit: int | None = None
    # By dynamic dimension. The others have their examples.
    sizes: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def checked(memory_limit: object, plan_sizes: object) -> Goal:
        limit = None if memory_limit is None else _byte_count(memory_limit)
        return Goal(limit, {} if plan_sizes is None else check_sizes(plan_sizes))

    @staticmethod
    def of(program: Program) -> Goal:
        stored = program.get(_GOAL, {})
        return Goal.checked(stored.get("memory_limit"), stored.get("sizes"))

    def record(self, program: Program) -> None:
        self.all_sizes(program)
        if self != Goal():
            program.set(_GOAL, {"memory_limit": self.memory_limit, "sizes": dict(self.sizes)})

    def all_sizes(self, program: Program) -> dict[str, int]:
        """Of the plain call's dimensions."""
        ranges, generates = program.ranges(), can_generate(program)
        own = {
            name: dimension
            for name, dimension in ranges.dimensions.items()
            if not is_coordinate(name) and not (generates and is_for_step_only(name))
        }
        for name, size in self.sizes.items():
            if name not in own:
                raise CompileError(
                    f"the sizes to plan for name the unknown dimension {name!r:.80}; "
                    f"the model has {', '.join(own) or 'only fixed sizes'}"
                )
            if not own[name].minimum <= size <= own[name].maximum:
                raise CompileError(
                    f"cannot plan for {name}={size}: "
                    f"it runs from {own[name].minimum} to {own[name].maximum}"
                )
        return {name: self.sizes.get(name, dimension.example) for name, dimension in own.items()}


@dataclass(frozen=True)
class Call:
    """One call of an entry point. That of `@step` adds one token to the plain call's."""

    function: ir.Operation
    evaluate: Evaluate
    # With the caches at their longest.
    evaluate_full: Evaluate

    def byte_count(self, value: ir.Value) -> int:
        return self.evaluate(tensors.byte_count(value))


def calls_of(program: Program) -> list[Call]:
    values = {name: each.example for name, each in program.ranges().dimensions.items()}
    values |= Goal.of(program).all_sizes(program)
    main, *steps = program.entry_points()
    calls, generation = [Call(main, _at(values), _at(values))], Generation.of(program)
    for step in steps:
        appends = (op for op in operations.ops_in(operations.body(step)) if op.name == "oar.append")
        lengths = sizes.names_in(tensors.shape(op.operands[1])[0] for op in appends)
        most = generation.max_length - 1 if generation else 0
        token = values | dict.fromkeys(lengths, 1)
        past = min(max((values[name] for name in lengths), default=0), most)
        calls.append(Call(step, _at(token | {PAST: past}), _at(token | {PAST: most})))
    return calls


def _at(values: Mapping[str, int]) -> Evaluate:
    return functools.cache(lambda size: sizes.evaluate(size, values))


def check_sizes(given: object) -> dict[str, int]:
    if not isinstance(given, Mapping):
        raise CompileError(
            f'the sizes to plan for are a dict such as {{"batch": 8}}, not {given!r:.80}'
        )
    for name, size in given.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 0:
            raise CompileError(f"cannot plan for {name!s:.80}={size!r:.80}: a size is an integer")
    return {name: int(size) for name, size in given.items()}


def _byte_count(limit: object) -> int:
    is_number = isinstance(limit, float) or hasattr(limit, "__index__")
    text = str(limit) if is_number or isinstance(limit, str) else ""
    match = re.fullmatch(
        r"\s*(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*([a-z]*)\s*", text.lower(), re.ASCII
    )
    count = int(Decimal(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if not 0 < count < 1 << 63:
        raise CompileError(
            "a memory limit is a positive number of bytes, perhaps with a unit as in 16GiB or "
            f"500MB, not {limit!r:.80}"
        )
    return count
