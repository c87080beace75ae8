"""Which of a program's stored tensors a checkpoint gives, and what it may call them."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mlir import ir

from oarlock_compiler.artifact.binding import Form, Parameter, Piece, View, whole
from oarlock_dialects import operations, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops.sources import is_zeroed
from oarlock_dialects.program import Program
from oarlock_dialects.rules import Kind, kind_of

# The function that does the work which depends only on weights, and its compiled counterpart.
PREPARE = "prepare"
BIND = "bind"
# On a module whose artifact leaves its parameters out.
WEIGHTLESS = "oar.weightless"
# On a module whose parameters are not those of `oar.weights`: the path of their checkpoint.
CHECKPOINT = "oar.checkpoint"

_NAMING = "oar.naming"
_MADE_BY_COMPILER = re.compile(r"constant#\d+|exact#.*|.*#prepared\d+", re.DOTALL)

# A name under which a checkpoint holds the whole tensor, or pieces that have one name each.
Spelling = str | Form


@dataclass(frozen=True)
class Naming:
    """What the importer knows of checkpoints. By default they hold each weight under its name."""

    # No checkpoint holds these.
    fixed: Sequence[str] = ()
    # A checkpoint may leave these out.
    optional: Sequence[str] = ()
    # In order of preference.
    spellings: Mapping[str, Sequence[Spelling]] = field(default_factory=dict)
    # A checkpoint's names may have this prefix where the model's lack it, and the reverse.
    prefix: str = ""
    # Names that only the checkpoint of a deeper model has.
    surplus: Sequence[str] = ()
    # Why no checkpoint can be bound, if that is so.
    obstacle: str = ""

    @staticmethod
    def of(program: Program) -> Naming:
        try:
            naming = Naming(**json.loads(program.get(_NAMING, "{}")))
            spellings = {
                name: [s if isinstance(s, str) else list(map(_decode_piece, s)) for s in listed]
                for name, listed in naming.spellings.items()
            }
        except (AttributeError, TypeError, ValueError) as error:
            raise CompileError(f"the module's {_NAMING} is not valid: {error}") from None
        return dataclasses.replace(naming, spellings=spellings)

    def record(self, program: Program) -> None:
        known = {key: value for key, value in vars(self).items() if value}
        set_or_clear(program, _NAMING, known and json.dumps(known, separators=(",", ":")))


def set_or_clear(program: Program, name: str, value: object) -> None:
    if value:
        program.set(name, value)
    elif name in program.module.operation.attributes:
        del program.module.operation.attributes[name]


def _decode_piece(fields: Sequence[Sequence[object]]) -> Piece:
    piece = Piece._make(fields)
    return piece._replace(
        source=View._make(piece.source), destination=View._make(piece.destination)
    )


def stored_ops(function: ir.Operation) -> dict[str, ir.Operation]:
    """The function's weights, and the states that start as weights, by name."""
    body = operations.ops_in(operations.body(function))
    stored = (op for op in body if kind_of(op) == Kind.STORED and not is_zeroed(op))
    return {attribute(op, "name"): op for op in stored if not op.operands}


def entry_points_stored_ops(program: Program) -> dict[str, ir.Operation]:
    return {n: op for entry in program.entry_points() for n, op in stored_ops(entry).items()}


def parameter_ops(program: Program) -> dict[str, ir.Operation]:
    """The stored tensors that a checkpoint gives, at any stage."""
    naming, prepare = Naming.of(program), program.functions().get(PREPARE)
    stored = entry_points_stored_ops(program) | (stored_ops(prepare) if prepare else {})
    fixed = set(stored if naming.obstacle else naming.fixed)
    return {
        name: op for name, op in stored.items() if name not in fixed and not _is_compilers(name, op)
    }


def _is_compilers(name: str, op: ir.Operation) -> bool:
    return "#" in name if op.name == "oar.state" else bool(_MADE_BY_COMPILER.fullmatch(name))


def find_parameters(program: Program) -> tuple[list[Parameter], list[str]]:
    """The parameters, and the names that a checkpoint must not have."""
    naming = Naming.of(program)
    parameters = []
    for name, op in parameter_ops(program).items():
        shape = tuple(op.result.type.shape)
        spellings = naming.spellings.get(name, [name])
        forms = [whole(s, shape) if isinstance(s, str) else s for s in spellings]
        dtype = tensors.dtype(op.result).name
        parameters.append(Parameter(name, dtype, shape, name in naming.optional, forms))
    taken = {piece.names[0] for p in parameters for form in p.forms for piece in form}

    def with_prefixes(form: Form) -> Form:
        return [p._replace(names=_variants(p.names[0], naming.prefix, taken)) for p in form]

    return (
        [dataclasses.replace(p, forms=list(map(with_prefixes, p.forms))) for p in parameters],
        [other for name in naming.surplus for other in _variants(name, naming.prefix, taken)],
    )


def _variants(name: str, prefix: str, taken: Collection[str]) -> list[str]:
    others = [name.removeprefix(prefix), prefix + name]
    return [name, *(other for other in others if other != name and other not in taken)]
