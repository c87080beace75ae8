"""An exported program's inputs, weights, state and outputs, around its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from mlir import ir
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from oarlock.importing.signature import Flattening, Parameter, Tree
from oarlock.importing.witness_request import WITNESSES
from oarlock.op_builders import arithmetic, scope
from oarlock.op_builders.promotion import Computed, convert, dtype_of
from oarlock.op_builders.scope import SizeError
from oarlock.refusals.causes import first_line
from oarlock.torch_import import call_structure, failures, guards, mutation
from oarlock.torch_import.arrays import to_dtype
from oarlock.torch_import.differentiating import find_variables
from oarlock.torch_import.graph import Deferred, GraphImporter, uses_autocast
from oarlock.torch_import.input_sizes import find_dimensions
from oarlock.torch_import.quiet import quietly
from oarlock.torch_import.stored import STATE_UPDATES, STORED, StoredTensors
from oarlock.torch_import.symbols import SYMBOLIC, Symbols
from oarlock.torch_import.witness import Witness
from oarlock_dialects import ops, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program
from oarlock_dialects.ranges import Dimension
from oarlock_dialects.sizes import Size, Symbolic


@dataclass(frozen=True)
class Options:
    # The fill value of each input that a call may leave out.
    defaults: Mapping[str, int]
    # The example value of dimensions, by name.
    examples: Mapping[str, int]
    # The shapes that the user's tensors had, in the order of the export, if it saw others.
    example_shapes: Sequence[tuple[int, ...]] = ()
    # The model's own order of its parameters, if it is known.
    declared: Sequence[Parameter] = field(default_factory=tuple)
    # Sizes over several dimensions that no call will make negative.
    slacks: Sequence[Size] = ()


def import_exported(exported: ExportedProgram) -> Program:
    return import_with(exported, Options(defaults={}, examples={}))


def import_with(exported: ExportedProgram, options: Options) -> Program:
    importer = _ProgramImporter(exported, options)
    while True:
        try:
            return importer.build()
        except SizeError as error:
            if not importer.exclude(error):
                raise


def _functionalized(exported: ExportedProgram) -> ExportedProgram:
    module = exported.graph_module
    if not (mutation.needs_functionalizing(module) or uses_autocast(module)):
        return exported
    try:
        with quietly():
            return mutation.functionalize(exported)
    except Exception as error:
        cause = first_line(error)
        raise CompileError(f"PyTorch cannot remove the model's in-place writes: {cause}") from error


class _ProgramImporter:
    def __init__(self, original: ExportedProgram, options: Options) -> None:
        self._original = original
        self._exported = exported = _functionalized(original)
        self._options = options
        placeholders = exported.graph.find_nodes(op="placeholder")
        self._specs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
        self._inputs: Flattening[fx.Node] = Flattening(lambda leaf: isinstance(leaf, fx.Node))
        self._parameters = self._inputs.parameters(self._ordered_parameters())
        if unknown := options.defaults.keys() - self._inputs.tensors.keys():
            raise CompileError(f"the model has no input {min(unknown)!r} to give a default")
        self._dimensions = self._find_dimensions()

    def _ordered_parameters(self) -> list[Parameter]:
        leaves: list[object] = []
        for node, spec in self._specs.items():
            if spec.kind == InputKind.USER_INPUT:
                if isinstance(node.meta["val"], SYMBOLIC):
                    raise CompileError(
                        f"the input {node.name!r} is a dynamic number; pass a tensor"
                    )
                leaves.append(
                    node if isinstance(node.meta["val"], torch.Tensor) else spec.arg.value
                )
            elif spec.kind not in STORED:
                raise CompileError(f"the model holds {node.name!r}, which is not a tensor")
        given = call_structure.parameters(self._exported, leaves)
        values = {parameter.name: parameter.value for parameter in given}
        if values.keys() != {parameter.name for parameter in self._options.declared}:
            return given
        return [
            replace(parameter, value=values[parameter.name]) for parameter in self._options.declared
        ]

    def _find_dimensions(self) -> dict[sympy.Symbol, Dimension]:
        names = {node: name for name, node in self._inputs.tensors.items()}
        in_export_order = [names[node] for node in self._specs if node in names]
        shapes = dict(zip(in_export_order, self._options.example_shapes, strict=False))
        traced = {name: node.meta["val"] for name, node in self._inputs.tensors.items()}
        found = find_dimensions(self._exported, traced, shapes)
        for symbol, dimension in found.items():
            example = self._options.examples.get(dimension.name, dimension.example)
            if not dimension.minimum <= example <= dimension.maximum:
                raise CompileError(
                    f"the example {dimension.name} = {example} is outside its range, "
                    f"{dimension.minimum} to {dimension.maximum}"
                )
            found[symbol] = replace(dimension, example=example)
        return found

    def exclude(self, error: SizeError) -> bool:
        """Raises minima above a size of 0 or 1 at which the traced graph does not hold."""
        for symbol, dimension in self._dimensions.items():
            if (value := error.values.get(dimension.name, 2)) < 2:
                example = max(dimension.example, value + 1)
                self._dimensions[symbol] = replace(dimension, minimum=value + 1, example=example)
        return error.is_at_small_size

    def build(self) -> Program:
        with scope.building() as builder:
            for dim in self._dimensions.values():
                builder.dimension(dim.name, dim.minimum, dim.maximum, dim.example)
            builder.ranges.slacks = tuple(self._options.slacks)
            symbols = Symbols({symbol: dim.name for symbol, dim in self._dimensions.items()})
            inputs = {
                node: self._declare_input(name, node.meta["val"], symbols)
                for name, node in self._inputs.tensors.items()
            }
            guards.require_all(self._original, [inputs[n] for n in self._specs if n in inputs])
            stored = StoredTensors(self._exported, self._specs)
            variables = find_variables(self._exported.graph_module)
            importer = GraphImporter(variables)
            values = {**stored.values, **inputs}
            operands = [values.get(node, node.meta["val"]) for node in self._specs]
            results = importer.run(self._exported.graph_module, operands, symbols)
            if importer.failures:
                raise CompileError(failures.report(importer.failures))
            outputs, tree = self._outputs(self._apply_updates(results, values), importer.checks)
            # PyTorch cannot run a graph that has recorded derivatives.
            if (witnesses := WITNESSES.get()) is not None and not variables:
                names = {node: name for name, node in self._inputs.tensors.items()}
                witnesses.append(Witness(self._exported, names | stored.names))
                witnesses[-1].mark(importer.values)
            program = builder.finish(outputs, {"parameters": self._parameters, "result": tree})
        stored.record(program)
        return program

    def _declare_input(self, name: str, traced: torch.Tensor, symbols: Symbols) -> ir.Value:
        try:
            dtype = to_dtype(traced.dtype)
        except CompileError as error:
            raise CompileError(f"input {name!r}: {error}") from None
        default = self._options.defaults.get(name)
        return scope.builder().input(name, symbols.shape(traced), dtype, default)

    def _apply_updates(self, results: Sequence[Any], values: Mapping[fx.Node, Any]) -> list[Any]:
        """Writes to inputs and state, and returns the results that remain."""
        targets = {spec.target or node.name: values.get(node) for node, spec in self._specs.items()}
        remaining = []
        for spec, result in zip(self._exported.graph_signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                remaining.append(result)
            elif spec.kind in (*STATE_UPDATES, OutputKind.USER_INPUT_MUTATION):
                with Source(str(spec.target), "aten.copy_").location():
                    target = targets[str(spec.target)]
                    target = target.build() if isinstance(target, Deferred) else target
                    ops.update(
                        target, convert(result, tensors.dtype(target), tensors.shape(target))
                    )
            else:
                raise CompileError(f"an output of the kind {spec.kind.name} is not supported")
        return remaining

    def _outputs(
        self, results: Sequence[Any], checks: Sequence[ir.Value]
    ) -> tuple[dict[str, ir.Value], Tree]:
        leaves = [
            convert(x, dtype_of(x)) if isinstance(x, Symbolic | Computed) else x for x in results
        ]
        outputs: Flattening[ir.Value] = Flattening(lambda leaf: isinstance(leaf, ir.Value))
        tree = outputs.tree(call_structure.nest(self._exported.call_spec.out_spec, iter(leaves)))
        for name, value in list(outputs.tensors.items())[:1]:
            # A check runs only if an output depends on it.
            for check in checks:
                with check.location:
                    value = arithmetic.masked_fill(value, arithmetic.invert(check), 0)
            outputs.tensors[name] = value
        return outputs.tensors, tree
