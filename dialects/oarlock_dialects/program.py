"""A program: a module of `oar` ops, and the weights that it names."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from mlir import ir

from oarlock_dialects import _native, complexes, dtypes, operations, ops, parsing, sizes, tensors
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.dtypes import Array, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import Axes, Axis
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import sources
from oarlock_dialects.ranges import Dimension, Ranges
from oarlock_dialects.sizes import Shape, Size, Symbolic

# The function that a plain call runs.
MAIN = "forward"
# The one that `generate` runs, for a prompt and then for each token.
STEP = "step"
# In a pipeline, on an entry point: its position on the axis. `@forward.1` follows `@forward`.
POSITION = "oar.position"
_SLACKS = "oar.slacks"
# For each role, the names of the tensors that hold complex numbers, as pairs along a last axis.
COMPLEX = "oar.complex"
Role = Literal["inputs", "outputs", "weights"]


@dataclass
class Program:
    module: ir.Module
    weights: Mapping[str, Array] = field(default_factory=dict)
    # The fingerprint that the module had when it last passed `verify`.
    _verified: int | None = field(default=None, init=False, repr=False, compare=False)

    @staticmethod
    def parse(text: str) -> Program:
        """Verified IR. The caller finds the weights, by `weights_origin`."""
        try:
            return Program(ir.Module.parse(text, CONTEXT))
        except ir.MLIRError as error:
            raise CompileError(operations.diagnostic_text(error)) from None

    @staticmethod
    def parse_file(path: str) -> Program:
        return Program(parsing.parse_file(Path(path)))

    def copy(self) -> Program:
        """Passes rewrite a program in place. The weights' data is shared."""
        return Program(ir.Module.parse(self.text(), CONTEXT), dict(self.weights))

    def text(self, locations: bool = True) -> str:
        try:
            self.verify()
        except ir.MLIRError:
            # MLIR prints it in the generic form, which needs no rule to hold.
            return str(self.module.operation.get_asm(enable_debug_info=locations))
        return _native.print_verified(self.module.operation, locations)

    def fingerprint(self) -> int:
        """Any change to the IR changes it. A copy has another."""
        return _native.fingerprint(self.module.operation)

    def verify(self) -> None:
        """Raises `ir.MLIRError`. It is nearly free if nothing has changed, as after most passes."""
        if (fingerprint := self.fingerprint()) != self._verified:
            self.module.operation.verify()
            self._verified = fingerprint

    def erase_unused(self) -> None:
        """Of the `oar` ops in its functions, those with results that nothing uses."""
        _native.erase_unused(self.module.operation)

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.module.operation, name, default)

    def set(self, name: str, value: object) -> None:
        self.module.operation.attributes[name] = operations.to_attribute(value)

    @property
    def weights_origin(self) -> str | None:
        """A safetensors file, or the model that was imported. A relative path starts at the IR."""
        origin: str | None = self.get("oar.weights")
        return origin

    def complex_names(self, role: Role) -> Sequence[str]:
        names: Sequence[str] = self.get(COMPLEX, {}).get(role, ())
        return names

    def outer_type(self, role: Role, name: str, value: ir.Value) -> tuple[Shape, DType]:
        """The shape and dtype that a caller sees."""
        shape, dtype = tensors.describe_type(value.type)
        if name not in self.complex_names(role):
            return shape, dtype
        if shape[-1:] != (2,) or dtype not in (dtypes.F32, dtypes.F64):
            raise CompileError(f"{COMPLEX} names {name!r}, which does not hold pairs of f32 or f64")
        return shape[:-1], dtypes.complex_type(dtype)

    def ranges(self) -> Ranges:
        fields = ("name", "minimum", "maximum", "example")
        declared = (op for op in operations.ops_in(self.module.body) if op.name == "oar.dim")
        dimensions = (Dimension(*(attribute(op, name) for name in fields)) for op in declared)
        coordinates = (Dimension(axis.coordinate, 0, axis.size - 1, 0) for axis in self.mesh())
        return Ranges((*dimensions, *coordinates), self.get(_SLACKS, ()))

    def mesh(self) -> Axes:
        declared = (op for op in operations.ops_in(self.module.body) if op.name == "oar.axis")
        return tuple(Axis(attribute(op, "name"), attribute(op, "size")) for op in declared)

    def functions(self) -> dict[str, ir.Operation]:
        top = operations.ops_in(self.module.body)
        return {attribute(op, "sym_name"): op for op in top if op.name == "func.func"}

    def main(self) -> ir.Operation:
        function = self.functions().get(MAIN)
        if function is None or len(function.regions[0].blocks) != 1:
            raise CompileError(f"the module needs a function @{MAIN} with a body of one block")
        return function

    def entry_points(self) -> list[ir.Operation]:
        """The functions that a runtime calls, the plain call first."""
        if POSITION in self.main().attributes:
            return [op for op in self.functions().values() if POSITION in op.attributes]
        step = self.functions().get(STEP)
        is_public = step is not None and "sym_visibility" not in step.attributes
        return [self.main(), step] if is_public else [self.main()]

    def plain_calls(self) -> list[ir.Operation]:
        """`@forward`, and in a pipeline its counterparts at the other positions."""
        return [op for op in self.entry_points() if attribute(op, "sym_name").startswith(MAIN)]


def input_attributes(function: ir.Operation) -> list[dict[str, Any]]:
    """Each input's `oar.name`, and its `oar.default` if it may be left out."""
    count = len(operations.body(function).arguments)
    return _named(attribute(function, "arg_attrs", [{}] * count), "input")


def input_entry(argument: ir.Value) -> dict[str, Any]:
    """One of `input_attributes`, for a cost that does not grow with the number of inputs."""
    attributes, number = argument.owner.owner.attributes, ir.BlockArgument(argument).arg_number
    has_any = "arg_attrs" in attributes
    entry = operations.from_attribute(attributes["arg_attrs"][number]) if has_any else {}
    return {"oar.name": f"input{number}", **entry}


def input_names(function: ir.Operation) -> list[str]:
    return [entry["oar.name"] for entry in input_attributes(function)]


def named_inputs(function: ir.Operation) -> dict[str, ir.Value]:
    return dict(zip(input_names(function), operations.body(function).arguments, strict=True))


def output_names(function: ir.Operation) -> list[str]:
    given = attribute(function, "res_attrs", [{}] * len(returned(function)))
    return [entry["oar.name"] for entry in _named(given, "output")]


def _named(entries: Sequence[Mapping[str, Any]], prefix: str) -> list[dict[str, Any]]:
    return [{"oar.name": f"{prefix}{i}", **entry} for i, entry in enumerate(entries)]


def returned(function: ir.Operation) -> list[ir.Value]:
    block_ops = operations.body(function).operations
    return list(block_ops[len(block_ops) - 1].operands)


def new_function(name: str, private: bool = False) -> ir.Operation:
    """A function with an empty block. Add arguments and ops to it, then call `finish_function`."""
    attributes = {
        "sym_name": name,
        "function_type": ir.TypeAttr.get(ir.FunctionType.get([], [])),
        "sym_visibility": "private" if private else None,
    }
    function = ir.Operation.create(
        "func.func", attributes=operations.to_attributes(attributes), regions=1
    ).operation
    function.regions[0].blocks.append()
    return function


def finish_function(function: ir.Operation, results: Sequence[ir.Value]) -> None:
    block = operations.body(function)
    ir.Operation.create("func.return", operands=list(results), ip=ir.InsertionPoint(block))
    signature = ir.FunctionType.get([a.type for a in block.arguments], [r.type for r in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


class ProgramBuilder:
    """Inside `with ProgramBuilder() as builder`, the functions of `ops` append to `@forward`."""

    def __init__(self) -> None:
        self.ranges = Ranges()
        self._weights: dict[str, Array] = {}
        self._inputs: list[dict[str, object]] = []
        self._complex: dict[Role, list[str]] = {}
        self._scopes = contextlib.ExitStack()
        with CONTEXT, ir.Location.unknown():
            self._module = ir.Module.create()
            with ir.InsertionPoint(self._module.body):
                self._main = new_function(MAIN)

    def __enter__(self) -> Self:
        self._scopes.enter_context(CONTEXT)
        self._scopes.enter_context(ir.Location.unknown())
        self._scopes.enter_context(ir.InsertionPoint(operations.body(self._main)))
        return self

    def __exit__(self, *_: object) -> None:
        self._scopes.close()

    def dimension(self, name: str, minimum: int, maximum: int, example: int) -> Symbolic:
        """Some input must have a size that is linear in it alone, such as `n` or `2*n + 1`."""
        bounds = {"minimum": minimum, "maximum": maximum, "example": example}
        with ir.InsertionPoint(self._main):
            operations.create("oar.dim", [], [], name=name, **bounds)
        self.ranges.dimensions[name] = Dimension(name, minimum, maximum, example)
        return sizes.dimension(name)

    def input(
        self, name: str, shape: Sequence[Size], dtype: DType, default: int | None = None
    ) -> ir.Value:
        """An input with a default may be left out of a call, and is then filled with it."""
        self._inputs.append({"oar.name": name, "oar.default": default})
        kind = tensors.tensor_type(*complexes.stored_type(shape, dtype))
        argument = operations.body(self._main).add_argument(kind, ir.Location.current)
        return self._read_as(dtype, "inputs", name, argument)

    def _read_as(self, dtype: DType, role: Role, name: str, stored: ir.Value) -> ir.Value:
        if not dtypes.is_complex(dtype):
            return stored
        self._complex.setdefault(role, []).append(name)
        return complexes.from_pairs(stored)

    def weight(self, name: str, data: Array) -> ir.Value:
        """The data is not copied. Tied weights should share one name."""
        self._weights[name] = held = complexes.pairs_view(data)
        return self._read_as(data.dtype, "weights", name, ops.weight(name, held.shape, held.dtype))

    def constant(self, data: Array) -> ir.Value:
        """A tensor that has no name in the source model."""
        if data.size <= 1:
            return ops.full(data.shape, data.item() if data.size else 0, data.dtype)
        return self.weight(f"constant#{len(self._weights)}", data)

    def state(self, name: str, initial: Array) -> ir.Value:
        self._weights[name] = held = complexes.pairs_view(initial)
        stored = sources.state(name, held.shape, held.dtype)
        return self._read_as(initial.dtype, "weights", name, stored)

    def finish(self, outputs: Mapping[str, ir.Value], signature: object = None) -> Program:
        """`signature` says how Python nests the inputs and outputs: docs/artifact-format.md."""
        if names := [name for name, value in outputs.items() if complexes.is_complex(value)]:
            self._complex["outputs"] = names
        finish_function(self._main, list(map(complexes.to_pairs, outputs.values())))
        complexes.erase_markers(self._main)
        self._main.attributes["arg_attrs"] = operations.to_attribute(self._inputs)
        self._main.attributes["res_attrs"] = operations.to_attribute(
            [{"oar.name": name} for name in outputs]
        )
        program = Program(self._module, self._weights)
        if self.ranges.slacks:
            program.set(_SLACKS, tensors.sizes_attribute(self.ranges.slacks))
        if self._complex:
            program.set(COMPLEX, self._complex)
        if signature is not None:
            program.set("oar.signature", json.dumps(signature))
        return program
