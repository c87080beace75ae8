"""NaN, wherever it sits."""

import torch
import torch.nn.functional as F
from harness import Case, case

NAN, INF = float("nan"), float("inf")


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
