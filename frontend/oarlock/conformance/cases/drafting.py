"""What a case is, and how several become one program."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from mlir import ir

from oarlock.conformance.cases.values import Fill, ordinary
from oarlock.conformance.comparison import Match
from oarlock_dialects import sizes
from oarlock_dialects.dtypes import F32, U8, Array, DType
from oarlock_dialects.locations import Source
from oarlock_dialects.program import Program, ProgramBuilder
from oarlock_dialects.sizes import Size

Sizes = Mapping[str, int]

_RANGES = {"n": (0, 512), "m": (1, 512), "length": (0, 1 << 16)}
# Every artifact runs at each of these: with tails, at one, empty, and over several tiles.
CALLS: Sequence[Sizes] = (
    {"n": 19, "m": 37, "length": 67},
    {"n": 1, "m": 1, "length": 1},
    {"n": 0, "m": 5, "length": 0},
    {"n": 131, "m": 70, "length": 4099},
    {"n": 16, "m": 64, "length": 256},
)


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[Draft], ir.Value | Sequence[ir.Value]]
    match: Match


CASES: dict[str, Case] = {}


def add(
    name: str, build: Callable[[Draft], ir.Value | Sequence[ir.Value]], match: Match = Match.EXACT
) -> None:
    name = name if "/" in name else f"ops/{name}"
    assert name not in CASES, name
    CASES[name] = Case(name, build, match)


@dataclass(frozen=True)
class Tensor:
    """An input or a weight. Its data follows from its name, whatever else is in the batch."""

    name: str
    shape: tuple[Size, ...]
    dtype: DType
    fill: Fill

    def data(self, call: Sizes, seed: int = 0) -> Array:
        shape = tuple(sizes.evaluate(size, call) for size in self.shape)
        random = np.random.default_rng([zlib.crc32(self.name.encode()), seed, *shape])
        return np.array(self.fill(random, shape, self.dtype), order="C")


@dataclass(frozen=True)
class Trap:
    """With this value as the last element of this input, the call must fail so."""

    input: str
    value: float
    message: str


@dataclass
class Draft:
    """What a case builds with. `n` and `length` may be 0, and `m` may not."""

    case: Case
    builder: ProgramBuilder
    n: Size
    m: Size
    length: Size
    inputs: dict[ir.Value, Tensor] = field(default_factory=dict)
    weights: list[Tensor] = field(default_factory=list)
    traps: list[Trap] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def input(self, shape: Sequence[Size], dtype: DType = F32, fill: Fill = ordinary) -> ir.Value:
        tensor = Tensor(f"{self.case.name}:input{len(self.inputs)}", tuple(shape), dtype, fill)
        value = self.builder.input(tensor.name, shape, dtype)
        self.inputs[value] = tensor
        return value

    def weight(self, shape: Sequence[int], dtype: DType = F32, fill: Fill = ordinary) -> ir.Value:
        tensor = self._stored(shape, dtype, fill)
        return self.builder.weight(tensor.name, tensor.data({}))

    def state(self, shape: Sequence[int], dtype: DType = F32) -> ir.Value:
        tensor = self._stored(shape, dtype, ordinary)
        return self.builder.state(tensor.name, tensor.data({}))

    def trap(self, given: ir.Value, value: float, message: str) -> None:
        self.traps.append(Trap(self.inputs[given].name, value, message))

    def _stored(self, shape: Sequence[int], dtype: DType, fill: Fill) -> Tensor:
        name = f"{self.case.name}:weight{len(self.weights)}"
        self.weights.append(Tensor(name, tuple(shape), dtype, fill))
        return self.weights[-1]


@dataclass(frozen=True)
class Batch:
    """Cases side by side in one program. Each op has its case's name as its layer."""

    program: Program
    drafts: Sequence[Draft]
    inputs: Sequence[Tensor]

    @staticmethod
    def of(cases: Sequence[Case]) -> Batch:
        drafts, outputs = [], {}
        with ProgramBuilder() as builder:
            named = {n: builder.dimension(n, *ends, CALLS[0][n]) for n, ends in _RANGES.items()}
            # These bind the dimensions, whichever the cases use.
            inputs = [Tensor(name, (size,), U8, ordinary) for name, size in named.items()]
            for tensor in inputs:
                builder.input(tensor.name, tensor.shape, tensor.dtype)
            for case in cases:
                draft = Draft(case, builder, named["n"], named["m"], named["length"])
                with Source(case.name).location():
                    built = case.build(draft)
                for value in [built] if isinstance(built, ir.Value) else built:
                    draft.outputs.append(f"{case.name}:output{len(draft.outputs)}")
                    outputs[draft.outputs[-1]] = value
                inputs += draft.inputs.values()
                drafts.append(draft)
            return Batch(builder.finish(outputs), drafts, inputs)

    def arguments(self, call: Sizes) -> dict[str, Array]:
        return {tensor.name: tensor.data(call) for tensor in self.inputs}


def describe_sizes(call: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in call.items())
