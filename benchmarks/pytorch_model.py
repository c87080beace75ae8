"""A workload's PyTorch model, in the form that the peers' exporters take."""

from __future__ import annotations

import torch
import transformers
from workloads import Workload


class Reference(torch.nn.Module):
    """Takes the inputs by position, and returns every output that Oarlock's artifact does."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        config = transformers.AutoConfig.from_pretrained(workload.hub_id)
        config.use_cache = False
        model_class = getattr(transformers, config.architectures[0])
        self.model = model_class.from_pretrained(
            workload.hub_id, config=config, dtype=torch.float32
        )
        inputs = workload.inputs()
        self.input_names = list(inputs)
        self.example = tuple(map(torch.from_numpy, inputs.values()))
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.model(**dict(zip(self.input_names, inputs, strict=True))).values())
