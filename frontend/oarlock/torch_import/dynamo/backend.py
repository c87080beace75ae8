"""What the entry point `oarlock` of `torch.compile` names."""

from __future__ import annotations

import operator
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import inductor_prims
from torch.utils.checkpoint import CheckpointPolicy

from oarlock.api import public_errors
from oarlock.torch_import.dynamo.boundary import Boundary, Numbers
from oarlock.torch_import.dynamo.programs import Compiled, compile_for_range, compile_for_sizes
from oarlock_dialects.errors import CompileError
from oarlock_runtime import Error

aten = torch.ops.aten
# Dynamo writes some of an optimizer's ops with this one of Inductor's.
_DYNAMOS_OWN = {inductor_prims.fma: lambda left, right, addend: left * right + addend}
# The operands of backward ops that Oarlock's own have no use for, and that need not be kept.
_UNUSED_OPERANDS = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (4, 5),
    aten.log_sigmoid_backward.default: (2,),
}


def compile_graph(module: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
    if settings:
        raise Error(f"the backend oarlock takes no {' and no '.join(settings)}")
    backend = aot_autograd(fw_compiler=_Graph, partition_fn=_partition, decompositions=_DYNAMOS_OWN)
    return backend(module, examples)


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    for node in joint.graph.nodes:
        for position in _UNUSED_OPERANDS.get(node.target, ()):
            node.update_arg(position, None)
        if node.target is aten._conj.default and isinstance(node.args[0], complex):
            # The derivative of a product with a Python number passes that in a tensor's place.
            node.target, node.args = aten.scalar_tensor.default, (node.args[0].conjugate(),)
            node.kwargs = {"dtype": node.meta["val"].dtype}
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            # Under activation checkpointing it would be drawn again, from PyTorch's own state.
            for drawn in (node, *(x for x in node.users if x.target is operator.getitem)):
                if "recompute" in drawn.meta:
                    drawn.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


class _Graph:
    """It is compiled at its first call.

    The guards on its sizes are complete by then, and Dynamo can neither wrap an error of Oarlock's
    nor answer it by running the graph in PyTorch.
    """

    def __init__(self, module: fx.GraphModule, _: Sequence[Any]) -> None:
        # AOTAutograd then passes one list, and keeps no reference to the saved activations.
        self._boxed_call = True
        self._module = module
        self._boundary: Boundary | None = None
        self._programs: list[Compiled] = []
        self._needs_fixed_sizes = False
        self._lock = threading.Lock()

    def __call__(self, given: list[Any]) -> list[Any]:
        args = given.copy()
        given.clear()
        with self._lock, public_errors():
            boundary = self._boundary = self._boundary or Boundary(self._module)
            numbers = boundary.numbers(args)
            program = next((each for each in self._programs if each.serves(numbers)), None)
            if program is None and boundary.needs_program:
                self._programs.append(program := self._compile(boundary, numbers))
        return boundary.results(args, numbers, program(args, numbers) if program else [])

    def _compile(self, boundary: Boundary, numbers: Numbers) -> Compiled:
        if not numbers or self._needs_fixed_sizes:
            return compile_for_sizes(boundary, numbers)
        try:
            return compile_for_range(boundary, numbers)
        except CompileError as error:
            reason = str(error)
        # PyTorch's guards may rule out the sizes that fail. If this fails too, its error says more.
        program = compile_for_sizes(boundary, numbers)
        self._needs_fixed_sizes = True
        warnings.warn(
            f"Oarlock compiles a graph anew for each of its sizes: {reason}", stacklevel=2
        )
        return program
