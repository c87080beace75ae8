"""Prints a `gpu.module` in a language of the C family.

A vector is an array. Neighbouring ops that work lane by lane share one unrolled loop, in which a
value that nothing else uses is a scalar.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import llvm

from oarlock_compiler.targets.gpu.expressions import (
    c_type,
    element_type,
    expression,
    literal,
    signed,
    size_of,
)
from oarlock_compiler.targets.gpu.frame import (
    CONSTANT,
    ELEMENT,
    GLOBAL,
    MAY_ALIAS,
    NAME,
    PRIVATE,
    describe,
)
from oarlock_compiler.targets.gpu.spellings import Spellings
from oarlock_compiler.targets.loops.memory import WIDEST_ACCESS
from oarlock_dialects import operations
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_dialects.operations import attribute

_LANE = "lane"
_STORES = ("llvm.store", "llvm.intr.masked.store")
_INDENT = "  "
_TEST, _BRANCH = Spellings.uniform_test, Spellings.uniform_branch


def print_kernels(module: ir.Operation, spellings: Spellings) -> str:
    functions = operations.ops_in(operations.body(module))
    return "\n".join(_Printer(spellings).kernel(function) for function in functions)


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise CompileError(f"the name {name!r} cannot be printed as source")
    return name


def _width(value: ir.Value) -> int | None:
    kind = value.type
    return kind.shape[0] if isinstance(kind, ir.VectorType) else None


def _space(value: ir.Value) -> int | None:
    """None if it is no pointer."""
    kind = element_type(value.type)
    return llvm.PointerType(kind).address_space if str(kind).startswith("!llvm.ptr") else None


def _has_barrier(region: ir.Region) -> bool:
    return any(
        op.name == "gpu.barrier" or any(map(_has_barrier, op.regions))
        for block in region
        for op in operations.ops_in(block)
    )


class _Printer:
    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings
        self._lines: list[str] = []
        self._depth = 0
        # Each value as an operand. For a vector it is one lane's, and may mention `lane`.
        self._texts: dict[ir.Value, str] = {}
        self._pointees: dict[ir.Value, str] = {}
        # The ops that wait to share a loop over the lanes.
        self._run: list[ir.Operation] = []
        self._run_width = 0
        self._count = 0

    def kernel(self, function: ir.Operation) -> str:
        info, block = describe(function), operations.body(function)
        given = list(zip(block.arguments, function.attributes["arg_attrs"], strict=True))
        parameters = "".join(f"\n    {self._parameter(*pair)}," for pair in given).rstrip(",")
        if origin := str(Source.of(function.location)):
            # Quoted and escaped, so that no name in a model can end the comment.
            self._write(f"// {json.dumps(origin)}")
        head = self._spellings.kernel.format(
            name=_identifier(info.symbol), threads=info.threads, parameters=parameters
        )
        with self._nested(head):
            if prologue := self._spellings.buffer_prologue:
                for value, attributes in given:
                    if _space(value) == GLOBAL:
                        self._write(self._buffer(prologue, value, attributes))
            self._block(block)
        return "".join(self._lines)

    def _parameter(self, value: ir.Value, attributes: ir.DictAttr) -> str:
        name = self._texts[value] = _identifier(attributes[NAME].value)
        if _space(value) is None:
            return f"{self._type(value)} {name}"
        if _space(value) == CONSTANT:
            self._texts[value] = f"&{name}"
            return self._spellings.tensor_map_parameter.format(name=name)
        self._pointees[value] = c_type(attributes[ELEMENT].value)
        return self._buffer(self._spellings.buffer_parameter, value, attributes)

    def _buffer(self, spelling: str, value: ir.Value, attributes: ir.DictAttr) -> str:
        restrict = "" if MAY_ALIAS in attributes else self._spellings.restrict
        return spelling.format(
            pointer=self._type(value), restrict=restrict, name=self._texts[value]
        )

    def _write(self, line: str) -> None:
        self._lines.append(f"{_INDENT * self._depth}{line}\n")

    @contextlib.contextmanager
    def _nested(self, head: str, tail: str = "") -> Iterator[None]:
        self._write(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._write(f"}}{tail}")

    def _over_lanes(self, width: int | None) -> contextlib.AbstractContextManager[None]:
        if width is None:
            return contextlib.nullcontext()
        unroll = self._spellings.unroll
        return self._nested(f"{unroll} for (int {_LANE} = 0; {_LANE} < {width}; ++{_LANE})")

    def _type(self, value: ir.Value, pointee: str | None = None) -> str:
        space = _space(value)
        if space is None:
            return c_type(value.type)
        return self._spellings.pointer[space].format(
            type=pointee or self._pointees.get(value, "u8")
        )

    def _name(self, value: ir.Value) -> str:
        self._count += 1
        self._texts[value] = f"v{self._count}"
        return self._texts[value]

    def _declare(self, value: ir.Value) -> str:
        """A variable with no value yet. Returns its name."""
        name, width = self._name(value), _width(value)
        self._write(f"{self._type(value)} {name}{f'[{width}]' if width else ''};")
        self._texts[value] += f"[{_LANE}]" if width else ""
        return name

    def _define(self, value: ir.Value, text: str) -> None:
        self._write(f"{self._type(value)} {self._name(value)} = {text};")

    def _lane(self, value: ir.Value, number: int | str) -> str:
        return re.sub(rf"\b{_LANE}\b", str(number), self._texts[value])

    def _block(self, block: ir.Block, targets: Sequence[ir.Value] = ()) -> None:
        """What it yields goes to the targets."""
        for op in operations.ops_in(block):
            if op.name in ("scf.yield", "scf.condition"):
                self._flush()
                self._assign(targets, list(op.operands)[op.name == "scf.condition" :])
            elif op.name != "gpu.return":
                self._op(op)
        self._flush()

    def _assign(self, targets: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
        """All at once: a value may be another target's old one."""
        by_width: dict[int | None, list[tuple[ir.Value, str]]] = {}
        for target, value in zip(targets, values, strict=True):
            if self._texts[target] != self._texts[value]:
                by_width.setdefault(_width(target), []).append((target, self._texts[value]))
        # Vectors come first, since one may be a broadcast of a scalar target.
        for width, pairs in sorted(by_width.items(), key=lambda entry: entry[0] is None):
            with self._over_lanes(width):
                written: set[str] = set()
                texts = []
                for target, text in pairs:
                    if text in written:
                        self._count += 1
                        self._write(f"{self._type(target)} v{self._count} = {text};")
                        text = f"v{self._count}"
                    written.add(self._texts[target])
                    texts.append(text)
                for (target, _), text in zip(pairs, texts, strict=True):
                    self._write(f"{self._texts[target]} = {text};")

    def _op(self, op: ir.Operation) -> None:
        if op.name == "arith.constant":
            return self._constant(op)
        if op.name in ("vector.broadcast", "llvm.extractvalue"):
            # Only the old value of a compare-and-swap is ever extracted.
            self._texts[op.result] = self._texts[op.operands[0]]
            return None
        if op.name in _STATEMENTS:
            self._flush()
            return _STATEMENTS[op.name](self, op)
        is_store = op.name in _STORES
        width = _width(op.operands[0] if is_store else op.results[0])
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
                self._pointees[op.result] = c_type(op.attributes["elem_type"].value)
            if op.results and not members.issuperset(operations.users(op.result)):
                self._declare(op.result)
                arrays.add(op)
        with self._over_lanes(self._run_width):
            for op in run:
                if op in arrays:
                    self._write(f"{self._texts[op.result]} = {self._expression(op)};")
                else:
                    self._compute(op)

    def _compute(self, op: ir.Operation) -> None:
        if op.name not in _STORES:
            result, text = op.results[0], self._expression(op)
            copied = [x for x in op.operands if self._texts[x] == text and not _width(result)]
            if copied and self._type(copied[0]) == self._type(result):
                self._texts[result] = text
                return None
            return self._define(result, text)
        value, pointer, *mask = op.operands
        address = self._address(pointer, value)
        is_private = _space(pointer) == PRIVATE
        form = "({address})[0] = {value}" if is_private else self._spellings.store
        condition = f"if ({self._texts[mask[0]]}) " if mask else ""
        return self._write(f"{condition}{form.format(address=address, value=self._texts[value])};")

    def _expression(self, op: ir.Operation) -> str:
        texts = [self._texts[operand] for operand in op.operands]
        if op.name == "llvm.getelementptr":
            pointee = self._pointees[op.result] = c_type(op.attributes["elem_type"].value)
            (fixed,) = op.attributes["rawConstantIndices"]
            offset = signed(texts[1], c_type(op.operands[1].type)) if texts[1:] else fixed
            return f"{self._pointer_to(op.operands[0], pointee)} + {offset}"
        if op.name in ("llvm.load", "llvm.intr.masked.load", "llvm.intr.masked.gather"):
            form = "({address})[0]" if _space(op.operands[0]) == PRIVATE else self._spellings.load
            loaded = form.format(address=self._address(op.operands[0], op.result))
            return f"{texts[1]} ? {loaded} : {texts[2]}" if texts[1:] else loaded
        if op.name == "arith.select" and _space(op.result) is not None:
            pointee = self._pointees[op.result] = self._pointees.get(op.operands[1], "u8")
            return f"{texts[0]} ? {texts[1]} : {self._pointer_to(op.operands[2], pointee)}"
        return expression(op, texts, self._spellings)

    def _pointer_to(self, pointer: ir.Value, pointee: str) -> str:
        is_same = self._pointees.get(pointer, "u8") == pointee
        return ("" if is_same else f"({self._type(pointer, pointee)})") + self._texts[pointer]

    def _address(self, pointer: ir.Value, value: ir.Value) -> str:
        """Of one lane of a value in memory."""
        first = self._pointer_to(pointer, c_type(value.type))
        return f"{first} + {_LANE}" if _width(value) and not _width(pointer) else first

    def _moves_whole_vector(self, op: ir.Operation) -> bool:
        if op.name not in ("llvm.load", "llvm.store"):
            return False
        value = op.result if op.results else op.operands[0]
        whole = size_of(c_type(value.type)) * (_width(value) or 1)
        return bool(attribute(op, "alignment", 1) >= min(whole, WIDEST_ACCESS))

    def _move_vector(self, op: ir.Operation) -> None:
        if op.results:
            form, value, pointer = self._spellings.load_vector, op.result, op.operands[0]
            array = self._declare(value)
        else:
            self._flush()
            form, (value, pointer) = self._spellings.store_vector, op.operands
            array = self._array(value)
        address = self._pointer_to(pointer, c_type(value.type))
        self._write(f"{form.format(address=address, value=array)};")

    def _array(self, value: ir.Value) -> str:
        if not re.fullmatch(rf"v\d+\[{_LANE}\]", self._texts[value]):
            lanes = [self._lane(value, number) for number in range(_width(value) or 1)]
            return self._list(c_type(value.type), lanes)
        return self._texts[value].removesuffix(f"[{_LANE}]")

    def _list(self, kind: str, lanes: Sequence[str]) -> str:
        self._count += 1
        self._write(f"{kind} v{self._count}[] = {{{', '.join(lanes)}}};")
        return f"v{self._count}"

    def _constant(self, op: ir.Operation) -> None:
        held, kind = op.attributes["value"], op.result.type
        if _width(op.result) is None:
            text = literal(held.value, kind, self._spellings)
        elif held.is_splat:
            text = literal(held.get_splat_value().value, kind, self._spellings)
        elif (numbers := list(held)) == list(range(len(held))):
            text = f"({c_type(kind)}){_LANE}"
        else:
            lanes = [literal(number, kind, self._spellings) for number in numbers]
            text = f"{self._list(c_type(kind), lanes)}[{_LANE}]"
        self._texts[op.result] = text

    def _extract(self, op: ir.Operation) -> None:
        (number,) = attribute(op, "static_position")
        self._define(op.result, self._lane(op.operands[0], number))

    def _shuffle_lanes(self, op: ir.Operation) -> None:
        width = _width(op.operands[0]) or 1
        interleaved = [number // 2 + number % 2 * width for number in range(2 * width)]
        picks = attribute(op, "mask", interleaved)
        lanes = [self._lane(op.operands[n // width], n % width) for n in picks]
        self._texts[op.result] = f"{self._list(c_type(op.result.type), lanes)}[{_LANE}]"

    def _join_lanes(self, op: ir.Operation) -> None:
        lanes = [self._texts[operand] for operand in op.operands]
        self._texts[op.result] = f"{self._list(c_type(op.result.type), lanes)}[{_LANE}]"

    def _any_lane(self, op: ir.Operation) -> None:
        if c_type(op.result.type) != "bool" or "<or>" not in str(op.attributes["kind"]):
            raise CompileError(
                f"{operations.where(op)}: only `or` of bools can be printed as source"
            )
        lanes = (self._lane(op.operands[0], n) for n in range(_width(op.operands[0]) or 1))
        self._define(op.result, " || ".join(lanes))

    def _variables(self, values: Sequence[ir.Value], *aliases: Sequence[ir.Value]) -> None:
        for value, *others in zip(values, *aliases, strict=True):
            self._declare(value)
            self._texts.update(dict.fromkeys(others, self._texts[value]))

    def _for(self, op: ir.Operation) -> None:
        counter, *carried = operations.body(op).arguments
        start, stop, step, *initial = op.operands
        self._variables(carried, list(op.results))
        self._assign(carried, initial)
        name, kind = self._name(counter), c_type(counter.type)
        test = f"{signed(name, kind)} < {signed(self._texts[stop], kind)}"
        if self._spellings.uniform_test != _TEST and _has_barrier(op.regions[0]):
            test = self._spellings.uniform_test.format(test)
        head = f"for ({kind} {name} = {self._texts[start]}; {test}; {name} += {self._texts[step]})"
        with self._nested(head):
            self._block(operations.body(op), carried)

    def _while(self, op: ir.Operation) -> None:
        before, after = (region.blocks[0] for region in op.regions)
        self._variables(list(before.arguments))
        self._variables(list(after.arguments), list(op.results))
        self._assign(list(before.arguments), list(op.operands))
        with self._nested("while (true)"):
            self._block(before, list(after.arguments))
            self._write(f"if (!{self._texts[operations.ops_in(before)[-1].operands[0]]}) break;")
            self._block(after, list(before.arguments))

    def _if(self, op: ir.Operation) -> None:
        self._variables(list(op.results))
        condition, uniform = self._texts[op.operands[0]], self._spellings.uniform_branch
        heads = [f"if ({condition})", "else"]
        if uniform != _BRANCH and any(map(_has_barrier, op.regions)):
            heads = [
                (uniform if _has_barrier(region) else _BRANCH).format(test)
                for region, test in zip(op.regions, (condition, f"!{condition}"), strict=True)
            ]
        for head, region in zip(heads, op.regions, strict=True):
            for block in region:
                with self._nested(head):
                    self._block(block, list(op.results))

    def _barrier(self, op: ir.Operation) -> None:
        self._write(f"{self._spellings.ops[op.name]};")

    def _compare_and_swap(self, op: ir.Operation) -> None:
        pointer, expected, value = op.operands
        kind = c_type(value.type)
        operands = (self._pointer_to(pointer, kind), self._texts[expected], self._texts[value])
        self._write(
            f"{kind} {self._name(op.result)} = {self._spellings.ops[op.name].format(*operands)};"
        )

    def _extern(self, op: ir.Operation) -> None:
        """A vector is passed as an array. So is a result that is one, ahead of the operands."""
        arguments = [self._array(x) if _width(x) else self._texts[x] for x in op.operands]
        fills_array = bool(op.results and _width(op.result))
        if fills_array:
            arguments.insert(0, self._declare(op.result))
        for region in op.regions:
            block = region.blocks[0]
            parameters = ", ".join(f"{self._type(x)} {self._name(x)}" for x in block.arguments)
            self._count += 1
            arguments.append(f"lambda{self._count}")
            with self._nested(
                f"auto {arguments[-1]} = {self._spellings.function_value.format(parameters)}", ";"
            ):
                self._block(block)
        call = f"{attribute(op, 'callee')}({', '.join(arguments)})"
        if op.results and not fills_array:
            self._define(op.result, call)
        else:
            self._write(f"{call};")


# The ops that cannot be moved ahead of a loop over the lanes.
_STATEMENTS = {
    "gpu.barrier": _Printer._barrier,
    "llvm.cmpxchg": _Printer._compare_and_swap,
    "oar.extern": _Printer._extern,
    "scf.for": _Printer._for,
    "scf.if": _Printer._if,
    "scf.while": _Printer._while,
    "vector.extract": _Printer._extract,
    "vector.from_elements": _Printer._join_lanes,
    "vector.interleave": _Printer._shuffle_lanes,
    "vector.reduction": _Printer._any_lane,
    "vector.shuffle": _Printer._shuffle_lanes,
}
