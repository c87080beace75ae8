"""The model and the inputs that the options of `run` and `bench` describe."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field

import numpy as np

from oarlock.assets import CONFIG, GENERATION, Assets
from oarlock.hub.preprocessing import Tokenizer, process_images
from oarlock.npz import Arrays, read_npz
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


def load_model(options: argparse.Namespace) -> Model:
    return load(
        options.artifact,
        options.device,
        threads=options.threads,
        weights=options.weights,
        timeout=options.timeout,
    )


def prepare_call(options: argparse.Namespace) -> Call:
    model = load_model(options)
    has_media = options.text or options.image
    assets = Assets(model._native.sections() if has_media else {})
    call = Call(model, assets, texts=options.text, images=[str(path) for path in options.image])
    dtypes = {tensor.name: tensor.dtype for tensor in model.inputs}

    for option, name, given in (
        ("--text", "input_ids", options.text),
        ("--image", "pixel_values", options.image),
    ):
        if given and name not in dtypes:
            raise Error(f"the model takes no {option}; its inputs are: {', '.join(dtypes)}")
    if options.text:
        call.tokenizer = Tokenizer(assets)
        encoded = call.tokenizer.encode(options.text)
        call.inputs |= {name: array for name, array in encoded.items() if name in dtypes}
    if options.image:
        call.inputs |= process_images(options.image, assets)
    if options.inputs:
        arrays = read_npz(options.inputs, dtypes)
        if twice := sorted(arrays.keys() & call.inputs.keys()):
            raise Error(f"{options.inputs} holds {twice[0]}, which --text or --image gives too")
        call.inputs |= arrays
    if has_media and "decoder_input_ids" in dtypes.keys() - call.inputs.keys():
        call.inputs |= _decoder_start(assets, batch=len(options.text or options.image))
    return call


def _decoder_start(assets: Assets, batch: int) -> Arrays:
    for file in (GENERATION, CONFIG):
        token = assets.settings(file).get("decoder_start_token_id")
        if isinstance(token, int):
            return {"decoder_input_ids": np.full((batch, 1), token, np.int64)}
    raise Error(
        "the model names no token to start decoding from; give decoder_input_ids in --inputs"
    )
