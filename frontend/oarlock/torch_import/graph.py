"""Turns the nodes of an FX graph into ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mlir import ir
from torch import fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from oarlock.op_builders import arithmetic, indexing, scope
from oarlock.op_builders.promotion import convert
from oarlock.op_builders.scope import SizeError
from oarlock.torch_import import decomposition, mutation
from oarlock.torch_import.arrays import to_array, to_dtype
from oarlock.torch_import.control_flow import CONTROL_FLOW
from oarlock.torch_import.custom_ops import import_custom, is_custom, refuse_writing
from oarlock.torch_import.decomposition import Decomposition
from oarlock.torch_import.differentiating import REGIONS
from oarlock.torch_import.failures import Failure, source_of
from oarlock.torch_import.lowerings import LOWERINGS, call_lowering
from oarlock.torch_import.lowerings.elementwise import detach
from oarlock.torch_import.symbols import SYMBOLIC, Symbols
from oarlock_dialects import ops, tensors
from oarlock_dialects.complexes import is_complex
from oarlock_dialects.dtypes import BOOL
from oarlock_dialects.errors import CompileError

aten = torch.ops.aten
_DATA_ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg)
# The value of a node that failed, when not even its shape is known.
_UNKNOWN = object()


@dataclass
class Deferred:
    """An input that is built when it is first used, so that an unused one costs nothing."""

    build: Callable[[], ir.Value]


def uses_autocast(module: fx.GraphModule) -> bool:
    """Whether a region has casts that its nodes do not show."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    return any(str(node.target) == "wrap_with_autocast" and node.args[2] for node in nodes)


def _live_nodes(graph: fx.Graph) -> list[fx.Node]:
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        asserts = node.target in (aten._assert_scalar.default, *_DATA_ASSERTIONS)
        if asserts or node.op == "output" or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live and node.op != "placeholder"]


def _functional(op: OpOverload) -> OpOverload:
    return (mutation.out_of_place(op) or op) if op._schema.is_mutable else op


class GraphImporter:
    """It goes on after a node fails, so that `failures` lists them all."""

    def __init__(self, variables: Sequence[fx.Node] = ()) -> None:
        # The nodes that the model differentiates by, until they are first read.
        self._variables = {node: number for number, node in enumerate(variables)}
        self.failures: list[Failure] = []
        # 0-d tensors that are true, or else fail the call: the model's assertions on its data.
        self.checks: list[ir.Value] = []
        # Of the graph that has finished last, which is the outermost.
        self.values: dict[fx.Node, Any] = {}
        self._decompositions: dict[object, Decomposition] = {}

    def run(
        self,
        module: fx.GraphModule,
        inputs: Sequence[object],
        symbols: Symbols,
        inner: bool = False,
    ) -> list[Any]:
        """The graph's outputs. An `inner` graph keeps its caller's location, and fails at once."""
        placeholders = module.graph.find_nodes(op="placeholder")
        values: dict[fx.Node, Any] = dict(zip(placeholders, inputs, strict=True))

        def read(node: fx.Node) -> Any:
            if isinstance(values[node], Deferred):
                values[node] = values[node].build()
            if node in self._variables and isinstance(values[node], ir.Value):
                values[node] = ops.variable(values[node], self._variables.pop(node))
            return values[node]

        *body, output = _live_nodes(module.graph)
        for node in body:
            if node.op == "get_attr":
                found = operator.attrgetter(str(node.target))(module)
                is_tensor = isinstance(found, torch.Tensor)
                values[node] = scope.builder().constant(to_array(found)) if is_tensor else found
            elif inner:
                values[node] = self._import(node, read, symbols)
            else:
                values[node] = self._import_or_record(node, read, symbols)
        self.values = values
        return list(fx.node.map_arg(pytree.tree_leaves(output.args), read))

    def _run_guarded(
        self, module: fx.GraphModule, inputs: Sequence[object], symbols: Symbols
    ) -> list[Any]:
        """A branch's or a loop's assertions go with its first tensor, and so run only with it."""
        outer, self.checks = self.checks, []
        results = self.run(module, inputs, symbols)
        for n in [n for n, result in enumerate(results) if isinstance(result, ir.Value)][:1]:
            for check in self.checks:
                results[n] = arithmetic.masked_fill(results[n], arithmetic.invert(check), 0)
        self.checks = outer
        return results

    def _import_or_record(
        self, node: fx.Node, read: Callable[[fx.Node], Any], symbols: Symbols
    ) -> Any:
        source = source_of(node)
        with source.location():
            try:
                return self._import(node, read, symbols)
            except CompileError as error:
                if isinstance(error, SizeError) and error.is_at_small_size:
                    raise
                self.failures.append(Failure(source, str(error)))
                return _stand_in(node, symbols)

    def _import(self, node: fx.Node, read: Callable[[fx.Node], Any], symbols: Symbols) -> Any:
        target = node.target
        traced: Any = node.meta.get("val")
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), read)
        if self.failures and any(read(source) is _UNKNOWN for source in node.all_input_nodes):
            self._probe(node)
            return _stand_in(node, symbols)
        if target is operator.getitem:
            return args[0][args[1]]
        if target in (aten.item.default, aten._local_scalar_dense.default):
            if is_complex(args[0]):
                raise CompileError("is not supported for complex numbers")
            return symbols.read(traced, detach(args[0]))
        if isinstance(traced, (*SYMBOLIC, int, float)):
            return symbols.scalar(traced)
        if target is aten._assert_scalar.default:
            condition = node.args[0]
            known = condition.meta["val"] if isinstance(condition, fx.Node) else condition
            if symbols.depends_on_data(known):
                return self.checks.append(indexing.checked(convert(args[0], BOOL)))
            return symbols.require(known, "the model's assertion on sizes fails")
        if target in _DATA_ASSERTIONS:
            return self.checks.append(indexing.checked(args[0]))
        if str(target) in CONTROL_FLOW:
            run = functools.partial(self._run_guarded, symbols=symbols)
            return CONTROL_FLOW[str(target)](run, symbols, traced, args)
        if str(target) in REGIONS:
            region, *operands = args[REGIONS[str(target)] :]
            results = self.run(region, operands, symbols)
            is_untracked = str(target) == "wrap_with_set_grad_enabled" and not args[0]
            return [detach(x) if is_untracked and isinstance(x, ir.Value) else x for x in results]
        refuse_writing(target, args)
        if not isinstance(target, OpOverload):
            raise CompileError("is not supported")
        for tensor in _tensors(traced):
            symbols.shape(tensor)
            to_dtype(tensor.dtype)
        if target in _STRIDED:
            _require_row_major(node)
        if is_custom(target):
            return import_custom(target, args, kwargs, traced, symbols)
        result = self._apply(_functional(target), args, kwargs)
        if target._schema.is_mutable:
            result = ops.cast(result, to_dtype(traced.dtype))
        return _checked(result, node, symbols)

    def _apply(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if str(op) in LOWERINGS:
            return call_lowering(op, args, kwargs)
        found = self._decompose(op, args, kwargs)
        inputs = decomposition.variables((args, kwargs))
        results = self.run(found.module, inputs, found.symbols, inner=True)
        is_single = [str(result.type) for result in op._schema.returns] == ["Tensor"]
        return results[0] if is_single else results

    def _decompose(self, op: OpOverload, args: Any, kwargs: Any) -> Decomposition:
        """A graph of ops that all have lowerings."""
        if not op._can_decompose():
            _require_deterministic(op)
        key = decomposition.cache_key(op, (args, kwargs))
        if key not in self._decompositions:
            self._decompositions[key] = decomposition.trace(op, args, kwargs)
        for node in _live_nodes(self._decompositions[key].module.graph):
            if (inner := _lacking_lowering(node)) is not None:
                _require_deterministic(inner)
                raise CompileError("is not supported")
        return self._decompositions[key]

    def _probe(self, node: fx.Node) -> None:
        """Finds out if an op is supported, although the sizes of its operands are unknown."""
        if (op := _lacking_lowering(node)) is not None and not is_custom(op):
            self._decompose(op, *fx.node.map_arg((node.args, node.kwargs), _sample))


_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def _require_row_major(node: fx.Node) -> None:
    """Strides address memory, and only the logical order of elements is known here."""
    source = node.all_input_nodes[0].meta["val"]
    if not source.is_contiguous() or source.storage_offset() != 0:
        raise CompileError("is supported only on a contiguous tensor that starts its storage")


def _require_deterministic(op: OpOverload) -> None:
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise CompileError("draws random numbers; pass them to the model as an input")


def _lacking_lowering(node: fx.Node) -> OpOverload | None:
    if not isinstance(node.target, OpOverload) or not _tensors(node.meta.get("val")):
        return None
    op = _functional(node.target)
    return None if str(op) in LOWERINGS else op


def _sample(node: fx.Node) -> Any:
    """A value of the node's kind, in which each size that is not static is 2."""
    traced = node.meta["val"]
    if not isinstance(traced, torch.Tensor):
        return 2
    shape = [size if isinstance(size, int) else 2 for size in traced.shape]
    return ops.full(shape, 0, to_dtype(traced.dtype))


def _tensors(traced: object) -> list[torch.Tensor]:
    items = traced if isinstance(traced, tuple | list) else [traced]
    return [item for item in items if isinstance(item, torch.Tensor)]


def _checked(result: Any, node: fx.Node, symbols: Symbols) -> Any:
    """The result, once it is known to have the type that PyTorch traced."""
    traced: Any = node.meta.get("val")
    if isinstance(traced, torch.Tensor):
        pairs = [(result, traced)]
    else:
        used = {
            user.args[1] for user in node.users if user.target is operator.getitem and user.users
        }
        pairs = [(result[index], traced[index]) for index in used]
    for value, tensor in pairs:
        if not isinstance(tensor, torch.Tensor):
            continue
        if not isinstance(value, ir.Value):
            raise CompileError("has a result that is not supported")
        shape, dtype = tensors.describe_type(value.type)
        if dtype != to_dtype(tensor.dtype):
            raise CompileError(f"the result is {dtype}, but was traced as {tensor.dtype}")
        symbols.require_shape(shape, tensor)
    return result


def _stand_in(node: fx.Node, symbols: Symbols) -> Any:
    """Zeros in the place of a result that could not be built."""

    def zeros(tensor: torch.Tensor) -> ir.Value:
        return ops.full(symbols.shape(tensor), 0, to_dtype(tensor.dtype))

    traced = node.meta.get("val")
    try:
        return pytree.tree_map_only(torch.Tensor, zeros, traced) if _tensors(traced) else _UNKNOWN
    except CompileError:
        return _UNKNOWN
