"""Prints a `gpu.module` in a language of the C family.

A vector is an array. Neighbouring ops that work lane by lane share one unrolled loop, in which a
value that nothing else uses is a scalar.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from mlir import ir

from oarlock_compiler.targets.gpu.expressions import c_type, expression, signed, size_of
from oarlock_compiler.targets.gpu.frame import (
    CONSTANT,
    ELEMENT,
    GLOBAL,
    MAY_ALIAS,
    NAME,
    PRIVATE,
    describe,
)
from oarlock_compiler.targets.gpu.lane_statements import LANE_STATEMENTS, print_constant
from oarlock_compiler.targets.gpu.source_writer import SourceWriter, space_of, width_of
from oarlock_compiler.targets.gpu.spellings import Spellings
from oarlock_compiler.targets.loops.memory import WIDEST_ACCESS
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_dialects.operations import attribute

_STORES = ("llvm.store", "llvm.intr.masked.store")
_TEST, _BRANCH = Spellings.uniform_test, Spellings.uniform_branch


def print_kernels(module: ir.Operation, spellings: Spellings) -> str:
    functions = operations.ops_in(operations.body(module))
    return "\n".join(_Printer(spellings).kernel(function) for function in functions)


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise CompileError(f"the name {name!r} cannot be printed as source")
    return name


def _has_barrier(region: ir.Region) -> bool:
    return any(
        op.name == "gpu.barrier" or any(map(_has_barrier, op.regions))
        for block in region
        for op in operations.ops_in(block)
    )


class _Printer:
    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings
        self._out = SourceWriter(spellings)
        # The ops that wait to share a loop over the lanes.
        self._run: list[ir.Operation] = []
        self._run_width = 0

    def kernel(self, function: ir.Operation) -> str:
        info, block = describe(function), operations.body(function)
        given = list(zip(block.arguments, function.attributes["arg_attrs"], strict=True))
        parameters = "".join(f"\n    {self._parameter(*pair)}," for pair in given).rstrip(",")
        if origin := str(Source.of(function.location)):
            # Quoted and escaped, so that no name in a model can end the comment.
            self._out.line(f"// {json.dumps(origin)}")
        head = self._spellings.kernel.format(
            name=_identifier(info.symbol), threads=info.threads, parameters=parameters
        )
        with self._out.nested(head):
            if prologue := self._spellings.buffer_prologue:
                for value, attributes in given:
                    if space_of(value) == GLOBAL:
                        self._out.line(self._buffer(prologue, value, attributes))
            self._block(block)
        return self._out.source()

    def _parameter(self, value: ir.Value, attributes: ir.DictAttr) -> str:
        name = self._out.texts[value] = _identifier(attributes[NAME].value)
        if space_of(value) is None:
            return f"{self._out.type_of(value)} {name}"
        if space_of(value) == CONSTANT:
            self._out.texts[value] = f"&{name}"
            return self._spellings.tensor_map_parameter.format(name=name)
        self._out.pointees[value] = c_type(attributes[ELEMENT].value)
        return self._buffer(self._spellings.buffer_parameter, value, attributes)

    def _buffer(self, spelling: str, value: ir.Value, attributes: ir.DictAttr) -> str:
        restrict = "" if MAY_ALIAS in attributes else self._spellings.restrict
        return spelling.format(
            pointer=self._out.type_of(value), restrict=restrict, name=self._out.texts[value]
        )

    def _block(self, block: ir.Block, targets: Sequence[ir.Value] = ()) -> None:
        """What it yields goes to the targets."""
        for op in operations.ops_in(block):
            if op.name in ("scf.yield", "scf.condition"):
                self._flush()
                self._out.assign(targets, list(op.operands)[op.name == "scf.condition" :])
            elif op.name != "gpu.return":
                self._op(op)
        self._flush()

    def _op(self, op: ir.Operation) -> None:
        if op.name == "arith.constant":
            return print_constant(self._out, op)
        if op.name in ("vector.broadcast", "llvm.extractvalue"):
            # Only the old value of a compare-and-swap is ever extracted.
            self._out.texts[op.result] = self._out.texts[op.operands[0]]
            return None
        if op.name in LANE_STATEMENTS:
            self._flush()
            return LANE_STATEMENTS[op.name](self._out, op)
        if op.name in _STATEMENTS:
            self._flush()
            return _STATEMENTS[op.name](self, op)
        is_store = op.name in _STORES
        width = width_of(op.operands[0] if is_store else op.results[0])
        if width and self._moves_whole_vector(op):
            return self._move_vector(op)
        if width:
            if width != self._run_width:
                self._flush()
            self._run.append(op)
            self._run_width = width
        if is_store:
            self._flush()
        if not width:
            self._compute(op)
        return None

    def _flush(self) -> None:
        run, self._run = self._run, []
        if not run:
            return
        members, arrays = set(run), set()
        for op in run:
            if op.name == "llvm.getelementptr":
                self._out.pointees[op.result] = c_type(op.attributes["elem_type"].value)
            if op.results and not members.issuperset(operations.users(op.result)):
                self._out.declare(op.result)
                arrays.add(op)
        with self._out.over_lanes(self._run_width):
            for op in run:
                if op in arrays:
                    self._out.line(f"{self._out.texts[op.result]} = {self._expression(op)};")
                else:
                    self._compute(op)

    def _compute(self, op: ir.Operation) -> None:
        if op.name not in _STORES:
            result, text = op.results[0], self._expression(op)
            copied = [x for x in op.operands if self._out.texts[x] == text and not width_of(result)]
            if copied and self._out.type_of(copied[0]) == self._out.type_of(result):
                self._out.texts[result] = text
                return None
            return self._out.define(result, text)
        value, pointer, *mask = op.operands
        address = self._out.address(pointer, value)
        is_private = space_of(pointer) == PRIVATE
        form = "({address})[0] = {value}" if is_private else self._spellings.store
        condition = f"if ({self._out.texts[mask[0]]}) " if mask else ""
        return self._out.line(
            f"{condition}{form.format(address=address, value=self._out.texts[value])};"
        )

    def _expression(self, op: ir.Operation) -> str:
        texts = [self._out.texts[operand] for operand in op.operands]
        if op.name == "llvm.getelementptr":
            pointee = self._out.pointees[op.result] = c_type(op.attributes["elem_type"].value)
            (fixed,) = op.attributes["rawConstantIndices"]
            offset = signed(texts[1], c_type(op.operands[1].type)) if texts[1:] else fixed
            return f"{self._out.pointer_to(op.operands[0], pointee)} + {offset}"
        if op.name in ("llvm.load", "llvm.intr.masked.load", "llvm.intr.masked.gather"):
            form = "({address})[0]" if space_of(op.operands[0]) == PRIVATE else self._spellings.load
            loaded = form.format(address=self._out.address(op.operands[0], op.result))
            return f"{texts[1]} ? {loaded} : {texts[2]}" if texts[1:] else loaded
        if op.name == "arith.select" and space_of(op.result) is not None:
            pointee = self._out.pointees[op.result] = self._out.pointees.get(op.operands[1], "u8")
            return f"{texts[0]} ? {texts[1]} : {self._out.pointer_to(op.operands[2], pointee)}"
        return expression(op, texts, self._spellings)

    def _moves_whole_vector(self, op: ir.Operation) -> bool:
        if op.name not in ("llvm.load", "llvm.store"):
            return False
        value = op.result if op.results else op.operands[0]
        whole = size_of(c_type(value.type)) * (width_of(value) or 1)
        return bool(attribute(op, "alignment", 1) >= min(whole, WIDEST_ACCESS))

    def _move_vector(self, op: ir.Operation) -> None:
        if op.results:
            form, value, pointer = self._spellings.load_vector, op.result, op.operands[0]
            array = self._out.declare(value)
        else:
            self._flush()
            form, (value, pointer) = self._spellings.store_vector, op.operands
            array = self._out.array(value)
        address = self._out.pointer_to(pointer, c_type(value.type))
        self._out.line(f"{form.format(address=address, value=array)};")

    def _for(self, op: ir.Operation) -> None:
        counter, *carried = operations.body(op).arguments
        start, stop, step, *initial = op.operands
        self._out.variables(carried, list(op.results))
        self._out.assign(carried, initial)
        name, kind = self._out.name(counter), c_type(counter.type)
        test = f"{signed(name, kind)} < {signed(self._out.texts[stop], kind)}"
        if self._spellings.uniform_test != _TEST and _has_barrier(op.regions[0]):
            test = self._spellings.uniform_test.format(test)
        first, stride = self._out.texts[start], self._out.texts[step]
        with self._out.nested(f"for ({kind} {name} = {first}; {test}; {name} += {stride})"):
            self._block(operations.body(op), carried)

    def _while(self, op: ir.Operation) -> None:
        before, after = (region.blocks[0] for region in op.regions)
        self._out.variables(list(before.arguments))
        self._out.variables(list(after.arguments), list(op.results))
        self._out.assign(list(before.arguments), list(op.operands))
        with self._out.nested("while (true)"):
            self._block(before, list(after.arguments))
            self._out.line(
                f"if (!{self._out.texts[operations.ops_in(before)[-1].operands[0]]}) break;"
            )
            self._block(after, list(before.arguments))

    def _if(self, op: ir.Operation) -> None:
        self._out.variables(list(op.results))
        condition, uniform = self._out.texts[op.operands[0]], self._spellings.uniform_branch
        heads = [f"if ({condition})", "else"]
        if uniform != _BRANCH and any(map(_has_barrier, op.regions)):
            heads = [
                (uniform if _has_barrier(region) else _BRANCH).format(test)
                for region, test in zip(op.regions, (condition, f"!{condition}"), strict=True)
            ]
        for head, region in zip(heads, op.regions, strict=True):
            for block in region:
                with self._out.nested(head):
                    self._block(block, list(op.results))

    def _barrier(self, op: ir.Operation) -> None:
        self._out.line(f"{self._spellings.ops[op.name]};")

    def _compare_and_swap(self, op: ir.Operation) -> None:
        pointer, expected, value = op.operands
        kind = c_type(value.type)
        operands = (
            self._out.pointer_to(pointer, kind),
            self._out.texts[expected],
            self._out.texts[value],
        )
        swap = self._spellings.ops[op.name].format(*operands)
        self._out.line(f"{kind} {self._out.name(op.result)} = {swap};")

    def _extern(self, op: ir.Operation) -> None:
        """A vector is passed as an array. So is a result that is one, ahead of the operands."""
        arguments = [self._out.array(x) if width_of(x) else self._out.texts[x] for x in op.operands]
        fills_array = bool(op.results and width_of(op.result))
        if fills_array:
            arguments.insert(0, self._out.declare(op.result))
        for region in op.regions:
            block = region.blocks[0]
            parameters = ", ".join(
                f"{self._out.type_of(x)} {self._out.name(x)}" for x in block.arguments
            )
            arguments.append(self._out.new_name("lambda"))
            with self._out.nested(
                f"auto {arguments[-1]} = {self._spellings.function_value.format(parameters)}", ";"
            ):
                self._block(block)
        call = f"{attribute(op, 'callee')}({', '.join(arguments)})"
        if op.results and not fills_array:
            self._out.define(op.result, call)
        else:
            self._out.line(f"{call};")


# Like `LANE_STATEMENTS`, these cannot be moved ahead of a loop over the lanes.
_STATEMENTS = {
    "gpu.barrier": _Printer._barrier,
    "llvm.cmpxchg": _Printer._compare_and_swap,
    "oar.extern": _Printer._extern,
    "scf.for": _Printer._for,
    "scf.if": _Printer._if,
    "scf.while": _Printer._while,
}
