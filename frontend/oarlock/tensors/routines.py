"""What one builder makes of operands of given types, kept to be run in NumPy again and again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from oarlock.op_builders import scope
from oarlock.op_builders.promotion import Computed
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import operations
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import COMPLEX, Program, returned
from oarlock_dialects.rules import RULES, InvalidValueError

# It gives a value, or a list of values in which some may be None.
Builder = Callable[..., Any]
# An argument without its data, as a kind and its details:
#   (TENSOR, shape, dtype)   (NUMBER, (), dtype)   (list, *items)   (slice, *parts)
#   (float, its hex), since 0.0 equals -0.0 and NaN nothing   (any other type, the value)
Form = tuple[Any, ...]
TENSOR, NUMBER = "tensor", "number"

# A routine takes a few kilobytes.
_MOST_KEPT = 4096


class Routine:
    def __init__(self, build: Builder, arguments: Form) -> None:
        self._build, self._arguments = build, arguments
        with scope.building() as builder:
            inputs = [
                builder.input(f"input{number}", shape, dtype)
                for number, (_, shape, dtype) in enumerate(_operands(arguments))
            ]
            results = self.build(inputs)
            given = {str(n): value for n, value in enumerate(results) if value is not None}
            program = builder.finish(given)
        self._is_given = [value is not None for value in results]
        self._interpreter = _Scheduled(program)

    def build(self, operands: Sequence[ir.Value]) -> list[Any]:
        """The same ops again, wherever ops are being built."""
        results = self._build(*_filled(self._arguments, iter(operands)))
        return list(results) if isinstance(results, list | tuple) else [results]

    def run(self, operands: Sequence[Array]) -> list[Any]:
        """A result may be a view of an operand, so nobody may write to it."""
        results = iter(self._interpreter(*operands))
        return [next(results) if is_given else None for is_given in self._is_given]


_kept = functools.lru_cache(maxsize=_MOST_KEPT)(Routine)


def routine_for(build: Builder, arguments: Form) -> Routine:
    try:
        return _kept(build, arguments)
    except TypeError:
        # An argument has no hash. It is for the builder to say what is wrong with it.
        pass
    return Routine(build, arguments)


def _operands(form: Form) -> Iterator[Form]:
    if form[0] in (TENSOR, NUMBER):
        yield form
    elif form[0] in (list, slice):
        for item in form[1:]:
            yield from _operands(item)


def _filled(form: Form, operands: Iterator[ir.Value]) -> Any:
    kind, *details = form
    if kind in (TENSOR, NUMBER):
        return next(operands) if kind == TENSOR else Computed(next(operands))
    if kind in (list, slice):
        items = [_filled(item, operands) for item in details]
        return items if kind is list else slice(*items)
    return float.fromhex(details[0]) if kind is float else details[0]


def _decomposed(op: ir.Operation) -> ir.Value | None:
    decompose = RULES[op.name].decompose
    return decompose(op) if decompose and _lacks_reference(op) else None


def _lacks_reference(op: ir.Operation) -> bool:
    return op.name in RULES and RULES[op.name].reference is None


def _live_ops(function: ir.Operation) -> list[ir.Operation]:
    *body, end = operations.ops_in(operations.body(function))
    live, needed = [end], set(end.operands)
    for op in reversed(body):
        if not needed.isdisjoint(op.results):
            live.append(op)
            needed.update(op.operands)
    return live[::-1]


class _Scheduled(Interpreter):
    """Reads the IR once, which costs more than small ops do."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        main = program.main()
        self._is_complex = program.get(COMPLEX) is not None
        if any(map(_lacks_reference, operations.nested_ops(main))):
            rewrite(program, _decomposed)
        slots = {value: slot for slot, value in enumerate(operations.body(main).arguments)}
        # For each op: how to find its results, its operands' slots, and the slots that it frees.
        self._steps: list[tuple[Callable[[list[Array]], list[Array]], list[int], list[int]]] = []
        *body, end = _live_ops(main)
        last_users = {operand: op for op in (*body, end) for operand in op.operands}
        for op in body:
            dying = [operand for operand in op.operands if last_users[operand] is op]
            read, freed = ([slots[value] for value in some] for some in (op.operands, dying))
            self._steps.append((self._evaluator(op), read, freed))
            for result in op.results:
                slots[result] = len(slots)
        self._returned = [slots[value] for value in returned(main)]

    def _evaluator(self, op: ir.Operation) -> Callable[[list[Array]], list[Array]]:
        reference = RULES[op.name].reference if op.name in RULES else None
        if reference is None or len(op.results) != 1:
            # Such an op may run a function of its own.
            general = Interpreter(self.program)
            return lambda operands: general.results(op, operands, {})
        if op.name == "oar.full":
            filled = [reference(op, [], {})]
            return lambda _: filled
        return lambda operands: [np.asarray(reference(op, operands, {}))]

    def __call__(self, *inputs: Array) -> list[Array]:
        return super().__call__(*inputs) if self._is_complex else self.run(None, inputs, {})

    def run(
        self, function: ir.Operation, inputs: Sequence[Array], dimensions: Mapping[str, int]
    ) -> list[Array]:
        values: list[Any] = list(inputs)
        try:
            with np.errstate(all="ignore"):
                for evaluate, read, freed in self._steps:
                    values += evaluate([values[slot] for slot in read])
                    for slot in freed:
                        values[slot] = None
        except InvalidValueError as error:
            raise CompileError(str(error)) from None
        return [values[slot] for slot in self._returned]
