"""Integer arithmetic, promotion and rounding."""

import torch
import torch.nn.functional as F
from harness import Case, case

NAN, INF = float("nan"), float("inf")


@case
def integer_division_rounds_as_python():
    def model(a, b):
        results = []
        for kind in (torch.int8, torch.int32, torch.int64, torch.float32):
            x, y = a.to(kind), b.to(kind)
            truncated = torch.div(x, y, rounding_mode="trunc")
            results += [x // y, x % y, x.fmod(y), truncated, x / y, x // 4, x % -4, 7 // y, -7 % y]
        return results

    return Case(model, [torch.arange(-13, 14)[:, None], torch.tensor([-5, -4, -1, 1, 2, 4, 7])])


@case
def integer_division_by_zero_fails():
    numbers, zero = torch.tensor([7, -7, 1]), torch.tensor([3, 0, 1])
    return Case(
        lambda a, b, c, d: (a // b, a % c, a.fmod(d), a / zero),
        [numbers] * 4,
        rejected=[
            ([numbers, zero, numbers, numbers], r"division by zero.*floor_divide"),
            ([numbers, numbers, zero, numbers], r"division by zero.*remainder"),
            ([numbers, numbers, numbers, zero], r"division by zero.*fmod"),
        ],
    )


@case
def integer_overflow_wraps():
    def model(x, y):
        arithmetic = (
            x + y,
            x - y,
            x * y,
            -x,
            x.abs(),
            x**3,
            x + 100,
            x + 1 > x,
            x.sum(),
            x.cumsum(0),
        )
        return *arithmetic, x << (y & 15), x >> (y & 15), x.long() * 2**57, x.to(torch.uint8)

    extremes = torch.tensor([-128, 127, -1, 0, 100, -100, 9], dtype=torch.int8)
    return Case(model, [extremes, extremes.flip(0)])


@case
def integer_unsigned_and_bool_widen_without_sign():
    def model(u, b, s):
        casts = [t.to(kind) for t in (u, b) for kind in (torch.int16, torch.int64, torch.bfloat16)]
        unsigned = (
            u // 7,
            u % 7,
            u >> 1,
            u > 127,
            u + s,
            u.maximum(s),
            u.sum(),
            *u.sort(),
            u.argmax(),
        )
        return casts, unsigned, (b + b, b * b, b + 1, b * s, b.sum(), b.cumsum(0), b > ~b, b.max())

    values = torch.randperm(256)[:37].to(torch.uint8)
    return Case(model, [values, values > 99, values.to(torch.int8)])


@case
def dtypes_promote_by_category():
    def model(flag, byte, whole, half, brain, single, long0, double0):
        tensors = (byte + whole, whole * half, half + brain, half * single, flag + byte)
        zero_d = (byte + long0, half * double0, whole * double0, flag + long0, long0 + double0)
        numbers = (byte + 3, whole * 0.5, half * 2.5, flag * 2, flag + True, whole**0.5, 2**byte)
        choices = (torch.where(flag, whole, 0.5), torch.where(flag, 1, 2), whole.clamp(0.5, 2))
        floats = (whole.sqrt(), flag.exp(), whole / byte.add(1), torch.cat([whole, half]))
        return (
            tensors,
            zero_d,
            numbers,
            choices,
            floats,
            (whole == 2.5, whole.masked_fill(flag, 1.9)),
        )

    kinds = (torch.bool, torch.uint8, torch.int32, torch.half, torch.bfloat16, torch.float)
    vectors = [torch.arange(5).to(kind) for kind in kinds]
    return Case(model, [*vectors, torch.tensor(3), torch.tensor(1.25, dtype=torch.double)])


@case
def dtypes_round_and_overflow_in_casts():
    narrow = (torch.half, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    ties = [1 + odd * 2.0**-bits for bits in (3, 4, 8, 11) for odd in (1, 3)]
    limits = [448, 464, 465, 57344, 61440, 65504, 65519, 65520, 3.39e38, 3.4e38, INF, NAN]
    tiny = [0, 2.0**-9, 2.0**-10, 3 * 2.0**-10, 2.0**-17, 2.0**-24, 2.0**-25, 1e-39]
    values = torch.tensor([*ties, *limits, *tiny])

    def model(x, halves, whole):
        down = [x.to(kind) for kind in narrow]
        from_integers = [whole.to(kind) for kind in (torch.half, torch.bfloat16, torch.float)]
        up = [t.float() for t in halves]
        return down, up, from_integers, x.double().half(), x.clamp(-99, 99).nan_to_num().char()

    every_byte = [torch.arange(256, dtype=torch.uint8).view(kind) for kind in narrow[2:]]
    given = [values.half(), values.bfloat16(), *every_byte]
    whole = torch.tensor([257, 2049, -70000, 2**24 + 1, 2**40 + 1])
    return Case(model, [torch.cat([values, -values]), given, whole], exact=True)


@case
def dtypes_narrow_ops_round_once():
    def model(*xs):
        return [
            (x * 0.1, x / 3.3, x + 0.1, 0.7 - x, x * x + x, F.hardswish(x), F.leaky_relu(x, 0.3))
            for x in xs
        ]

    values = torch.randn(300) * 4
    return Case(model, [values.half(), values.bfloat16()], exact=True)


@case
def dtypes_narrow_products_round_after_their_bias():
    """The sums need more than bf16's 8 bits, and the bias cancels the leading ones."""

    def model(x, weight, bias):
        return (
            F.linear(x, weight, bias),
            torch.addmm(bias, x, weight.t(), beta=2, alpha=2),
            torch.baddbmm(bias, x[None], weight.t()[None]),
        )

    inputs = [torch.randint(14, 19, (5, 8)), torch.randint(14, 19, (9, 8)), torch.full([9], -2048)]
    return Case(model, [x.bfloat16() for x in inputs], exact=True)


@case
def dtypes_whole_powers_in_f64_are_exact():
    """One unit too little would be a whole number too little after a cast."""

    def model(bases, exponents, halves):
        return bases**exponents, (bases * bases) ** halves, 2 ** (exponents * 130 - 1070)

    bases, exponents = torch.arange(-10.0, 11).double()[:, None], torch.arange(16.0).double()
    return Case(model, [bases, exponents, exponents / 2], exact=True)


@case
def dtypes_narrow_sums_accumulate_wide():
    def model(x):
        return x.sum(), x.mean(), x.cumsum(0), x @ x, x.var(), F.avg_pool2d(x.view(1, 30, 100), 30)

    return Case(model, [torch.rand(3000).add(0.5).bfloat16()])
