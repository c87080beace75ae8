"""Short random programs in every dtype, with empty axes, and with every op that one device runs.

A value is exact if every right implementation gives the same number. Only those meet an op that
jumps, such as a comparison, so a rounding cannot become a mismatch. `tolerance` tells them apart.
"""

import math

import numpy as np
from random_programs import Generator

from oarlock_compiler.features.recipes import SCHEMES
from oarlock_dialects import dtypes, operations, ops, sizes
from oarlock_dialects.dtypes import BF16, BOOL, F8E4M3FN, F8E5M2, F16, F32, F64, I32, I64
from oarlock_dialects.ops.arithmetic import ARITHMETIC
from oarlock_dialects.ops.scaled_products import Factor
from oarlock_dialects.tensors import dtype, rank, shape

BINDINGS = ({"n": 1, "m": 2, "z": 3}, {"n": 5, "m": 17, "z": 0}, {"n": 67, "m": 3, "z": 1})
_INTEGERS = tuple(element for element in dtypes.ALL if element.kind in "iu")
# As a fraction of a tensor's largest value: a few roundings, or a long sum's.
_TOLERANCES = {F64: 1e-12, F32: 2e-5, F16: 2.0**-8, BF16: 2.0**-5}
# Its tensor cores keep 14 bits of a sum of FP8 products, and so does their emulation.
_HOPPER_SUMS = 4 * 2.0**-13
_CODES = (F8E4M3FN, F8E5M2)
_DTYPES = (*[F32] * 6, BF16, BF16, BF16, F16, F16, F64, I64, I32, BOOL, BOOL, *_INTEGERS, *_CODES)
_INEXACT = {
    *(name for name, op in ARITHMETIC.items() if op.is_approximated),
    *("matmul", "conv", "routed_matmul", "scaled_matmul", "attention", "rotary"),
    *("softmax", "layer_norm", "rms_norm", "sum", "prod"),
}
_SPECIALS = (math.nan, math.inf, -math.inf, 0.0, -0.0)


def declare_dimensions(builder):
    bounds = {"n": (1, 80, 4), "m": (2, 20, 9), "z": (0, 6, 2)}
    return [builder.dimension(name, *numbers) for name, numbers in bounds.items()]


class MixedGenerator(Generator):
    static_sizes = (0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 6, 8, 8, 16, 16, 19, 32, 48, 64, 130)
    largest = 20_000
    bindings = BINDINGS

    def first_values(self):
        self._tolerances, self.last_values = {}, []
        # NaN and infinity go only into programs that are exact throughout.
        self.has_specials = self.random.random() < 0.1
        while not self.fits(dims := self.sizes(self.random.choice([0, 1, 2, 2, 2, 3, 3, 3, 4]))):
            pass
        return [self.input(dims, self.random.choice(_DTYPES))]

    def outputs(self):
        for _ in range(self.random.randint(2, 6)):
            self.step()
        unused = [value for value in self.values[1:-1] if not operations.is_used(value)]
        if self.seed % 4 == 0:
            self.last_values.append(self.arithmetic_in_turn(self.seed // 4))
        return [*unused, self.values[-1], *self.last_values]

    def arithmetic_in_turn(self, turn):
        """Reaches an op that no move names. It draws nothing, so a new op changes no other step."""
        name, op = list(ARITHMETIC.items())[turn % len(ARITHMETIC)]
        x = ops.cast([value for value in self.values if not self.tolerance(value)][-1], F32)
        if op.takes_floats:
            low, high = op.magnitudes
            x = self.apply("min", self.apply("add", ops.elementwise("abs", x), low), high)
            other = self.apply("add", ops.elementwise("neg", x), low + high)
        else:
            x = ops.cast(self.apply("mul", x, 9), I32)
            other = self.apply("add", x, 3)
        return ops.elementwise(name, *[x, other, x][: op.operand_count])

    def step(self):
        source = self.values[-1] if self.random.random() < 0.8 else self.random.choice(self.values)
        result = self.random.choice(self.moves(source))(source)
        if self.fits(shape(result)):
            self.values.append(result)

    def tolerance(self, value):
        """0 if the value is exact."""
        if (op := operations.producer(value)) and value not in self._tolerances:
            inherited = max(map(self.tolerance, op.operands), default=0)
            kind = operations.attribute(op, "kind", op.name.removeprefix("oar."))
            rounds = (inherited or kind in _INEXACT) and dtypes.is_float(dtype(value))
            own = _TOLERANCES[dtype(value)] if rounds else 0
            if kind == "scaled_matmul" and all(dtype(op.operands[n]) == F8E4M3FN for n in (0, 1)):
                own = _HOPPER_SUMS
            self._tolerances[value] = max(inherited, own)
        return self._tolerances.get(value, 0)

    def name(self):
        return f"seed{self.seed}_{super().name()}"

    def data(self, dims, element):
        if element == BOOL:
            return np.asarray(self.numpy.random(dims) < 0.5)
        if dtypes.is_float(element):
            usual, rare = self.numpy.uniform(-1, 1, dims), np.array(_SPECIALS)
            share = 0.1 * self.has_specials
        else:
            low, high = dtypes.value_range(element)
            usual = self.numpy.integers(max(low, -9), 10, dims, element)
            rare, share = np.array([low, high, high // 3], element), 0.1
        chosen = np.where(self.numpy.random(dims) < share, self.numpy.choice(rare, dims), usual)
        return chosen.astype(element)

    def moves(self, x):
        element, is_exact = dtype(x), not self.tolerance(x)
        moves = [self.broadcast, self.cast, ops.materialize]
        if rank(x):
            moves += [self.transpose, self.reshape, self.reshape, self.slice, self.slice]
            moves += [self.pad, self.concat, self.mask]
        if rank(x) and all(map(self.is_filled, shape(x))):
            moves += [self.gather, self.look_up]
            moves += [self.scatter] * (element not in _CODES)
        if element in _CODES:
            return [*moves, self.cast, self.cast]
        moves += [self.binary] * 3
        moves += [self.compare, self.reinterpret, self.remember] * is_exact
        if rank(x):
            moves += [self.reduce, self.reduce, self.scan, self.windows, *[self.sort] * is_exact]
        is_float = dtypes.is_float(element)
        moves += [self.jump] * 2 * (is_float and is_exact) + [self.bitwise] * 3 * (not is_float)
        if element == BOOL or (is_float and self.has_specials):
            return moves
        moves += [self.matmul] * 3 * (rank(x) >= 2)
        if rank(x) in (3, 4) and all(map(self.is_filled, shape(x)[1:])):
            moves += [self.conv] * 2 * isinstance(shape(x)[-1], int)
        if is_float:
            moves += [self.unary] * 3 + [self.normalize, self.rotary] * (rank(x) > 0)
            moves += [self.attention] * 2 * (rank(x) >= 2) + [self.route] * (rank(x) == 2)
            moves += [self.quantize] * 2 * (is_exact and rank(x) >= 2)
        return moves

    def apply(self, name, x, number):
        return ops.elementwise(name, x, ops.full_like(x, number))

    def positive(self, x):
        return self.apply("add", ops.elementwise("abs", x), 0.5)

    def squashed(self, x):
        is_float = dtypes.is_float(dtype(x))
        return self.apply("max", self.apply("min", x, 1), -1) if is_float else x

    def kind(self, x):
        adds = dtype(x) != BOOL and not (self.has_specials and dtypes.is_float(dtype(x)))
        return self.random.choice(["max", "min", *["sum", "sum", "prod"] * adds])

    def unary(self, x):
        name = self.random.choice(["neg", "tanh", "erf", "sin", "cos", "finite", "exp", "expm1"])
        if self.random.random() < 0.4:
            name = self.random.choice(["sqrt", "log", "log1p", "pow", "atan2"])
            other = ops.full_like(x, self.random.choice([-2, -0.5, 0.3, 0.5, 1, 2]))
            others = [self.random.choice([other, self.spread(x, self.fresh)])]
            return ops.elementwise(name, self.positive(x), *others * (name in ("pow", "atan2")))
        return ops.elementwise(name, self.apply("min", x, 1) if name.startswith("exp") else x)

    def binary(self, x):
        if dtype(x) == BOOL:
            name = self.random.choice(["max", "min"])
            return ops.elementwise(name, x, self.spread(x, self.operand))
        if self.random.random() < 0.8 or not dtypes.is_float(dtype(x)):
            return super().binary(x)
        return ops.elementwise("div", x, self.positive(self.spread(x, self.operand)))

    def bitwise(self, x):
        names = ["not", "and", "or", "xor"]
        names += ["neg", "abs", "shl", "shr", "div", "rem", "pow"] * (dtype(x) != BOOL)
        name = self.random.choice(names)
        if name in ("not", "neg", "abs"):
            return ops.elementwise(name, x)
        other = self.spread(x, self.operand)
        return ops.elementwise(
            name, x, self.apply("or", other, 1) if name in ("div", "rem") else other
        )

    def jump(self, x):
        name = self.random.choice(["floor", "round", "rem", "copysign", "round_tf32"])
        if name == "round_tf32":
            return ops.elementwise(name, ops.cast(x, F32))
        if name in ("floor", "round"):
            return ops.elementwise(name, self.apply("mul", x, 2))
        other = self.spread(x, self.fresh)
        if name == "copysign" and self.has_specials:
            # The sign of a NaN that was computed is the processor's choice.
            other = ops.select(ops.compare("eq", other, other), other, ops.full_like(x, 1))
        return ops.elementwise(name, x, self.positive(other) if name == "rem" else other)

    def cast(self, x):
        element = self.random.choice(tuple(_TOLERANCES) if self.tolerance(x) else _DTYPES)
        if dtype(x) in _INTEGERS and dtypes.is_float(element):
            self.last_values.append(ops.cast(x, element))
            x = self.apply("rem", x, 3)
        elif dtype(x) in _TOLERANCES and element in _INTEGERS:
            x = self.apply("mul", x, self.random.choice([9, 300]))
        return ops.cast(x, element)

    def reinterpret(self, x):
        if dtype(x) == BOOL or self.has_specials:
            return self.compare(x)
        # Adding 0 settles the sign of a zero, which `max` and `min` leave open.
        x = self.apply("add", x, 0) if dtypes.is_float(dtype(x)) else x
        alike = [kind for kind in _INTEGERS if kind.itemsize == dtype(x).itemsize]
        return ops.bitcast(x, self.random.choice(alike))

    def compare(self, x):
        predicate = self.random.choice(["eq", "ne", "lt", "le", "gt", "ge"])
        holds = ops.compare(predicate, x, self.spread(x, self.fresh))
        return self.random.choice([holds, ops.select(holds, x, self.spread(x, self.operand))])

    def remember(self, x):
        """What `x` was in the call before."""
        if not all(isinstance(size, int) for size in shape(x)):
            return self.compare(x)
        name = f"state{self.seed}_{len(self.values)}"
        state = self.builder.state(name, self.data(shape(x), dtype(x)))
        ops.update(state, x)
        return ops.elementwise("max", state, x)

    def reduce(self, x):
        axes, kind = (
            self.random.sample(range(rank(x)), self.random.randint(1, rank(x))),
            self.kind(x),
        )
        result = ops.reduce(kind, self.squashed(x) if kind == "prod" else x, axes)
        if kind == "sum":
            result = self.scaled(result, sizes.product(shape(x)[axis] for axis in axes))
        elif not all(self.is_filled(shape(x)[axis]) for axis in axes):
            # The maximum of nothing is an infinity.
            self.last_values.append(result)
            result = self.squashed(result)
        if self.random.random() < 0.6:
            return result
        kept = [axis for axis in range(rank(x)) if axis not in axes]
        return ops.elementwise("min", x, ops.broadcast(result, shape(x), kept))

    def scan(self, x):
        axis, kind = self.axis(x), self.kind(x)
        result = ops.scan(kind, self.squashed(x) if kind == "prod" else x, axis)
        return self.scaled(result, shape(x)[axis]) if kind == "sum" else result

    def sort(self, x):
        return ops.argsort(x, self.axis(x), self.random.random() < 0.5)

    def positions(self, x, dims, axes, wrap):
        """Indices from data for some axes of `x`, and the others as they are."""

        def indices(axis):
            found = self.spread(ops.full(dims, 0, I64), self.operand)
            found = ops.elementwise("rem", found, ops.size(shape(x)[axis], dims))
            return found if wrap else ops.elementwise("abs", found)

        return [indices(axis) if axis in axes else axis for axis in range(rank(x))]

    def some_axes(self, x):
        axes = {self.axis(x), self.axis(x)}
        dims = [self.size() if axis in axes else size for axis, size in enumerate(shape(x))]
        return dims if self.fits(dims) else list(shape(x)), axes, self.random.random() < 0.5

    def look_up(self, x):
        dims, axes, wrap = self.some_axes(x)
        return ops.gather(x, self.positions(x, dims, axes, wrap), wrap)

    def scatter(self, x):
        dims, axes, wrap = self.some_axes(x)
        kind = self.random.choice(["replace", self.kind(x)])
        updates = self.squashed(self.operand(dims, dtype(x)))
        return ops.scatter(kind, x, updates, self.positions(x, dims, axes, wrap), wrap)

    def rotary(self, x):
        if not isinstance(shape(x)[-1], int) or shape(x)[-1] % 2:
            return self.normalize(x)
        return ops.rotary(x, self.spread(x, self.fresh), self.spread(x, self.fresh))

    def attention(self, x):
        *batch, queries, depth = shape(x)
        keys, width = self.random.choice([queries, self.size()]), self.random.choice([depth, 16, 5])
        scores = [*batch, queries, keys]
        if not all(map(self.fits, (scores, [*batch, keys, depth], [*batch, keys, width]))):
            return self.normalize(x)
        key, value = (self.operand([*batch, keys, size], dtype(x)) for size in (depth, width))
        if self.random.random() < 0.25:
            turned = ops.transpose(key, [*range(len(batch)), len(batch) + 1, len(batch)])
            logits = self.apply("mul", ops.matmul(x, turned), 0.125)
            return ops.matmul(ops.softmax(logits, len(batch) + 1), value)
        options = {
            "bias": lambda: self.spread(ops.full(scores, 0, dtype(x)), self.fresh),
            "mask": lambda: self.spread(ops.full(scores, 0, BOOL), self.operand),
            "softcap": lambda: 2.0,
            "causal": lambda: True,
        }
        chosen = {name: make() for name, make in options.items() if self.random.random() < 0.3}
        return ops.attention(x, key, value, 0.125, **chosen)

    def route(self, x):
        rows, terms = shape(x)
        matrices = [self.random.choice([1, 3, 4]), terms, self.size()]
        choices = self.apply("rem", self.operand([rows], I64), 5)
        return self.scaled(ops.routed_matmul(x, self.fresh(matrices, dtype(x)), choices), terms)

    def quantize(self, x):
        distinct = [name for name, scheme in SCHEMES.items() if not scheme.is_delayed]
        scheme, terms = SCHEMES[self.random.choice(distinct)], shape(x)[-1]
        if self.random.random() < 0.4 or not isinstance(terms, int):
            scaled = ops.quantize_as(x, scheme.activations or scheme.weights)
            if dtype(scaled.codes) == dtypes.F4E2M1FN and terms % 2 == 0:
                codes = ops.through_bytes(scaled.codes)
                return scaled.times_tensor_scale(ops.dequantize(codes, scaled.scales, scaled.block))
            return scaled.wide()
        right = ops.quantize_as(self.fresh([terms, self.size()], F32), scheme.weights, 0)
        left = scheme.activations and ops.quantize_as(x, scheme.activations)
        product = ops.scaled_matmul(Factor.of(left) if left else Factor(x), Factor.of(right))
        for side in filter(None, (left, right)):
            product = side.times_tensor_scale(product)
        return self.scaled(product, terms)
