"""Writes through views, and inputs with any strides."""

import torch
import torch.nn.functional as F
from harness import Case, case
from torch import nn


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
def aliasing_norms_update_their_statistics():
    class Norms(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.InstanceNorm1d(3, track_running_stats=True)

        def forward(self, x, mean, variance):
            return self.norm(x), self.norm.running_var + 0, F.instance_norm(x, mean, variance)

    inputs = [torch.randn(2, 3, 5), torch.randn(3), torch.rand(3)]
    return Case(Norms(), inputs, more=[inputs])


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
