"""Trained transformers models, saved and then loaded by transformers and by Oarlock."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from tiny_models import DECODER, SEQ2SEQ, SMALLEST_BERT, VISION, Tiny, save_tiny, save_vocabulary

import oarlock
from oarlock.cli.main import main
from oarlock.optim import SGD

ONE_LAYER = {"num_hidden_layers": 1}
GPT2 = {"vocab_size": 101, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 72}
RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
# With the patterns of what is frozen.
CASES = [
    # A tied weight, and a checkpoint that holds each expert apart.
    (
        Tiny(
            "MixtralForCausalLM",
            DECODER | ONE_LAYER | {"num_local_experts": 4} | {"tie_word_embeddings": True},
        ),
        ["*.self_attn", "*.experts.down_proj"],
    ),
    (Tiny("BertForMaskedLM", SMALLEST_BERT), ["bert.embeddings", "*.intermediate"]),
    (Tiny("ResNetForImageClassification", RESNET | {"image_size": 16}), ["*.convolution"]),
    (Tiny("ViTForImageClassification", VISION | ONE_LAYER), ["*.embeddings"]),
    (Tiny("BartForConditionalGeneration", SEQ2SEQ | {"max_position_embeddings": 72}), ["*.fc1"]),
    (Tiny("GPT2LMHeadModel", GPT2 | {"bos_token_id": 0, "eos_token_id": 0}), ["*.c_attn"]),
]


def made_up(model):
    generator, shapes = np.random.default_rng(0), model._example_shapes()
    return {
        name: generator.normal(size=shapes[name]).astype(dtype)
        if dtype == "float32"
        else generator.integers(2, size=shapes[name])
        for name, dtype, _, optional in model.inputs
        if not optional
    }


def trained(tiny, frozen, root, dtype=torch.float32, **options):
    source = save_tiny(tiny, root / "source").to(dtype)
    source.save_pretrained(root / "source")
    optimizer = SGD(0.1, frozen=frozen)
    oarlock.compile(root / "source", optimizer=optimizer, **options).save(root / "step.oar")
    step = oarlock.load(root / "step.oar")
    step(**made_up(step))
    step.save_weights(root / "trained")
    return source, step


def reloaded(source, step, folder):
    """Checks every element, by the names that transformers gives them."""
    model, report = type(source).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    before, changed = source.float().state_dict(), step.state_dict()
    assert any(not np.array_equal(data, before[name]) for name, data in changed.items())
    source.load_state_dict({n: torch.tensor(data) for n, data in changed.items()}, strict=False)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    return model


def shapes_in(folder):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}


def check_saved_folder(tiny, frozen, root):
    source, step = trained(tiny, frozen, root, torch.bfloat16)
    assert shapes_in(root / "trained") == shapes_in(root / "source")
    step.save_state(root / "run")
    words = [root / "run", root / "exported", "--export", root / "step.oar"]
    assert main(["checkpoint", "convert", *map(str, words)]) == 0
    for path in (root / "trained").iterdir():
        assert (root / "exported" / path.name).read_bytes() == path.read_bytes()
    return reloaded(source, step, root / "trained")


def test_tied_frozen_and_stacked_weights_are_saved_as_transformers_does(tmp_path):
    check_saved_folder(CASES[0][0], ["*.self_attn", "*.gate", "*norm", "*.embed_tokens"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("tiny", "frozen"), CASES, ids=[tiny.architecture for tiny, _ in CASES])
def test_transformers_and_an_inference_artifact_take_the_weights(tiny, frozen, tmp_path):
    model = check_saved_folder(tiny, frozen, tmp_path)
    oarlock.compile(tmp_path / "source", weights=False).save(tmp_path / "inference.oar")
    inference = oarlock.load(tmp_path / "inference.oar", weights=tmp_path / "trained")
    inputs = made_up(inference)
    with torch.no_grad():
        expected = model(**{name: torch.tensor(data) for name, data in inputs.items()}).logits
    np.testing.assert_allclose(inference(**inputs)["logits"], expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_frozen_weights_are_saved_unrounded(precision, tmp_path):
    reloaded(*trained(*CASES[-1], tmp_path, precision=precision), tmp_path / "trained")


@pytest.mark.slow
def test_a_users_own_module_is_saved_with_its_configuration(tmp_path):
    source = save_tiny(CASES[-1][0], tmp_path / "source")
    ids = torch.arange(12).view(2, 6)
    batch = {"input_ids": ids, "labels": ids.clone()}
    oarlock.compile(source, kwargs=batch, optimizer=SGD(0.1)).save(tmp_path / "step.oar")
    step = oarlock.load(tmp_path / "step.oar")
    step(**batch)
    step.save_weights(tmp_path / "trained")
    reloaded(source, step, tmp_path / "trained")


def test_the_example_fine_tunes_and_generates(tmp_path, monkeypatch, capsys):
    save_tiny(CASES[-1][0], tmp_path / "source")
    save_vocabulary(tmp_path / "source")
    (tmp_path / "text.txt").write_text("an oar needs a lock " * 20)
    example = Path(__file__).parents[2] / "examples" / "finetune.py"
    words = ["--model=source", "--text=text.txt", "--steps=60", "--lr=0.02", "--output=tuned"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example), *words, "--prompt=an oar"])
    runpy.run_path(example, run_name="__main__")
    after = capsys.readouterr().out.splitlines()[-1]
    assert after.startswith("after: an oar needs a lock an oar needs a lock")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert tokenizer.tokenize("an oar") == ["an", "oar"]
