"""Runs one artifact at several sizes, and measures its distance from transformers' own model."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
import transformers
from continuations import check_generation

import oarlock

TOLERANCE = 1e-4
# Batch, sequence and decoder sequence. The lengths leave remainders in every register tile.
SIZES = [(1, 1, 1), (3, 1, 2), (1, 19, 1), (2, 67, 35), (5, 8, 8)]


def load_reference(name, dtype=torch.float32):
    """The model as a user of transformers would load it, with none of Oarlock's settings."""
    config = transformers.AutoConfig.from_pretrained(name)
    model_class = getattr(transformers, config.architectures[0])
    return model_class.from_pretrained(name, dtype=dtype).eval()


def check_model(name, sizes, attention, scratch) -> float:
    """Compiles a model, checks that it is right and that each attention is fused, and returns its
    error. With a choice of attention, the name must be a folder."""
    if attention:
        name = _with_attention(Path(name), attention, scratch / "chosen")
    artifact = oarlock.compile(name)
    artifact.save(scratch / "model.oar")
    model, reference, summary = (
        oarlock.load(scratch / "model.oar"),
        load_reference(name),
        artifact.summary(),
    )
    (scratch / "model.oar").unlink()
    error = largest_error(model, reference, sizes)
    assert error <= TOLERANCE

    with torch.no_grad(), _Attentions() as attentions:
        inputs = next(calls(model, reference.config, sizes))
        reference(**{name: torch.from_numpy(x) for name, x in inputs.items()})
    if type(reference).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        check_generation(model, reference)
    assert not summary["remarks"]
    assert summary["ops"].get("oar.attention", 0) == attentions.fused + attentions.written_out
    assert attention != "eager" or not attentions.fused
    return error


def _with_attention(source, attention, folder):
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": attention}))
    return folder


class _Attentions(torch.overrides.TorchFunctionMode):
    """Counts those that PyTorch runs. The softmax of a router has only two axes."""

    fused = written_out = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.fused += function.__name__ == "scaled_dot_product_attention"
        self.written_out += function.__name__ == "softmax" and args[0].ndim > 2
        return function(*args, **(kwargs or {}))


def largest_error(model, reference, sizes=SIZES) -> float:
    """The worst error of any output at any size, as a share of that output's largest value."""
    errors = []
    for inputs in calls(model, reference.config, sizes):
        with torch.no_grad():
            expected = reference(**{name: torch.from_numpy(x) for name, x in inputs.items()})
        errors += _errors(model(**inputs), expected)
    # Unlike Python's max, NumPy's keeps a NaN.
    return float(np.max(errors))


def calls(model, config, sizes) -> Iterator[dict[str, np.ndarray]]:
    """Calls alternate between leaving the optional inputs out and giving padded ones."""
    random = np.random.default_rng(0)
    for index, (batch, length, decoder_length) in enumerate(sizes):
        values = {
            "batch": batch,
            "images": index + 1,
            "choices": index + 1,
            "sequence": length,
            "decoder_sequence": decoder_length,
            "samples": 900 + 37 * length,
        }
        yield {
            name: _make_input(name, [values.get(size, size) for size in shape], config, random)
            for name, _, shape, optional in model.inputs
            if index % 2 or not optional
        }


def _make_input(name, shape, config, random):
    if name.endswith("input_ids"):
        return random.integers(0, config.get_text_config().vocab_size, shape)
    if name == "token_type_ids":
        return random.integers(0, 2, shape)
    if name.endswith("attention_mask"):
        *rows, length = shape
        lengths = np.linspace(length, (length + 1) // 2, np.prod(rows)).astype(int)
        return (np.arange(length) < lengths.reshape(*rows, 1)).astype(np.int64)
    return random.standard_normal(shape, np.float32)


def _errors(actual, expected) -> list[float]:
    if isinstance(expected, Mapping):
        names = [name for name in expected if not isinstance(expected[name], transformers.Cache)]
        assert list(actual) == names, f"the outputs are {list(actual)}, not {names}"
        return [error for name in names for error in _errors(actual[name], expected[name])]
    expected = expected.numpy()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return [np.abs(actual - expected).max() / np.abs(expected).max()]
