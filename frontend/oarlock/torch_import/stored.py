"""An exported program's parameters, buffers and constants, as weights and state."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from mlir import ir
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from oarlock.importing import import_mode
from oarlock.op_builders import scope
from oarlock.torch_import.arrays import to_array, to_dtype
from oarlock.torch_import.graph import Deferred
from oarlock.torch_import.stand_ins import has_data
from oarlock_compiler.features.parameters import Naming, set_or_clear
from oarlock_compiler.features.training import UNTRAINED
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
STATE_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


class StoredTensors:
    """Tensors that share their memory and layout get one value, under the first name."""

    def __init__(self, exported: ExportedProgram, specs: Mapping[fx.Node, InputSpec]) -> None:
        self._exported = exported
        # For each tensor that the graph has used, its names in a `state_dict`.
        self._saved_names: dict[str, list[str]] = {}
        self._without_data: set[str] = set()
        self._untrained: list[str] = []
        tied: dict[object, list[fx.Node]] = {}
        for node, spec in specs.items():
            if spec.kind in STORED:
                tied.setdefault(_identity(self._tensor(spec)) or node, []).append(node)
        self.values: dict[fx.Node, Deferred] = {}
        self.names: dict[fx.Node, str] = {}
        for nodes in tied.values():
            self.names.update(dict.fromkeys(nodes, str(specs[nodes[0]].target)))
            build = functools.partial(self._store, [specs[node] for node in nodes])
            self.values.update(dict.fromkeys(nodes, Deferred(functools.cache(build))))

    def record(self, program: Program) -> None:
        """Says which weights a checkpoint holds, and drops the stand-ins for missing data."""
        program.weights = {n: w for n, w in program.weights.items() if n not in self._without_data}
        saved = self._saved_names.items()
        Naming(
            fixed=[name for name, names in saved if not names],
            spellings={name: names for name, names in saved if names and names != [name]},
        ).record(program)
        if import_mode.current().trains:
            set_or_clear(program, UNTRAINED, self._untrained)

    def _tensor(self, spec: InputSpec) -> torch.Tensor:
        state = self._exported.state_dict
        tensor: torch.Tensor = (state if spec.target in state else self._exported.constants)[
            spec.target
        ]
        return tensor

    def _store(self, specs: Sequence[InputSpec]) -> ir.Value:
        name, builder = str(specs[0].target), scope.builder()
        saved = [str(s.target) for s in specs if s.kind == InputKind.PARAMETER or s.persistent]
        try:
            data = self._read(name, self._tensor(specs[0]), is_saved=bool(saved))
        except CompileError as error:
            raise CompileError(f"cannot read {name!r}: {error}") from None
        outputs = self._exported.graph_signature.output_specs
        written = {spec.target for spec in outputs if spec.kind in STATE_UPDATES}
        is_state = any(spec.target in written for spec in specs)
        if not is_state and specs[0].kind == InputKind.CONSTANT_TENSOR and data.size <= 1:
            return builder.constant(data)
        self._saved_names[name] = saved
        if not any(s.kind == InputKind.PARAMETER and self._tensor(s).requires_grad for s in specs):
            self._untrained.append(name)
        elif is_state and import_mode.current().trains:
            raise CompileError(
                f"the model writes to its parameter {name!r}, so it cannot be trained"
            )
        if is_state:
            # The module's own buffer changes whenever the user runs it.
            return builder.state(name, data if name in self._without_data else data.copy())
        return builder.weight(name, data)

    def _read(self, name: str, tensor: torch.Tensor, is_saved: bool) -> Array:
        if has_data(tensor):
            return to_array(tensor)
        if not is_saved:
            raise CompileError(
                "it is on the meta device, and no checkpoint holds it; create it on the CPU"
            )
        self._without_data.add(name)
        return np.broadcast_to(np.zeros((), to_dtype(tensor.dtype)), tensor.shape)


def _identity(tensor: torch.Tensor) -> object:
    """What tied tensors have in common, or None."""
    if tensor.layout != torch.strided or not tensor.numel():
        return None
    place: object = (tensor.untyped_storage()._cdata, tensor.storage_offset())
    if has_data(tensor):
        place = tensor.data_ptr()
    return place and (place, tensor.shape, tensor.stride(), tensor.dtype)
