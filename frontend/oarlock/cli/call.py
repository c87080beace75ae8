"""The model and the inputs that the options of `run` and `bench` describe."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from oarlock.files.assets import CONFIG, GENERATION, Assets
from oarlock.files.npz import Arrays, read_npz
from oarlock.hub.preprocessing import Tokenizer, process_images
from oarlock_runtime import Error, Model, load


@dataclass
class Call:
    model: Model
    assets: Assets
    inputs: Arrays = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    # Present if there are texts.
    tokenizer: Tokenizer | None = None


def load_model(options: argparse.Namespace, seed: int | None = None) -> Model:
    return load(
        options.artifact,
        options.device,
        threads=options.threads,
        weights=options.weights,
        timeout=options.timeout,
        seed=seed,
    )


def prepare_call(options: argparse.Namespace) -> Call:
    model = load_model(options)
    has_media = options.text or options.image
    assets = Assets(model._native.sections() if has_media else {})
    dtypes = {tensor.name: tensor.dtype for tensor in model.inputs}
    inputs, tokenizer = read_inputs(options, dtypes, assets)
    return Call(model, assets, inputs, options.text, list(map(str, options.image)), tokenizer)


def read_inputs(
    options: argparse.Namespace, dtypes: Mapping[str, str], assets: Assets
) -> tuple[Arrays, Tokenizer | None]:
    """`dtypes` has an entry for each of the model's inputs."""
    inputs: Arrays = {}
    tokenizer = None
    for option, name, given in (
        ("--text", "input_ids", options.text),
        ("--image", "pixel_values", options.image),
    ):
        if given and name not in dtypes:
            raise Error(f"the model takes no {option}; its inputs are: {', '.join(dtypes)}")
    if options.text:
        tokenizer = Tokenizer(assets)
        encoded = tokenizer.encode(options.text)
        inputs |= {name: array for name, array in encoded.items() if name in dtypes}
    if options.image:
        inputs |= process_images(options.image, assets)
    if options.inputs:
        arrays = read_npz(options.inputs, dtypes)
        if twice := sorted(arrays.keys() & inputs.keys()):
            raise Error(f"{options.inputs} holds {twice[0]}, which --text or --image gives too")
        inputs |= arrays
    if (options.text or options.image) and "decoder_input_ids" in dtypes.keys() - inputs.keys():
        inputs |= _decoder_start(assets, batch=len(options.text or options.image))
    return inputs, tokenizer


def _decoder_start(assets: Assets, batch: int) -> Arrays:
    for file in (GENERATION, CONFIG):
        token = assets.settings(file).get("decoder_start_token_id")
        if isinstance(token, int):
            return {"decoder_input_ids": np.full((batch, 1), token, np.int64)}
    raise Error(
        "the model names no token to start decoding from; give decoder_input_ids in --inputs"
    )
