"""Ops that few models use, on the values that PyTorch's own samples leave out."""

import torch
import torch.nn.functional as F
from harness import Case, case
from torch.export import Dim

NAN, INF = float("nan"), float("inf")
aten = torch.ops.aten


@case
def gamma_functions_and_erfinv():
    def model(x, share):
        return x.lgamma(), x.digamma(), x.angle(), share.erfinv(), share.float().erfinv()

    x = torch.tensor([0, 1e-30, 0.01, 0.5, 1, 1.3, 2, 3, 9.99, 10, 10.25, 171.5, 1e30, INF, NAN])
    share = torch.tensor([0, 1e-20, 0.009, 0.011, 0.5, 0.9, 0.999, 1, 1.1, NAN]).double()
    return Case(model, [torch.cat([x, -x]).double(), torch.cat([share, -share])])


@case
def statistics_of_order():
    def model(x, shares, whole):
        return (
            x.nanmedian(1)[0],
            x.quantile(shares, 1, keepdim=True),
            x.nanquantile(shares, 1, interpolation="nearest"),
            x.nanquantile(0.3),
            whole.mode(1)[0],
            whole.float().histc(4),
        )

    x, whole = torch.randn(4, 6), torch.randint(4, (3, 9))
    x[1, 2] = x[2, :3] = x[3] = NAN
    return Case(
        model,
        [x, torch.tensor([0, 0.45, 1]), whole],
        more=[[x, torch.rand(3), torch.full((3, 9), 2)]],
        rejected=[([x, torch.tensor([0, 1.01, 1]), whole], "quantile")],
    )


@case
def running_log_sums():
    x = torch.tensor([[-INF, -INF, -300, -299, 0], [1, NAN, 2, 3, 4], [500, INF, INF, 1, -INF]])
    return Case(
        lambda x: x.logcumsumexp(1), [x], [{1: Dim("n", max=9)}], [[x[:, :1]], [torch.randn(3, 9)]]
    )


@case
def flat_writes_and_first_nonzeros():
    def model(x, places, table):
        return (
            x.put(places, x[0], accumulate=True),
            [x.relu().nonzero_static(size=size, fill_value=-7) for size in (2, 14)],
            F.embedding(places.abs(), table, max_norm=1.5),
            (x[0, 0] > 0).item() * x,
        )

    x, table = torch.randn(4, 3), torch.randn(13, 4)
    return Case(
        model,
        [x, torch.tensor([5, -1, 5]), table],
        rejected=[([x, torch.tensor([5, 12, 5]), table], "put")],
    )


@case
def sampled_volumes():
    def model(volume, grid):
        return [
            F.grid_sample(volume, grid, mode, padding, corners)
            for mode, padding, corners in (
                ("bilinear", "zeros", False),
                ("bilinear", "reflection", True),
                ("nearest", "border", False),
            )
        ]

    return Case(model, [torch.randn(2, 2, 1, 3, 4), torch.randn(2, 2, 2, 3, 3) * 2], tolerance=1e-5)


@case
def gradients_of_windows():
    def model(image, weight, small, volume, cube):
        geometry = ([2, 3], [1, 0], [2, 1])
        every = [True] * 3
        return (
            aten.convolution_backward(small, image, weight, [4], *geometry, False, [0], 2, every),
            aten.convolution_backward(image, small, weight, [4], *geometry, True, [1, 2], 2, every),
            aten.avg_pool2d_backward(small, image, [4, 5], [2, 4], [0, 1], True, False, None),
            aten._adaptive_avg_pool2d_backward(image, small),
            aten.avg_pool3d_backward(cube, volume, [2], [1], [0], False, True, 3),
            aten._adaptive_avg_pool3d_backward(cube.repeat(1, 1, 1, 2), volume),
        )

    shapes = [(2, 4, 8, 7), (4, 2, 3, 2), (2, 4, 3, 2), (1, 3, 3, 3), (1, 2, 2, 2)]
    return Case(model, [torch.randn(shape) for shape in shapes], tolerance=1e-5)
