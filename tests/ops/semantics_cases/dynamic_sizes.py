"""Every size of a range."""

import torch
import torch.nn.functional as F
from harness import Case, case
from torch.export import Dim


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
