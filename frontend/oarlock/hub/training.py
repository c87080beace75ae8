"""What a transformers model takes and returns in training."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from oarlock.hub.inputs import Dimension, Input, decoder_text
from oarlock_dialects.errors import CompileError

_ONE_CLASS_FOR_EACH_SAMPLE = (
    "ForSequenceClassification",
    "ForImageClassification",
    "ForVideoClassification",
    "ForAudioClassification",
    "ForMultipleChoice",
    "ForNextSentencePrediction",
)
_ONE_FOR_EACH_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification")


def with_labels(model: Any, inputs: Mapping[str, Input]) -> dict[str, Input]:
    """The inputs from which the model computes its loss."""
    name, parameters = type(model).__name__, inspect.signature(model.forward).parameters
    batch = next(iter(inputs.values())).shape[0]
    if "start_positions" in parameters:
        positions = Input((batch,), torch.int64)
        return {**inputs, "start_positions": positions, "end_positions": positions}
    if "labels" not in parameters:
        raise CompileError(
            f"{name} takes no labels, and computes no loss to train on.\n"
            "Load it with a head, such as AutoModelForSequenceClassification, and compile that."
        )
    if name.endswith(_ONE_CLASS_FOR_EACH_SAMPLE):
        return {**inputs, "labels": _class_labels(model, Input((batch,), torch.int64))}
    if "decoder_input_ids" in inputs:
        # The model shifts the labels to feed its decoder, which PyTorch exports for 3 or more.
        _, length = decoder_text(model.config)["decoder_input_ids"].shape
        assert isinstance(length, Dimension)
        labels = Input((batch, dataclasses.replace(length, minimum=3)), torch.int64)
        encoder = {key: spec for key, spec in inputs.items() if not key.startswith("decoder_")}
        return {**encoder, "labels": labels}
    if name.endswith(_ONE_FOR_EACH_TOKEN) and "input_ids" in inputs:
        return {**inputs, "labels": inputs["input_ids"]}
    raise CompileError(
        f"cannot work out the shape of the labels of {name}.\n"
        "Give examples: oarlock.compile(model, kwargs={...}, dynamic_shapes={...})."
    )


def _class_labels(model: Any, indices: Input) -> Input:
    """transformers infers the kind of problem from the labels, unless the configuration has it."""
    count, problem = model.config.num_labels, getattr(model.config, "problem_type", None)
    if not type(model).__name__.endswith("Classification"):
        return indices
    if count == 1:
        return Input(indices.shape)
    is_dense = problem in ("regression", "multi_label_classification")
    return Input((*indices.shape, count)) if is_dense else indices


class _Never:
    def __gt__(self, _: object) -> bool:
        return False

    def __le__(self, _: object) -> bool:
        return True


@contextlib.contextmanager
def ready_to_train(module: torch.nn.Module) -> Iterator[None]:
    """Turns off what cannot be exported, and does not bear on the loss."""
    with contextlib.ExitStack() as undo:

        def replace(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for name, part in module.named_modules():
            config = vars(part).get("config")
            if getattr(config, "use_cache", False):
                replace(config, "use_cache", False)
            if getattr(part, "gradient_checkpointing", False):
                replace(part, "gradient_checkpointing", False)
            # Even at a rate of 0, a layer is skipped by branching on a random tensor.
            rate = vars(part).get("layerdrop")
            if rate == 0:
                replace(part, "layerdrop", _Never())
            elif rate and part.training:
                raise CompileError(
                    f"{name or 'the model'} skips layers at random, which cannot be exported; "
                    "set its layerdrop to 0"
                )
        yield
