"""Reads and writes the shardings that stand in the IR, and checks those that a user gives."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Container, Mapping, Sequence

from mlir import ir

from oarlock_compiler.features.generation import can_generate, is_for_step_only
from oarlock_compiler.features.parameters import Naming, stored_ops
from oarlock_dialects import operations, shardings, sizes, tensors
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import MICRO_BATCH, Axes, Axis, device_count
from oarlock_dialects.operations import attribute, producer
from oarlock_dialects.program import Program, input_attributes, input_entry
from oarlock_dialects.shardings import ORIGIN, SHARDING, Annotation

# For each dimension, the names of the axes that split it.
Spec = tuple[tuple[str, ...], ...]

_MOST_DEVICES = 1 << 20


def annotation_of(value: ir.Value, mesh: Axes) -> Annotation | None:
    found = spelled_annotation(value)
    return None if found is None else shardings.from_attribute(found, tensors.shape(value), mesh)


def spelled_annotation(value: ir.Value) -> ir.Attribute | None:
    """What propagation has left, or else what the user has said."""
    found = _noted(value, SHARDING)
    if found is None and (constraint := producer(value, "oar.shard")):
        found = attribute(constraint, "sharding")
    return found


def origin_of(value: ir.Value) -> str | None:
    """None if the user gave its sharding, or if it has none."""
    origin: str | None = _noted(value, ORIGIN)
    return origin


def is_given(value: ir.Value) -> bool:
    is_annotated = _noted(value, SHARDING) is not None or producer(value, "oar.shard") is not None
    return is_annotated and origin_of(value) is None


def _noted(value: ir.Value, name: str) -> ir.Attribute | None:
    if op := producer(value):
        return attribute(op, name)
    return input_entry(value).get(name)


def note(value: ir.Value, sharding: ir.Attribute | None, origin: str | None = None) -> None:
    """None removes it."""
    changes = {SHARDING: sharding, ORIGIN: origin}
    if op := producer(value):
        for name, new in changes.items():
            if new is not None:
                op.attributes[name] = operations.to_attribute(new)
            elif name in op.attributes:
                del op.attributes[name]
        return
    function = value.owner.owner.operation
    if "arg_attrs" not in function.attributes:
        function.attributes["arg_attrs"] = operations.to_attribute(input_attributes(function))
    # A step has inputs for each layer's cache, so the other entries are not converted.
    entries, new = list(function.attributes["arg_attrs"]), input_entry(value) | changes
    entries[ir.BlockArgument(value).arg_number] = operations.to_attribute(new)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(entries, CONTEXT)


def name_of(value: ir.Value) -> str:
    """What the user calls a tensor."""
    if op := producer(value):
        return str(attribute(op, "name") or operations.where(op))
    return str(input_entry(value)["oar.name"])


def check_mesh(mesh: object) -> Axes:
    if not isinstance(mesh, Mapping) or not mesh:
        raise CompileError(f'a mesh is a dict such as {{"dp": 2, "tp": 2}}, not {mesh!r:.80}')
    for name, size in mesh.items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise CompileError(
                f"the mesh axis {name!r:.80} needs a letter, then letters, digits or '_'"
            )
        if name == MICRO_BATCH:
            raise CompileError(f"the mesh axis {name} is Oarlock's own; choose another name")
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise CompileError(f"the mesh axis {name} needs a positive size, not {size!r:.80}")
    axes = tuple(Axis(name, int(size)) for name, size in mesh.items())
    if device_count(axes) > _MOST_DEVICES:
        raise CompileError(
            f"the mesh has {device_count(axes)} devices; the most is {_MOST_DEVICES}"
        )
    return axes


def check_spec(what: str, spec: object, mesh: Axes | None) -> Spec:
    """With no mesh, any name of an axis will do."""
    if not isinstance(spec, tuple | list):
        raise CompileError(
            f"the sharding of {what} must be a tuple with an entry for each dimension, "
            f"such as ('tp', None), not {spec!r:.80}"
        )
    entries = [() if e is None else e if isinstance(e, tuple | list) else (e,) for e in spec]
    names = [name for entry in entries for name in entry]
    known = [axis.name for axis in mesh or ()]
    for name in names:
        is_name = isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
        if not is_name or (mesh is not None and name not in known):
            hint = f"; the mesh has {', '.join(known)}" if known else ""
            raise CompileError(f"the sharding of {what} names the unknown axis {name!r:.80}{hint}")
        if names.count(name) > 1:
            raise CompileError(f"the sharding of {what} uses the axis {name} twice")
    return tuple(map(tuple, entries))


def check_rank(what: str, spec: Spec, value: ir.Value) -> None:
    if len(spec) != tensors.rank(value):
        shape = sizes.format_shape(tensors.shape(value))
        raise CompileError(
            f"the sharding of {what} is for rank {len(spec)}, but the tensor has rank "
            f"{tensors.rank(value)} and shape {shape}; give an entry for each dimension"
        )


def declare_mesh(program: Program, mesh: Axes) -> None:
    if program.mesh() or program.get("oar.stage", "import") != "import":
        raise CompileError("the module's mesh is settled; start from a stage import that has none")
    for op in operations.ops_in(operations.body(program.main())):
        if op.name == "oar.shard":
            names = shardings.axis_names(attribute(op, "sharding"))
            check_spec(operations.where(op), [names], mesh)
    with CONTEXT, ir.Location.unknown(), ir.InsertionPoint(program.main()):
        for axis in mesh:
            operations.create("oar.axis", [], [], name=axis.name, size=axis.size)


def annotate(program: Program, specs: Mapping[str, object]) -> None:
    """By `fnmatch` patterns over the names of the inputs and weights. The mesh must be declared."""
    named, paired = named_tensors(program), program.complex_names
    pairs = {named[name] for name in (*paired("inputs"), *paired("weights")) if name in named}
    with CONTEXT:
        for value, spec in match_patterns(named, specs, program.mesh(), pairs=pairs).items():
            note(value, shardings.spell(spec))


def match_patterns(
    named: Mapping[str, ir.Value],
    specs: Mapping[str, object],
    mesh: Axes,
    noun: str = "weight",
    pairs: Container[ir.Value] = (),
) -> dict[ir.Value, Spec]:
    """`noun` is what the tensors that are not inputs are called.

    The source model does not see the last axis of `pairs`, which hold complex numbers.
    """
    chosen: dict[ir.Value, tuple[str, Spec]] = {}
    for pattern, given in specs.items():
        if not isinstance(pattern, str):
            raise CompileError(f"a sharding's key must be a string, not {pattern!r:.80}")
        listed = check_spec(f"{pattern!r:.80}", given, mesh)
        matched = [*fnmatch.filter(named, pattern), *[pattern] * (pattern in named)]
        if not matched:
            raise CompileError(_matches_nothing(pattern, list(named), noun))
        for name in matched:
            is_short = named[name] in pairs and len(listed) == tensors.rank(named[name]) - 1
            spec = (*listed, ()) if is_short else listed
            check_rank(name if name == pattern else f"{name} ({pattern!r:.80})", spec, named[name])
            earlier, other = chosen.setdefault(named[name], (pattern, spec))
            if other != spec:
                own = name_of(named[name])
                tied = f", which is tied to {own}," if own != name else ""
                raise CompileError(
                    f"the shardings {earlier!r:.80} and {pattern!r:.80} conflict: {name}{tied} "
                    f"cannot be both {format_spec(other)} and {format_spec(spec)}"
                )
    return {value: spec for value, (_, spec) in chosen.items()}


def format_spec(spec: Sequence[Sequence[str]]) -> str:
    return repr(tuple(tuple(axes) if axes[1:] else axes[0] if axes else None for axes in spec))


def named_tensors(program: Program) -> dict[str, ir.Value]:
    """The inputs and the stored tensors. A tied weight is there under each of its names."""
    main, spellings = program.main(), Naming.of(program).spellings
    named = {name: op.result for name, op in stored_ops(main).items()}
    for name, value in list(named.items()):
        aliases = (alias for alias in spellings.get(name, ()) if isinstance(alias, str))
        named |= {alias: value for alias in aliases if alias not in named}
    for entry, value in zip(input_attributes(main), operations.body(main).arguments, strict=True):
        if not (can_generate(program) and is_for_step_only(entry["oar.name"])):
            named[entry["oar.name"]] = value
    return named


def _matches_nothing(pattern: str, names: Sequence[str], noun: str) -> str:
    nearest = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))
    return f"the sharding {pattern!r:.80} matches no input or {noun}; the nearest are {nearest}"
