"""Pooling, convolutions and resizing."""

import torch
import torch.nn.functional as F
from harness import Case, case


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
