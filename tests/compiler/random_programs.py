"""Seeded random graphs, in which views, reductions and contractions meet in every order.

Values stay small and every op is continuous or exact, so that rounding cannot grow into a mismatch.
These are in f32. mixed_programs.py adds the other dtypes and ops.
"""

import itertools
import math
import random

import numpy as np
from compiled import finish

from oarlock_dialects import dtypes, operations, ops, sizes
from oarlock_dialects.program import ProgramBuilder
from oarlock_dialects.tensors import dtype, rank, shape

_BINDINGS = ({"n": 1, "m": 2}, {"n": 5, "m": 17}, {"n": 33, "m": 3})


def random_program(seed, steps=24):
    """A program, and the inputs of several calls."""
    with ProgramBuilder() as builder:
        dimensions = [builder.dimension("n", 1, 40, 4), builder.dimension("m", 2, 20, 9)]
        generator = Generator(builder, seed, dimensions)
        for _ in range(steps):
            generator.step()
        outputs = [value for value in generator.values if not operations.is_used(value)]
        program = finish(builder, [*outputs, generator.random.choice(generator.values)])
    return program, [generator.call(binding) for binding in _BINDINGS]


class Generator:
    """Each move builds on one earlier value."""

    static_sizes = (1, 2, 3, 4, 6, 8, 16, 19, 32, 48)
    largest = 200_000
    bindings = _BINDINGS

    def __init__(self, builder, seed, dimensions):
        self.builder, self.seed, self.dimensions = builder, seed, dimensions
        self.random, self.numpy = random.Random(seed), np.random.default_rng(seed)
        self.inputs = []
        self.values = self.first_values()

    def first_values(self):
        return [
            self.input(self.dimensions),
            *(self.input(self.sizes(self.random.randint(2, 3))) for _ in range(2)),
        ]

    def call(self, binding):
        return [
            self.data([sizes.evaluate(size, binding) for size in dims], element)
            for dims, element in self.inputs
        ]

    def size(self):
        return self.random.choice([*self.static_sizes, *self.dimensions * 2])

    def sizes(self, count):
        return [self.size() for _ in range(count)]

    def fits(self, dims):
        counts = [sizes.evaluate(sizes.product(dims), binding) for binding in self.bindings]
        return max(counts) <= self.largest and len(dims) <= 5

    def is_filled(self, size):
        return self.builder.ranges.at_most(1, size)

    def data(self, dims, element):
        return self.numpy.uniform(-1, 1, dims).astype(element)

    def name(self):
        return f"x{len(self.inputs)}"

    def input(self, dims, element=dtypes.F32):
        self.inputs.append((dims, element))
        return self.builder.input(self.name(), dims, element)

    def operand(self, dims, element):
        """An earlier value of this type, or a fresh one."""
        earlier = [v for v in self.values if (shape(v), dtype(v)) == (tuple(dims), element)]
        if earlier and self.random.random() < 0.7:
            return self.random.choice(earlier)
        return self.fresh(dims, element)

    def fresh(self, dims, element):
        """A weight or a new input, perhaps transposed."""
        order = self.random.sample(range(len(dims)), len(dims))
        stored = [dims[order.index(axis)] for axis in range(len(dims))]
        if all(isinstance(size, int) for size in dims) and self.random.random() < 0.6:
            return ops.transpose(self.builder.constant(self.data(stored, element)), order)
        return ops.transpose(self.input(stored, element), order)

    def axis(self, value):
        return self.random.randrange(rank(value))

    def step(self):
        source = self.random.choice(self.values[-3:] if self.random.random() < 0.7 else self.values)
        result = self.random.choice(self.moves(source))(source)
        if self.fits(shape(result)):
            self.values.append(result)

    def moves(self, source):
        moves = [self.unary, self.binary, self.binary, self.broadcast]
        if rank(source):
            moves += [self.transpose, self.reshape, self.reshape, self.slice, self.pad, self.concat]
            moves += [self.reduce, self.normalize, self.gather, self.mask, self.scan, self.windows]
        if rank(source) >= 2:
            moves += [self.matmul, self.matmul]
        if rank(source) in (3, 4) and isinstance(shape(source)[-1], int):
            moves += [self.conv, self.conv]
        return moves

    def scaled(self, value, terms):
        if not dtypes.is_float(dtype(value)):
            return value
        terms = terms if self.is_filled(terms) else terms + 1
        count = ops.cast(ops.size(terms, shape(value)), dtypes.F32)
        return ops.elementwise("div", value, ops.cast(ops.elementwise("sqrt", count), dtype(value)))

    def squashed(self, x):
        return ops.elementwise("tanh", x)

    def unary(self, x):
        return ops.elementwise(self.random.choice(["neg", "abs", "tanh", "erf", "sin"]), x)

    def spread(self, x, make):
        """An operand to go with `x`, repeated along some axes."""
        axes = [axis for axis in range(rank(x)) if self.random.random() < 0.7]
        return ops.broadcast(make([shape(x)[axis] for axis in axes], dtype(x)), shape(x), axes)

    def binary(self, x):
        other = self.spread(x, self.operand)
        name = self.random.choice(["add", "sub", "mul", "max", "min"])
        other = self.squashed(other) if name == "mul" else other
        return ops.elementwise(name, *self.random.sample([x, other], 2))

    def broadcast(self, x):
        new = self.random.randint(0, rank(x))
        dims = [*shape(x)[:new], self.size(), *shape(x)[new:]]
        return ops.broadcast(x, dims, [axis for axis in range(len(dims)) if axis != new])

    def transpose(self, x):
        return ops.transpose(x, self.random.sample(range(rank(x)), rank(x)))

    def reshape(self, x):
        factors = []
        for size in shape(x):
            part = self.random.choice([2, 3, 4, 8])
            factors += [size // part, part] if size % part == 0 else [size]
        if self.random.random() < 0.3:
            self.random.shuffle(factors)
        cuts = [0, *(i for i in range(1, len(factors)) if self.random.random() < 0.6), len(factors)]
        return ops.reshape(x, [sizes.product(factors[a:b]) for a, b in itertools.pairwise(cuts)])

    def slice(self, x):
        axis, step = self.axis(x), self.random.choice([1, 1, 2, -1, -3])
        length = shape(x)[axis]
        skip = int(self.builder.ranges.at_most(2, length))
        starts, counts, steps = [0] * rank(x), list(shape(x)), [1] * rank(x)
        starts[axis] = skip if step > 0 else length - 1 - skip
        counts[axis], steps[axis] = sizes.ceil_div(length - skip, abs(step)), step
        return ops.slice(x, starts, counts, steps)

    def pad(self, x):
        low, high, interior = (
            [self.random.choice([0, 0, 0, 1, 2]) for _ in shape(x)] for _ in range(3)
        )
        interior = [n * self.is_filled(size) for n, size in zip(interior, shape(x), strict=True)]
        return ops.pad(
            x,
            low,
            high,
            self.random.choice([0, -1.5]),
            interior if self.random.random() < 0.2 else None,
        )

    def concat(self, x):
        axis, dims = self.axis(x), list(shape(x))
        dims[axis] = self.random.choice([dims[axis], self.size()])
        return ops.concat([self.operand(dims, dtype(x)), x, x][: self.random.randint(2, 3)], axis)

    def reduce(self, x):
        axes = self.random.sample(range(rank(x)), self.random.randint(1, min(2, rank(x))))
        kind = self.random.choice(["sum", "max", "min"])
        result = ops.reduce(kind, x, axes)
        if kind == "sum":
            result = self.scaled(
                result, sizes.product(shape(x)[axis] * shape(x)[axis] for axis in axes)
            )
        if self.random.random() < 0.5:
            return result
        kept = [axis for axis in range(rank(x)) if axis not in axes]
        return ops.elementwise("sub", x, ops.broadcast(result, shape(x), kept))

    def normalize(self, x):
        if self.random.random() < 0.5:
            return ops.softmax(x, self.axis(x))
        return self.random.choice([ops.layer_norm, ops.rms_norm])(x, [self.axis(x)], 0.5)

    def gather(self, x):
        axis, dims = self.axis(x), list(shape(x))
        dims[axis] = self.size()
        steps = ops.elementwise(
            "mul", ops.iota([dims[axis]], 0), ops.full([dims[axis]], -7, dtypes.I64)
        )
        picks = ops.elementwise("rem", steps, ops.size(shape(x)[axis], [dims[axis]]))
        positions = list(range(rank(x)))
        positions[axis] = ops.broadcast(picks, dims, [axis])
        return ops.gather(x, positions, wrap=True)

    def mask(self, x):
        keep = ops.compare("le", ops.iota(shape(x), self.axis(x)), ops.iota(shape(x), self.axis(x)))
        return ops.select(keep, x, self.operand(shape(x), dtype(x)))

    def scan(self, x):
        return ops.scan("max", x, self.axis(x))

    def windows(self, x):
        axis, window = self.axis(x), self.random.randint(1, 3)
        margin = [window * (other == axis) for other in range(rank(x))]
        geometry = [self.random.randint(1, 2)], [self.random.randint(1, 2)]
        return ops.reduce(
            "max",
            ops.windows(ops.pad(x, margin, margin, -1), [axis], [window], *geometry),
            [rank(x)],
        )

    def matmul(self, x):
        batch = shape(x)[:-2] if self.random.random() < 0.4 else ()
        right = self.squashed(self.operand([*batch, shape(x)[-1], self.size()], dtype(x)))
        return self.squashed(self.scaled(ops.matmul(x, right), shape(x)[-1]))

    def conv(self, x):
        space, channels = rank(x) - 2, shape(x)[-1]
        groups = self.random.choice([1, 1, channels, math.gcd(channels, 2)])
        window = [self.random.randint(1, 3) for _ in range(space)]
        kernel = self.operand(
            [*window, channels // groups, groups * self.random.choice([1, 2, 5, 16])], dtype(x)
        )
        strides, dilations = ([self.random.randint(1, 2) for _ in window] for _ in range(2))
        low, high = [size - 1 for size in window], [size - 1 for size in window]
        result = ops.conv(x, kernel, strides, dilations, low, high, groups)
        return self.scaled(result, math.prod(window) * channels // groups)
