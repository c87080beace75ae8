from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.generation import CACHE_PREFIX
from oarlock_compiler.features.pipelining import Pipelining
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.pipelining.assignment import AFTER, BEFORE, Assignment
from oarlock_compiler.passes.pipelining.stages import unmarked_location
from oarlock_compiler.passes.sharding.partition import PARTITIONED
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import MICRO_BATCH
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.ops import pipelining
from oarlock_dialects.program import (
    MAIN,
    POSITION,
    STEP,
    Program,
    finish_function,
    input_attributes,
    new_function,
)

# On a message, and on the `oar.finish` of a stage: its part of the call, and the stage it is from.
PART, STAGE = "oar.part", "oar.from_stage"


@dataclass(frozen=True)
class SplitStages(Pass):
    """Replaces each entry point of a pipeline by one function for each position on its axis.

    A function has the ops of its stages, for one micro-batch, and its own copy of whatever belongs
    to no stage. Any other value is sent. A trained tensor lives with its update, so a tied weight
    is sent to its other stage in each call. States of the whole step are at every position.
    """

    name = "split-stages"

    def run(self, program: Program) -> None:
        if (settings := Pipelining.of(program)) is None:
            return
        is_joined = all(axis.name != MICRO_BATCH for axis in program.mesh())
        if not (program.get(PARTITIONED) and is_joined) or POSITION in program.main().attributes:
            raise CompileError(f"{self.name} runs once, after partition and join-micro-batches")
        for function in program.entry_points():
            is_plain = attribute(function, "sym_name") == MAIN
            count = (settings.micro_batches or 1) if is_plain else 1
            _Splitter(program, function, settings, Assignment(program, function, count)).run()


class _Splitter:
    def __init__(
        self, program: Program, function: ir.Operation, settings: Pipelining, found: Assignment
    ) -> None:
        self._function, self._found, self._axis = function, found, settings.axis
        self._positions = range(settings.positions(program))
        self._trains = Training.of(program) is not None
        self._body = operations.ops_in(operations.body(function))
        # The stage of each value that is made at only one position.
        self._homes: dict[ir.Value, int] = {}
        for op in self._body:
            if op.name == "oar.update":
                target, value = op.operands
                state = producer(target, "oar.state")
                if state and not attribute(state, "name").startswith("#") and value in found.stages:
                    self._homes[target] = found.stages[value]
            elif op.results and op.results[0] in found.stages and not found.is_movable(op):
                self._homes |= {result: found.stages[result] for result in op.results}
        # The positions that need each value.
        self._wanted: dict[ir.Value, set[int]] = defaultdict(set)
        self._copies: list[dict[ir.Value, ir.Value]] = [{} for _ in self._positions]
        self._channels = 0

    def run(self) -> None:
        for op in reversed(self._body):
            makers = self._makers(op)
            for value in op.operands:
                self._wanted[value] |= makers
        functions = [self._start_function(position) for position in self._positions]
        blocks = list(map(operations.body, functions))
        *body, end = self._body
        for op in body:
            makers = self._makers(op)
            for position in makers:
                self._copy(op, position, blocks[position])
            for result in op.results:
                for receiver in sorted(self._wanted[result] - makers):
                    self._connect(result, receiver, blocks)
        for function, copies in zip(functions, self._copies, strict=True):
            with unmarked_location(end):
                finish_function(function, [copies[value] for value in end.operands])
        self._function.erase()

    def _makers(self, op: ir.Operation) -> set[int]:
        subjects = list(op.results) or list(op.operands)[: op.name == "oar.update"]
        wanted = set(self._positions)
        if op.results and op.name != "oar.append":
            wanted = {position for value in subjects for position in self._wanted[value]}
        if wanted and subjects and subjects[0] in self._homes:
            return {self._homes[subjects[0]] % len(self._positions)}
        return wanted

    def _start_function(self, position: int) -> ir.Operation:
        name = attribute(self._function, "sym_name")
        with ir.InsertionPoint(self._function), self._function.location:
            function = new_function(f"{name}.{position}" if position else name)
        arguments, kept = operations.body(self._function).arguments, []
        for value, entry in zip(arguments, input_attributes(self._function), strict=True):
            is_cache = name == STEP and entry["oar.name"].startswith(CACHE_PREFIX)
            if not is_cache or position in self._wanted[value]:
                copy = operations.body(function).add_argument(value.type, value.location)
                self._copies[position][value] = copy
                kept.append(entry)
        for key, stored in operations.attributes_of(self._function).items():
            if key not in function.attributes:
                function.attributes[key] = stored
        function.attributes["arg_attrs"] = operations.to_attribute(kept)
        function.attributes[POSITION] = operations.to_attribute(position)
        return function

    def _copy(self, op: ir.Operation, position: int, block: ir.Block) -> None:
        copies, copy = self._copies[position], op.clone(ir.InsertionPoint(block)).operation
        copy.location = unmarked_location(op)
        for number, value in enumerate(op.operands):
            copy.operands[number] = copies[value]
        copies.update(zip(op.results, copy.results, strict=True))
        if op.name == pipelining.FINISH and op.result in self._homes:
            self._note_part(copy, op.result)

    def _note_part(self, op: ir.Operation, value: ir.Value) -> None:
        op.attributes[PART] = operations.to_attribute(self._found.parts.get(value, BEFORE))
        op.attributes[STAGE] = operations.to_attribute(self._homes[value])

    def _connect(self, value: ir.Value, receiver: int, blocks: list[ir.Block]) -> None:
        sender = self._homes[value] % len(self._positions)
        route = {
            "axes": [self._axis],
            "sender": sender,
            "receiver": receiver,
            "channel": self._channels,
            "delivery": self._found.parts.get(value) == AFTER and not self._trains,
        }
        self._channels += 1
        with unmarked_location(value.owner.operation):
            with ir.InsertionPoint(blocks[sender]):
                sending = pipelining.send(self._copies[sender][value], **route)
                pipelining.wait_for(sending.result)
            with ir.InsertionPoint(blocks[receiver]):
                receiving = pipelining.recv(value.type, **route)
        self._note_part(sending, value)
        self._note_part(receiving, value)
        self._copies[receiver][value] = receiving.result
