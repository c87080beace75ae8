"""Layers that the compiler lays out anew, between convolutions and against PyTorch."""

import pytest
import torch
from compiled import assert_close, loaded
from torch import nn

import oarlock


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.last = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 4, 1)
        self.planar = nn.ConvTranspose2d(3, 32, 4, 2, 1)
        self.layers = nn.ModuleList(
            [
                nn.ConvTranspose2d(32, 32, (3, 2), 2, (1, 0), output_padding=1),
                nn.Upsample(scale_factor=1.5, mode="bilinear"),
                nn.Conv2d(32, 32, 5, 2, 2, groups=32),
                nn.MaxPool2d(3, 2, 1),
                # Windows that overhang the whole image.
                nn.AvgPool2d(1000, 1000, 2, ceil_mode=True),
                nn.MaxPool2d(500, 1000, 1, dilation=2, ceil_mode=True),
            ]
        )

    def forward(self, image):
        features = self.stem(image)
        return *(self.last(layer(features)) for layer in self.layers), self.planar(image)


@pytest.mark.parametrize("target", ["cpu", "simt"])
def test_layers_between_convolutions(target):
    torch.manual_seed(0)
    model, image = Layers().eval(), torch.randn(2, 3, 9, 6)
    artifact = oarlock.compile(model, (image,), target=target)
    for actual, expected in zip(loaded(artifact)(image), model(image), strict=True):
        assert_close(actual, expected.detach().numpy())
    assert artifact.summary()["arena_bytes"] < 1 << 20
