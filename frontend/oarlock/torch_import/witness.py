"""Keeps the exported program behind an import, so that `oarlock verify` can run it in PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from mlir import ir
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from oarlock.importing import import_mode
from oarlock.refusals.causes import first_line
from oarlock.torch_import.arrays import TORCH_DTYPES, to_array, to_tensor
from oarlock.torch_import.failures import source_of
from oarlock_dialects import operations
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of

_NODE = "oar.node"
# They hold the export's ranges, which start at 2 where the import's start at 1.
_SIZE_CHECKS = ("aten._assert_scalar", "aten.sym_constrain_range", "aten._assert_tensor_metadata")


@dataclass(frozen=True)
class Witness:
    exported: ExportedProgram
    # The program's name for each placeholder that is an input or a weight.
    names: Mapping[fx.Node, str]
    keeps_dropout: bool = field(default_factory=lambda: import_mode.current().keeps_dropout)

    def mark(self, values: Mapping[fx.Node, object]) -> None:
        """By an attribute, since the program may yet be changed."""
        for node, value in values.items():
            op = operations.producer(value) if isinstance(value, ir.Value) else None
            op = op if op and len(op.results) == 1 else None
            is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
            if (
                op
                and is_tensor
                and kind_of(op) not in (None, Kind.STORED)
                and _NODE not in op.attributes
            ):
                op.attributes[_NODE] = operations.to_attribute(node.name)

    def take_marks(self, program: Program) -> dict[ir.Value, str]:
        """The name of the node that each value stands for."""
        nodes = {}
        for op in operations.ops_in(operations.body(program.main())):
            if name := operations.attribute(op, _NODE):
                nodes[op.result] = name
                del op.attributes[_NODE]
        return nodes

    def examples(self) -> dict[str, Array]:
        """The inputs that the program was exported with, if it has kept them."""
        leaves = pytree.tree_leaves(self.exported.example_inputs or ())
        nodes = [node for node, spec in self._specs() if spec.kind == InputKind.USER_INPUT]
        pairs = zip(nodes, leaves, strict=True) if len(nodes) == len(leaves) else ()
        return {self.names[node]: to_array(x).copy() for node, x in pairs if node in self.names}

    def run(
        self, inputs: Mapping[str, Array], weights: Mapping[str, Array]
    ) -> tuple[dict[str, Array], set[str]]:
        """Each node's value by its name, and the names of those that drew random numbers."""
        signature, arguments = self.exported.graph_signature, []
        written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
        for node, spec in self._specs():
            source = inputs if spec.kind == InputKind.USER_INPUT else weights
            if (data := source.get(self.names.get(node, ""))) is not None:
                is_changed = source is inputs or spec.target in written or not data.flags.writeable
                tensor = to_tensor(np.array(data, order="C") if is_changed else data)
                is_paired = node.meta["val"].is_complex() and not tensor.is_complex()
                arguments.append(torch.view_as_complex(tensor) if is_paired else tensor)
            elif source is inputs:
                arguments.append(spec.arg.value)
            else:
                arguments.append(
                    {**self.exported.constants, **self.exported.state_dict}[spec.target]
                )
        recorder = _Recorder(self.exported.graph_module, self.keeps_dropout)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            recorder.run(*arguments, enable_io_processing=False)
        return recorder.arrays, recorder.drawn

    def _specs(self) -> list[tuple[fx.Node, Any]]:
        placeholders = self.exported.graph.find_nodes(op="placeholder")
        return list(zip(placeholders, self.exported.graph_signature.input_specs, strict=True))


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, keeps_dropout: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.arrays: dict[str, Array] = {}
        self.drawn: set[str] = set()
        self._keeps_dropout = keeps_dropout

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not self._keeps_dropout and hasattr(target, "_schema"):
            names = [argument.name for argument in target._schema.arguments]
            if (rate := "p" if "dropout" in str(target) else "dropout_p") in names:
                args, kwargs = (), {**dict(zip(names, args, strict=False)), **kwargs, rate: 0.0}
        return super().call_function(target, args, kwargs)

    def run_node(self, n: fx.Node) -> Any:
        if str(n.target).startswith(_SIZE_CHECKS):
            return None
        generator = torch.get_rng_state()
        try:
            result = super().run_node(n)
        except Exception as error:
            raise CompileError(
                f"PyTorch fails on these inputs, in {source_of(n)}: {first_line(error)}"
            ) from error
        is_part = n.target is operator.getitem and n.all_input_nodes[0].name in self.drawn
        if is_part or not torch.equal(generator, torch.get_rng_state()):
            self.drawn.add(n.name)
        is_array = isinstance(result, torch.Tensor) and result.dtype in TORCH_DTYPES.values()
        if is_array and n.op != "placeholder" and not result.is_meta:
            # A later node may write to it.
            self.arrays[n.name] = to_array(result).copy()
        return result
