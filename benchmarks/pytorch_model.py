"""A workload's PyTorch model, in the form that the peers' exporters take."""

from __future__ import annotations

import torch
import transformers
from workloads import MODELS, Workload


class Reference(torch.nn.Module):
    """Takes the inputs by position, and returns every output that Oarlock's artifact does."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model = _load(workload.model)
        inputs = workload.inputs()
        self.input_names = list(inputs)
        self.example = tuple(map(torch.from_numpy, inputs.values()))
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.model(**dict(zip(self.input_names, inputs, strict=True))).values())


def _load(name: str) -> torch.nn.Module:
    if name == "mobilenetv2":
        return _untrained_mobilenet()
    if name == "whisper-encoder":
        whole = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
        encoder: torch.nn.Module = whole.encoder
        return encoder
    config = transformers.AutoConfig.from_pretrained(MODELS[name])
    config.use_cache = False
    model: torch.nn.Module = getattr(transformers, config.architectures[0]).from_pretrained(
        MODELS[name], config=config, dtype=torch.float32
    )
    return model


def _untrained_mobilenet() -> torch.nn.Module:
    """With the statistics of one batch, since its values would otherwise fade to subnormals."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1001)
    model = transformers.MobileNetV2ForImageClassification(config).train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.from_numpy(Workload("mobilenetv2", batch=4).inputs()["pixel_values"]))
    return model
