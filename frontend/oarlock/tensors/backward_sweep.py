"""The backward sweep over an eager function's tape, by the same rules as a compiled one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlir import ir

from oarlock.tensors.eager import Entry, Held, Tape
from oarlock.tensors.routines import Routine
from oarlock.tensors.tensor import Tensor, apply_all
from oarlock_dialects import differentiation, ops
from oarlock_dialects.complexes import from_pairs, is_complex, to_pairs

# No variable of the user's has this number.
_OWN_VARIABLE = -1


def sweep(
    tape: Tape, entries: Sequence[Entry], seeds: Sequence[tuple[Held, Tensor]]
) -> Mapping[Held, Tensor]:
    """The cotangents of the tape's variables. One that is zero is left out.

    The sweep is made of tensors' own ops, so an outer derivative or a trace follows it.
    """
    cotangents: dict[Held | None, Tensor] = {}

    def accumulate(held: Held, part: Tensor) -> None:
        cotangents[held] = cotangents[held] + part if held in cotangents else part

    for seed in seeds:
        accumulate(*seed)
    for name, routine, operands, results in reversed(entries):
        given = [cotangents.pop(result, None) for result in results]
        if any(cotangent is not None for cotangent in given):
            wanted = [tape in held.tapes for held in operands]
            values = list(map(Tensor, operands))
            parts = apply_all(name, _pulled_back, routine, values, wanted, given, tensor_count=0)
            for held, part in zip(operands, parts, strict=True):
                if part is not None:
                    accumulate(held, part)
    return {held: cotangent for held, cotangent in cotangents.items() if held}


def _pulled_back(
    routine: Routine,
    operands: Sequence[ir.Value],
    wanted: Sequence[bool],
    cotangents: Sequence[ir.Value | None],
) -> list[ir.Value | None]:
    # In a trace, two operands may be one value.
    sources = [
        ops.variable(to_pairs(value), _OWN_VARIABLE) if is_wanted else None
        for value, is_wanted in zip(operands, wanted, strict=True)
    ]
    pairs = list(zip(sources, operands, strict=True))
    results = routine.build([_typed_as(old, new) or old for new, old in pairs])
    seeds = [
        (to_pairs(result), to_pairs(cotangent))
        for result, cotangent in zip(results, cotangents, strict=True)
        if cotangent is not None
    ]
    found = differentiation.pull_back(seeds, [source for source in sources if source], operands)
    return [_typed_as(operand, found.get(source)) for source, operand in pairs]


def _typed_as(like: ir.Value, stored: ir.Value | None) -> ir.Value | None:
    """The rules know only real tensors."""
    return from_pairs(stored) if stored and is_complex(like) else stored
