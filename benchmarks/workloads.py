"""The models that are measured, and their inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

TEXT_MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "distilbert": "distilbert/distilbert-base-uncased",
}
IMAGE_MODELS = {
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "resnet18": "microsoft/resnet-18",
    "dinov2": "facebook/dinov2-small",
}
MODELS = TEXT_MODELS | IMAGE_MODELS
# These are no whole model of the Hub, so Oarlock takes them as PyTorch modules.
MODULES = ("mobilenetv2", "whisper-encoder")
HEADLINE_MODELS = ("minilm", "bert", "gpt2", "smollm2", "resnet50", "vit")

_IMAGE_SHAPE = (3, 224, 224)
# Thirty seconds of sound.
_SPECTROGRAM_SHAPE = (80, 3000)
# Ordinary tokens in each of the vocabularies.
_TOKEN_IDS = (1000, 30000)


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int = 1
    sequence: int = 128

    @property
    def hub_id(self) -> str:
        return MODELS[self.model]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.takes_text:
            return (self.batch, self.sequence)
        return (self.batch, *(_SPECTROGRAM_SHAPE if self._takes_sound else _IMAGE_SHAPE))

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def takes_text(self) -> bool:
        return self.model in TEXT_MODELS

    @property
    def _takes_sound(self) -> bool:
        return self.model == "whisper-encoder"

    def inputs(self) -> Arrays:
        random = np.random.default_rng(0)
        if not self.takes_text:
            name = "input_features" if self._takes_sound else "pixel_values"
            return {name: random.standard_normal(self.shape, np.float32)}
        return {
            "input_ids": random.integers(*_TOKEN_IDS, self.shape),
            "attention_mask": np.ones(self.shape, np.int64),
        }
