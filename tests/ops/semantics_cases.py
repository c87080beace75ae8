"""The kinds of fault that compilers are known for. Each name starts with its kind."""

import torch
import torch.nn.functional as F
from harness import Case, case
from torch import nn
from torch.export import Dim

NAN, INF = float("nan"), float("inf")


@case
def empty_contractions_are_zero():
    def model(left, right, bias, queries, keys):
        return (
            left @ right,
            F.linear(left, right.t(), bias),
            torch.baddbmm(bias, left[None], right[None], beta=2),
            right.t() @ right,
            right @ bias,
            left[0] @ right[:, 0],
            torch.einsum("ij,jk->ki", left, right),
            F.scaled_dot_product_attention(queries, keys, keys),
        )

    shapes = [(3, 0), (0, 5), (5,), (1, 2, 3, 4), (1, 2, 0, 4)]
    return Case(model, [torch.randn(shape) for shape in shapes])


@case
def empty_reductions_give_identities():
    def model(x):
        over_nothing = (x.sum(1), x.prod(1), x.mean(1), x.var(1), x.any(1), x.all(1), x.norm(dim=1))
        of_nothing = (x.amax(0), x.argmin(2), x.cumsum(1), x.softmax(1), x.log_softmax(1))
        return *over_nothing, *of_nothing, x.mean(), x.logsumexp(1), *x.sort(1)

    return Case(model, [torch.randn(2, 0, 3)])


@case
def empty_pieces_and_indices():
    def model(x, nothing, ids):
        return (
            torch.cat([nothing, x, x[4:], torch.zeros(0)]),
            F.pad(nothing, (1, 1, 2, 0), value=7),
            x[ids],
            F.embedding(ids, x),
            x.index_add(0, ids, nothing),
            x[3:1].exp().reshape(3, 0),
            nothing.flip(0).roll(1, 0).repeat(2, 2),
            F.conv1d(nothing[:, None], x[:2, None, :2]),
        )

    return Case(model, [torch.randn(4, 3), torch.randn(0, 3), torch.zeros(0, dtype=torch.long)])


@case
def zero_dimensional_accepts_axes():
    def along(x, first, axis):
        return (
            *(f(x, axis) for f in (torch.sum, torch.prod, torch.amin, torch.argmax, torch.any)),
            *(
                f(x, axis)
                for f in (torch.cumprod, torch.log_softmax, torch.logsumexp, torch.squeeze)
            ),
            *x.min(axis, keepdim=True),
            *x.cummax(axis),
            *x.sort(axis),
            *x.topk(1, axis),
            x.transpose(axis, 0).flip(axis),
            x.gather(axis, first),
            x.scatter_add(axis, first, x),
            x.index_select(axis, first),
        )

    return Case(
        lambda x, first: (
            along(x, first, 0),
            along(x, first, -1),
            x.flatten(),
            x.var(correction=0),
        ),
        [torch.tensor(1.5), torch.tensor(0)],
    )


def _nan_at_each_position(count):
    """Row `i` has its NaN in column `i`, so every vector lane and the tail get one."""
    return torch.randn(count, count).fill_diagonal_(NAN)


@case
def nan_survives_elementwise():
    def model(x, y):
        pairs = (torch.maximum, torch.minimum, torch.fmax, torch.fmin, torch.clamp_min)
        singles = (F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.hardswish, F.elu, F.softplus)
        return (
            [f(*operands) for f in pairs for operands in ((x, y), (y, x))],
            [f(x) for f in (*singles, F.gelu, F.silu, torch.sigmoid, torch.tanh, torch.sign)],
            (x.clamp(-1, 1), y.clamp(x, x + 1), y.clamp(max=NAN), x.nan_to_num(3.0)),
            (x == x, x != x, x < y, x >= y, x.bool(), x * 0, x - x),
        )

    return Case(model, [_nan_at_each_position(21), torch.randn(21, 21)])


@case
def nan_survives_reductions():
    def model(x):
        image = x[None, None]
        return (
            (x.amax(0), x.amin(1), x.max(), x.softmax(1), x.norm(INF, 1)),
            (*x.max(1), *x.min(0), *x.cummax(1), *x.cummin(0), *x.median(1), *x.sort(1)),
            F.max_pool2d(image, 3, 2, 1, return_indices=True),
            F.adaptive_max_pool2d(image, (4, 5), return_indices=True),
            F.max_pool1d(x, 2),
        )

    return Case(model, [_nan_at_each_position(35)])


@case
def nan_and_ties_choose_the_first():
    x = torch.randint(0, 3, (6, 70)).float()
    x[0, [40, 9, 69]] = NAN
    x[1], x[2], x[3, 50:] = -INF, INF, NAN
    x[4] = torch.tensor([0.0, -0.0]).repeat(35)

    def model(x, whole):
        found = [(t.argmax(1), t.argmin(1), t.argmax(0), t.argmin()) for t in (x, whole, x.half())]
        return found, x.argsort(dim=1, stable=True), x.argsort(dim=1, descending=True, stable=True)

    return Case(model, [x, torch.randint(-2, 2, (5, 40), dtype=torch.int8)])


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
def dtypes_narrow_sums_accumulate_wide():
    def model(x):
        return x.sum(), x.mean(), x.cumsum(0), x @ x, x.var(), F.avg_pool2d(x.view(1, 30, 100), 30)

    return Case(model, [torch.rand(3000).add(0.5).bfloat16()])


@case
def reductions_over_any_axes():
    def model(x):
        results = []
        for axes, keep in (((0,), False), ((-1,), True), ((2, 0), False), ((1, 3), True)):
            kinds = (torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp)
            results += [f(x, axes, keepdim=keep) for f in (*kinds, torch.var, torch.std)]
            results += [(x > 1).any(axes, keep), (x > -1).all(axes, keep), x.norm(3, axes, keep)]
        return results

    return Case(model, [torch.randn(3, 4, 2, 19)])


@case
def reductions_of_every_kind():
    def model(x, whole):
        spread = (x.var(unbiased=False), *torch.var_mean(x, 1, correction=2), *torch.std_mean(x))
        norms = [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, -INF, 0.5)]
        products = (x.prod(1), x[0].prod(), whole.prod(0, True), x.sum(0, dtype=torch.double))
        truth = (whole.any(), whole.byte().all(1), whole.any(dim=()), whole.count_nonzero(0))
        return spread, norms, products, truth, (*x.aminmax(dim=0), x.nansum(), x.median(), x.min())

    return Case(model, [torch.randn(5, 7), torch.randint(-3, 4, (4, 6), dtype=torch.int32)])


@case
def reductions_that_run_or_rank():
    def model(x, whole):
        running = [
            (t.cumsum(a), t.cumprod(a), *t.cummax(a), *t.cummin(a)) for t, a in ((x, 1), (whole, 0))
        ]
        ranked = (
            *x.topk(3, 1),
            *x.topk(2, 0, largest=False),
            *x.kthvalue(2, -1),
            *x.median(1, True),
        )
        return running, ranked, tuple(whole.sort(dim=1, descending=True, stable=True))

    return Case(model, [torch.randn(3, 8, 5), torch.randint(-2, 3, (6, 9), dtype=torch.int16)])


@case
def reductions_variance_of_large_values():
    x = torch.randint(-8, 9, (4, 64)) + 30000.0
    return Case(
        lambda x: (x.var(1), F.layer_norm(x, [64]), x.logsumexp(1), x.softmax(1)),
        [x],
        tolerance=1e-3,
    )


@case
def indices_out_of_range_fail():
    names = ["embedding", "index", "index_select", "gather", "scatter", "index_put", "one_hot"]

    def model(x, *ids):
        return (
            F.embedding(ids[0], x),
            x[ids[1]],
            x.index_select(0, ids[2]),
            x.gather(0, ids[3][:, None]),
            x.scatter(0, ids[4][:, None], 1.0),
            x.index_put((ids[5],), torch.tensor(2.0)),
            F.one_hot(ids[6], 5),
        )

    def call(position=None, bad=0):
        ids = [torch.tensor([4, bad if i == position else 2, 0]) for i in range(len(names))]
        return [torch.arange(15.0).view(5, 3), *ids]

    rejected = [
        (call(position, bad), rf"out of range.*aten\.{name}\b")
        for position, name in enumerate(names)
        for bad in (5, 2**32, -6 if name in ("index", "index_put") else -1)
    ]
    return Case(model, call(), more=[call(1, -5), call(5, -2)], rejected=rejected)


@case
def indices_fail_when_nothing_else_would_notice():
    """The lookup feeds only a reduction, and its indices are 32 bits wide."""
    table, good = torch.randn(4, 40), torch.tensor([[3, 0]], dtype=torch.int32)
    return Case(
        lambda table, ids: F.embedding(ids, table).sum(),
        [table, good],
        rejected=[([table, good + 1], "out of range"), ([table, good - 1], "out of range")],
        tolerance=1e-5,
    )


@case
def rewrites_keep_a_narrowing_round_trip():
    def model(x, whole):
        floats = [
            x.to(kind).float() for kind in (torch.half, torch.bfloat16, torch.int32, torch.bool)
        ]
        integers = [whole.to(kind).long() for kind in (torch.int8, torch.uint8, torch.float)]
        return (
            floats,
            integers,
            x.half().bfloat16().half(),
            (x + 2.0**24) - 2.0**24,
            x * 1e38 / 1e38,
        )

    x = torch.tensor([0.1, 1027.3, -66000.0, 5.5])
    return Case(model, [x, torch.tensor([300, -1, 2**24 + 1])], exact=True)


@case
def rewrites_keep_explicit_padding():
    def model(x, weight):
        zeros, ones = F.pad(x, (2, 1, 0, 1)), F.pad(x, (1, 1, 1, 1), value=1.0)
        return (
            F.max_pool2d(zeros, 3, 2, 1),
            F.avg_pool2d(zeros, 3, 1, 1, count_include_pad=False),
            F.conv2d(zeros, weight, padding=1),
            F.conv2d(ones, weight, padding=1),
            F.conv2d(zeros + 1, weight),
            zeros.exp(),
        )

    return Case(model, [-1 - torch.rand(2, 3, 6, 5), torch.randn(4, 3, 3, 3)], tolerance=1e-5)


def _trained(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


@case
def rewrites_leave_a_shared_weight_alone():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.twin = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3)
            self.twin.weight = self.conv.weight
            self.norms = nn.ModuleList(_trained(nn.BatchNorm2d(4)) for _ in range(2))

        def forward(self, x):
            both = self.conv(x)
            return self.norms[0](both), both, self.norms[1](self.twin(x)), self.conv.weight

    return Case(Shared().eval(), [torch.randn(2, 3, 5, 5)], tolerance=1e-5)


@case
def aliasing_writes_through_views():
    def model(x):
        y = x * 2
        row, before = y[1], y.clone()
        y[:, ::2] += 1
        y.t()[3].zero_()
        y.view(-1)[7:9] = 5
        y.diagonal().neg_()
        y.chunk(2, 1)[1].mul_(3)
        y[y > 4] = -1
        return y, row + 0, before

    return Case(model, [torch.randn(4, 6)])


@case
def aliasing_is_seen_by_earlier_views():
    def model(x):
        first, second, third = x + 1, x + 2, x + 3
        views = first.t(), F.dropout(second, training=False)[0], torch.einsum("ij->ji", third)
        for base in (first, second, third):
            base.relu_()
        return [view * 1 for view in views]

    return Case(model, [torch.randn(3, 4) * 3])


@case
def aliasing_overwrites_inputs_with_their_permutations():
    def model(square, vector, rolled, order, untouched):
        old = square + 0
        square.copy_(square.t().clone())
        vector[order] = vector.clone()
        rolled.copy_(rolled.roll(1).flip(0))
        return old, square, untouched, vector[1:]

    inputs = [torch.randn(33, 33), torch.randn(50), torch.randn(70), torch.randperm(50)]
    return Case(model, [*inputs, torch.randn(2)])


@case
def aliasing_buffers_last_from_call_to_call():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("left", torch.randn(40))
            self.register_buffer("right", torch.randn(40))
            self.register_buffer("calls", torch.tensor(0), persistent=False)
            self.norm = nn.BatchNorm1d(40)

        def forward(self, x):
            old = self.left.clone()
            self.left.copy_(self.right + x[0])
            self.right.copy_(old)
            self.calls += 1
            return old * self.calls, self.norm(x), self.norm.running_var.clone()

    return Case(Stateful(), [torch.randn(6, 40)], more=[[torch.randn(6, 40)]] * 2, tolerance=1e-5)


@case
def aliasing_in_place_on_fresh_values():
    def model(x, whole):
        y = (x + 1).relu_().mul_(x).add_(whole, alpha=2).clamp_(-1, 3).masked_fill_(x > 1, 0)
        narrow = x.half()
        narrow += x
        flags = x > 0
        flags &= whole > 0
        return y.unsqueeze_(0), narrow, flags, torch.empty(3, 4).copy_(whole[0]).lerp_(x, 0.25)

    return Case(model, [torch.randn(3, 4), torch.randint(-2, 3, (3, 4))])


def _layouts(x):
    """The same values with other strides."""
    spaced = torch.zeros(*x.shape[:-1], 2 * x.shape[-1] + 1)[..., 1::2].copy_(x)
    reversed_axes = x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    return [x.contiguous(memory_format=torch.channels_last), x, reversed_axes, spaced]


@case
def layout_does_not_change_results():
    def model(x, weight):
        pooled, offsets = F.max_pool2d(x, 2, return_indices=True)
        flat = (x.argmax(), x.transpose(1, 3).argmin(), x.flatten().cumsum(0), x.reshape(6, -1))
        return F.conv2d(x, weight), pooled, offsets, x @ x.mT, flat, x.take(torch.tensor([7, 50]))

    x, weight = torch.randint(-9, 9, (2, 3, 4, 5)).float(), torch.randn(2, 3, 2, 2)
    first, *others = ([layout, weight] for layout in _layouts(x))
    return Case(model, first, more=[*others, [x[:1].expand_as(x), weight]], tolerance=1e-5)


@case
def layout_of_written_inputs_is_kept():
    first, *others = ([layout] for layout in _layouts(torch.randn(2, 3, 4, 5)))
    return Case(lambda x: x.add_(x.flip(1)).sum(0), first, more=others)


@case
def windows_of_pooling():
    def model(x):
        results = []
        for size, stride, padding in ((3, 2, 1), ((2, 3), (3, 2), (1, 0)), (2, 2, 1)):
            for ceil in (False, True):
                results += F.max_pool2d(x, size, stride, padding, 1, ceil, return_indices=True)
                results += [F.avg_pool2d(x, size, stride, padding, ceil, n) for n in (True, False)]
        return (
            results,
            F.max_pool2d(x, 2, 3, 1, dilation=(3, 2), ceil_mode=True),
            F.avg_pool2d(x[0], 3, ceil_mode=True, divisor_override=2),
            F.avg_pool1d(x[0], 4, 3, 2, True),
            F.max_pool3d(x, (2, 3, 2), ceil_mode=True, return_indices=True),
            F.avg_pool3d(x, 2, 1, 1, count_include_pad=False),
        )

    return Case(model, [torch.randn(2, 3, 7, 8)])


@case
def windows_of_adaptive_pooling():
    def model(x):
        averages = [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (4, 3), (9, None))]
        maxima = [
            F.adaptive_max_pool2d(x, size, return_indices=True) for size in (1, (4, 5), (7, 11))
        ]
        return averages, maxima, F.adaptive_avg_pool1d(x[0], 4), F.adaptive_avg_pool3d(x, 2)

    return Case(model, [torch.randn(2, 3, 6, 10)])


@case
def windows_of_convolutions():
    def model(x, dense, grouped, depthwise, bias):
        return (
            F.conv2d(x, dense, bias, stride=(2, 3), padding=(3, 0), dilation=(2, 1)),
            F.conv2d(x, dense, padding="same"),
            F.conv2d(x, dense, padding="same", dilation=3),
            F.conv2d(x[0], grouped, bias, padding="valid", groups=2),
            F.conv2d(x, depthwise, stride=2, padding=1, groups=4),
            F.conv1d(x[:, :, 0], dense[:, :, 0], bias, padding="same"),
            F.conv3d(x[:, None], grouped[:, None], bias, stride=(1, 2, 1), padding=1),
        )

    shapes = [(2, 4, 9, 11), (6, 4, 2, 4), (6, 2, 3, 3), (8, 1, 3, 3), (6,)]
    return Case(model, [torch.randn(shape) for shape in shapes], tolerance=1e-5)


@case
def windows_of_transposed_convolutions():
    def model(x, weight, bias):
        return (
            F.conv_transpose2d(x, weight, stride=2),
            F.conv_transpose2d(x, weight, bias, (3, 2), (1, 2), output_padding=(2, 1), groups=2),
            F.conv_transpose2d(x[0], weight, padding=(3, 0), output_padding=1, dilation=2),
            F.conv_transpose1d(x[:, :, 0], weight[:, :, 0], stride=4, padding=3),
            F.conv_transpose3d(x[..., None], weight[..., None], stride=2, groups=4),
        )

    shapes = [(2, 4, 5, 6), (4, 3, 3, 2), (6,)]
    return Case(model, [torch.randn(shape) for shape in shapes], tolerance=1e-5)


@case
def windows_of_nearest_resizing():
    def model(x):
        settings = [{"scale_factor": f} for f in (2, 3, 0.6, (1.7, 2.1), 1.1)] + [{"size": (4, 19)}]
        modes = ("nearest", "nearest-exact")
        images = [F.interpolate(x, mode=mode, **how) for mode in modes for how in settings]
        images.append(F.interpolate(x, scale_factor=(1.1, 20)))
        return images, F.interpolate(x[0], scale_factor=2.1), F.interpolate(x[None], size=(2, 7, 5))

    return Case(model, [torch.randn(1, 3, 5, 7)], exact=True)


@case
def windows_of_smooth_resizing():
    def model(x):
        settings = [{"scale_factor": (1.7, 0.6)}, {"size": (1, 13)}, {"scale_factor": 1.1}]
        images = [
            F.interpolate(x, mode=mode, align_corners=corners, **how)
            for mode in ("bilinear", "bicubic")
            for corners in (False, True)
            for how in settings
        ]
        smooth = [F.interpolate(x, (2, 9), mode=m, antialias=True) for m in ("bilinear", "bicubic")]
        line = F.interpolate(x[0], scale_factor=2.5, mode="linear")
        return images, smooth, line, F.interpolate(x[None], (4, 3, 9), mode="trilinear")

    return Case(model, [torch.randn(1, 2, 5, 7)], tolerance=1e-5)


@case
def dynamic_sizes_from_one_to_the_maximum():
    def model(x, weight):
        batch, length, _ = x.shape
        scores = (x @ x.mT).tril().softmax(-1) @ x
        as_values = (x * length**-0.5, x.sum(1) / (batch * length), torch.full((2,), length))
        views = (x[:, -1], x[:, 1:], x[:, ::3], x.flip(1), x.reshape(-1, 2), x.repeat(1, 2, 1))
        joined = (F.pad(x, (0, 0, 2, 1)), x.roll(1, 1), x.cumsum(1), x.argmax(1), x.var((1, 2)))
        return scores, as_values, views, joined, F.linear(x, weight), length

    def call(batch, length):
        return [torch.randn(batch, length, 4), torch.randn(5, 4)]

    return Case(
        model,
        call(1, 1),
        [{0: Dim("batch", min=1, max=9), 1: Dim("length", min=1, max=40)}, None],
        more=[call(*sizes) for sizes in ((1, 2), (2, 1), (3, 17), (4, 4), (9, 40))],
        tolerance=1e-5,
    )


@case
def dynamic_sizes_of_images():
    def model(x, weight):
        features = F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1), 3, 2, 1)
        return (
            features,
            F.interpolate(features, scale_factor=2),
            F.interpolate(features, x.shape[2:], mode="bilinear"),
            F.interpolate(x, scale_factor=1.5, mode="bicubic"),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.conv_transpose2d(x, weight, stride=2, padding=1),
            F.group_norm(F.pad(x, (1, 2, 2, 0), "reflect"), 1),
        )

    def call(height, width):
        return [torch.randn(1, 2, height, width), torch.randn(2, 2, 3, 3)]

    return Case(
        model,
        call(16, 20),
        [{2: Dim("height", min=9, max=64), 3: Dim("width", min=9, max=64)}, None],
        more=[call(9, 9), call(10, 33), call(64, 11)],
        tolerance=2e-5,
    )


@case
def dynamic_sizes_derived_from_others():
    def call(n):
        return [torch.randn(2 * n + 1), torch.randn(n + 2, 3)]

    n = Dim("n", min=1, max=30)
    return Case(
        lambda odd, more: (odd[1:].view(-1, 2).sum(1, keepdim=True) + more[2:], odd[::2]),
        call(1),
        [{0: 2 * n + 1}, {0: n + 2}],
        more=[call(2), call(30)],
    )


@case
def dynamic_sizes_without_bounds_include_zero():
    def call(rows):
        return [torch.randn(rows, 3), torch.randn(3, 3)]

    return Case(
        lambda x, square: (x.relu() @ square, x.sum(0), torch.cat([square, x]), x.softmax(0)),
        call(4),
        [{0: Dim("rows")}, None],
        more=[call(0), call(1), call(1000)],
        tolerance=1e-4,
    )


@case
def dynamic_sizes_in_decompositions():
    def model(x):
        return F.pixel_shuffle(x, 2), torch.logaddexp(x, x[:, :1]), F.unfold(x, 2), F.softshrink(x)

    more = [[torch.randn(batch, 4, 3, 2)] for batch in (1, 7)]
    return Case(model, [torch.randn(3, 4, 3, 2)], [{0: Dim("batch", min=1, max=8)}], more=more)
