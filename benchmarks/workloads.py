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
}
IMAGE_MODELS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
MODELS = TEXT_MODELS | IMAGE_MODELS

_IMAGE_SHAPE = (3, 224, 224)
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
        is_text = self.model in TEXT_MODELS
        return (self.batch, self.sequence) if is_text else (self.batch, *_IMAGE_SHAPE)

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape))

    def inputs(self) -> Arrays:
        random = np.random.default_rng(0)
        if self.model in IMAGE_MODELS:
            return {"pixel_values": random.standard_normal(self.shape, np.float32)}
        return {
            "input_ids": random.integers(*_TOKEN_IDS, self.shape),
            "attention_mask": np.ones(self.shape, np.int64),
        }
