"""Works out a model's inputs from its signature, its configuration and its processor's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from oarlock_dialects.errors import CompileError

_MAX_BATCH = 4096
# For models whose positions are relative, and which so have no limit of their own.
_MAX_SEQUENCE = 65536
_EXAMPLE_SEQUENCE = 128
_IMAGE_SIZE = 224
_SAMPLING_RATE = 16000
_MAX_AUDIO_SECONDS = 3600
# These feed their decoder a shifted copy of the encoder's tokens.
_SELF_DECODING_HEADS = ("ForSequenceClassification", "ForQuestionAnswering")
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len")


@dataclass(frozen=True)
class Dimension:
    name: str
    maximum: int
    example: int
    minimum: int = 1


@dataclass(frozen=True)
class Input:
    shape: tuple[int | Dimension, ...]
    dtype: torch.dtype = torch.float32
    # An input that has a default may be left out.
    default: int | None = None


_BATCH = Dimension("batch", _MAX_BATCH, example=1)
_CHOICES = Dimension("choices", _MAX_BATCH, example=2)


def derive_inputs(model: Any, processor: Mapping[str, Any]) -> dict[str, Input]:
    """The inputs in the order of the model's signature. `processor` may be empty."""
    config = model.config
    parameters = inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else "input_ids"
    has_two_towers = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")

    inputs: dict[str, Input] = {}
    if has_two_towers:
        images = Dimension("images", _MAX_BATCH, example=1)
        inputs = _text(model) | _image(config, processor, images)
    elif main == "input_ids" and main in parameters:
        inputs = _text(model)
    elif "pixel_values" in parameters:
        inputs = _image(config, processor, _BATCH)
    elif "input_features" in parameters:
        inputs = _audio_features(model)
    elif "input_values" in parameters:
        inputs = _audio_values(config, processor)
    if not inputs.keys() & parameters.keys():
        raise _cannot_derive(model, f"its main input is {main}")
    if config.is_encoder_decoder and not type(model).__name__.endswith(_SELF_DECODING_HEADS):
        inputs |= decoder_text(config)

    for name, parameter in parameters.items():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and parameter.default is parameter.empty and name not in inputs:
            raise _cannot_derive(model, f"it requires {name}")
    return {name: inputs[name] for name in parameters if name in inputs}


def _cannot_derive(model: Any, reason: str) -> CompileError:
    return CompileError(
        f"cannot work out the inputs of {type(model).__name__}: {reason}.\n"
        "Give examples: oarlock.compile(model, kwargs={...}, dynamic_shapes={...})."
    )


def _text(model: Any) -> dict[str, Input]:
    config = model.config
    text = getattr(config, "text_config", None) or getattr(config, "encoder", None) or config
    limit = _first_size(text, _LENGTH_KEYS)
    maximum = limit - _reserved_positions(model) if limit else _MAX_SEQUENCE
    choices = (_CHOICES,) if type(model).__name__.endswith("ForMultipleChoice") else ()
    shape = (_BATCH, *choices, _sequence("sequence", maximum))
    inputs = {
        "input_ids": Input(shape, torch.int64),
        "attention_mask": Input(shape, torch.int64, default=1),
    }
    # A model with no table of types looks them up among its words, so that 0 is not "none".
    if hasattr(text, "type_vocab_size"):
        inputs["token_type_ids"] = Input(shape, torch.int64, default=0)
    return inputs


def decoder_text(config: Any) -> dict[str, Input]:
    decoder = getattr(config, "decoder", None) or config
    maximum = _first_size(decoder, ("max_target_positions", *_LENGTH_KEYS)) or _MAX_SEQUENCE
    shape = (_BATCH, _sequence("decoder_sequence", maximum))
    return {
        "decoder_input_ids": Input(shape, torch.int64),
        "decoder_attention_mask": Input(shape, torch.int64, default=1),
    }


def _sequence(name: str, maximum: int) -> Dimension:
    return Dimension(name, maximum, example=min(_EXAMPLE_SEQUENCE, maximum))


def _reserved_positions(model: Any) -> int:
    """A table of positions that has a row for padding numbers the tokens from the next row."""
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and isinstance(module, torch.nn.Embedding):
            return 0 if module.padding_idx is None else module.padding_idx + 1
    return 0


def _image(config: Any, processor: Mapping[str, Any], batch: Dimension) -> dict[str, Input]:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    # The processor comes first: a model may have been trained at another size than it is fed.
    crop = processor.get("crop_size") if processor.get("do_center_crop") else None
    size = crop or processor.get("size") or getattr(vision, "image_size", None) or _IMAGE_SIZE
    frames = _first_size(vision, ("num_frames",))
    channels = _first_size(vision, ("num_channels",)) or 3
    leading = (batch, frames) if frames else (batch,)
    return {"pixel_values": Input((*leading, channels, *_height_and_width(size)))}


def _height_and_width(size: Any) -> tuple[int, int]:
    match size:
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
        case {"shortest_edge": int(edge)} | {"longest_edge": int(edge)} | int(edge):
            return edge, edge
    raise CompileError(f"the image size {size!r} gives no height and width")


def _audio_features(model: Any) -> dict[str, Input]:
    config = getattr(model.config, "encoder", None) or model.config
    bins = _first_size(config, ("num_mel_bins",))
    positions = _first_size(config, ("max_source_positions",))
    if not (bins and positions):
        raise _cannot_derive(model, "its configuration gives no shape for input_features")
    # The encoder has a fixed number of positions, after its convolutions have shortened the frames.
    strides = (module.stride[0] for module in model.modules() if type(module) is torch.nn.Conv1d)
    return {"input_features": Input((_BATCH, bins, positions * math.prod(strides)))}


def _audio_values(config: Any, processor: Mapping[str, Any]) -> dict[str, Input]:
    config = getattr(config, "encoder", None) or config
    if bins := _first_size(config, ("num_mel_bins",)):
        return {"input_values": Input((_BATCH, config.max_length, bins))}

    rate = processor.get("sampling_rate", _SAMPLING_RATE)
    shortest = _samples_for_two_frames(config)
    samples = Dimension("samples", rate * _MAX_AUDIO_SECONDS, max(rate, shortest), shortest)
    inputs = {"input_values": Input((_BATCH, samples))}
    if processor.get("return_attention_mask", True):
        inputs["attention_mask"] = Input((_BATCH, samples), torch.int64, default=1)
    return inputs


def _samples_for_two_frames(config: Any) -> int:
    """torch.export refuses a range over which a size is sometimes 1."""
    layers = zip(
        getattr(config, "conv_kernel", ()), getattr(config, "conv_stride", ()), strict=True
    )
    length = 2
    for kernel, stride in reversed(list(layers)):
        length = (length - 1) * stride + kernel
    return length


def _first_size(config: Any, keys: tuple[str, ...]) -> int | None:
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
