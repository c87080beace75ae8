"""What a pass must not simplify away."""

import torch
import torch.nn.functional as F
from harness import Case, case
from torch import nn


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
