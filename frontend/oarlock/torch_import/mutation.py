"""Finds the writes that cannot simply be imported as new values."""

from __future__ import annotations

import copy
import operator

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.multiprocessing.reductions import StorageWeakRef

from oarlock.importing import import_mode
from oarlock.torch_import.training import detach_untracked_regions

# These may return their argument, or a view of it, although their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(
    {"_unsafe_view", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "einsum"}
    | {"meshgrid", "type_as", "sum_to_size", "cartesian_prod", "to_dense", "conj_physical"}
)
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# These update their running statistics when the named argument is true.
_STATISTICS_SWITCHES = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "instance_norm": "use_input_stats",
}


def out_of_place(op: OpOverload) -> OpOverload | None:
    """The op that returns what an in-place op writes to its first argument."""
    name, _, overload = op.__name__.partition(".")
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    wanted = [str(argument.type) for argument in op._schema.arguments]
    for candidate in [] if packet is None else [overload, *packet.overloads()]:
        found: OpOverload | None = getattr(packet, candidate, None)
        if found is None or found._schema.is_mutable:
            continue
        if [str(argument.type) for argument in found._schema.arguments] == wanted:
            return found
    return None


def functionalize(exported: ExportedProgram) -> ExportedProgram:
    """A program without writes. Only ops that hide a view or a write are decomposed."""
    module, mode = copy.deepcopy(exported.graph_module), import_mode.current()
    for node, original in zip(module.graph.nodes, exported.graph.nodes, strict=True):
        # A copy renames an input that is called as a builtin is, such as Sequential's `input`.
        node.name = original.name
        # Eager returns the tensor itself, but PyTorch's functionalization would copy it.
        is_dropout = getattr(node.target, "_opname", None) in _DROPOUTS
        if is_dropout and not (mode.keeps_dropout and all(node.args[1:])):
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    if mode.trains:
        detach_untracked_regions(module)
    module.recompile()
    table = torch.export.default_decompositions()
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    # Unlike a batch norm, an instance norm is not tagged as an op that may write.
    hiding = _UNDECLARED_VIEWS | (
        {"instance_norm"} if any(map(_updates_statistics, nodes)) else set()
    )
    revealing = {op: table[op] for op in table if op._opname in hiding}
    updated = exported._update(module, exported.graph_signature)
    functional: ExportedProgram = updated.run_decompositions(revealing)
    return functional


def needs_functionalizing(module: fx.GraphModule) -> bool:
    """Whether a write reaches an input, or a tensor that is read later under another name."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return any(map(_has_visible_write, graphs))


def _has_visible_write(graph: fx.Graph) -> bool:
    nodes = list(graph.nodes)
    if any(map(_updates_statistics, nodes)):
        return True
    if not any(map(_writes, nodes)):
        return False
    order = {node: position for position, node in enumerate(nodes)}
    # Nodes that may share memory form a group, which lives until the last use of any of them.
    groups: dict[fx.Node, fx.Node] = {}
    last_use: dict[fx.Node, int] = {}
    for node in nodes:
        sources = {groups[source] for source in _aliased_inputs(node)}
        is_read_later = any(last_use[group] > order[node] for group in sources)
        if _writes(node) and (is_read_later or out_of_place(node.target) is None):
            return True
        is_outside = node.op in ("placeholder", "get_attr")
        end = len(nodes) if is_outside else max((order[user] for user in node.users), default=0)
        if len(sources) == 1:
            groups[node] = sources.pop()
            last_use[groups[node]] = max(last_use[groups[node]], end)
        else:
            # What joins two groups is not followed: each counts as alive to the end.
            groups[node] = node
            last_use[node] = len(nodes) if sources else end
            last_use.update(dict.fromkeys(sources, len(nodes)))
    return False


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _updates_statistics(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or node.target._opname not in _STATISTICS_SWITCHES:
        return False
    names = (argument.name for argument in node.target._schema.arguments)
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    return bool(given[_STATISTICS_SWITCHES[node.target._opname]] and given["running_mean"])


def _aliased_inputs(node: fx.Node) -> list[fx.Node]:
    inputs, op = node.all_input_nodes, node.target
    if op is operator.getitem:
        # The results of such ops as topk are new, and apart from each other.
        is_new = isinstance(inputs[0].target, OpOverload) and not _aliased_inputs(inputs[0])
        return [] if is_new else inputs
    if not isinstance(op, OpOverload):
        return [source for source in inputs if _storages(source)] if _storages(node) else []
    if any(result.alias_info for result in op._schema.returns) or (
        torch.Tag.maybe_aliasing_or_mutating in op.tags
    ):
        return inputs[:1]
    if op._opname in _UNDECLARED_VIEWS:
        return inputs
    return [source for source in inputs if _storages(source) & _storages(node)]


def _storages(node: fx.Node) -> set[StorageWeakRef]:
    value = node.meta.get("val")
    values = value if isinstance(value, tuple | list) else [value]
    storages = (x.untyped_storage() for x in values if isinstance(x, torch.Tensor))
    return set(map(StorageWeakRef, storages))
