"""transformers models that are compiled from their configuration, and bound to checkpoints."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from checkpoints import compiled, save_state
from comparison import TOLERANCE, largest_error, load_reference
from tiny_models import DECODER, SEQ2SEQ, SMALLEST_BERT, VISION, Tiny, save_tiny
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    Interleave,
    Transpose,
    WeightConverter,
)

import oarlock
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model

SIZES = [(1, 3, 1), (2, 11, 5)]
ONE_LAYER = {**DECODER, "num_hidden_layers": 1}
BERT = Tiny("BertModel", SMALLEST_BERT)
GPT2 = Tiny("GPT2LMHeadModel", {"vocab_size": 101, "n_embd": 32, "n_layer": 1, "n_head": 4})
LLAMA = Tiny("LlamaForCausalLM", ONE_LAYER)
MIXTRAL = Tiny("MixtralForCausalLM", {**ONE_LAYER, "num_local_experts": 11})
RESNET = Tiny("ResNetModel", {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]})
# Its checkpoints have one tensor for the two halves of each feed-forward layer.
DINO = Tiny("Dinov2Model", {**VISION, "num_hidden_layers": 1, "use_swiglu_ffn": True})
# Its checkpoints leave out the tables of sines.
MARIAN = Tiny("MarianMTModel", {**SEQ2SEQ, "max_position_embeddings": 16})


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def config_only(source, folder):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    return folder


@torch.no_grad()
def fine_tune(model):
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.mul_(1 + 0.2 * torch.randn_like(tensor))
    for name, tensor in model.named_buffers():
        if "running" in name:
            tensor.mul_(1.25)
    return model


def assert_binds(artifact, weights, reference=None):
    model = oarlock.load(artifact, weights=weights)
    assert largest_error(model, load_reference(reference or weights), SIZES) <= TOLERANCE


@pytest.mark.parametrize(
    ("tiny", "target"),
    [
        (LLAMA, "cpu"),
        (MIXTRAL, "cpu"),
        (RESNET, "cpu"),
        (DINO, "cpu"),
        slow(MARIAN, "cpu"),
        (RESNET, "simt"),
        *(slow(tiny, "simt") for tiny in (BERT, GPT2, LLAMA, MIXTRAL, DINO)),
    ],
    ids=lambda value: getattr(value, "architecture", value),
)
def test_one_artifact_serves_two_checkpoints(tiny, target, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    fine_tune(save_tiny(tiny, first)).bfloat16().save_pretrained(second, max_shard_size="2KB")
    assert len(list(second.glob("*.safetensors"))) > 1
    config = config_only(first, tmp_path / "config")
    artifact = compiled(tmp_path / "model.oar", config, weights=False, target=target)
    assert_binds(artifact, first)
    assert_binds(artifact, second)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """The model, its folder, and an artifact that has its weights."""
    folder = tmp_path_factory.mktemp("gpt2")
    return save_tiny(GPT2, folder), folder, compiled(folder / "model.oar", folder)


@pytest.mark.slow
def test_a_fine_tuned_model_needs_no_recompile(gpt2, tmp_path):
    _, folder, artifact = gpt2
    fine_tune(load_reference(folder)).save_pretrained(tmp_path)
    assert_binds(artifact, tmp_path)
    assert largest_error(oarlock.load(artifact), load_reference(tmp_path), SIZES) > 100 * TOLERANCE


def test_a_base_models_checkpoint_binds_without_the_prefix(gpt2, tmp_path):
    model, folder, artifact = gpt2
    state = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    assert_binds(artifact, save_state(state, tmp_path / "base.safetensors"), folder)


def test_a_tied_weight_binds_under_either_name_but_not_with_two_values(gpt2, tmp_path):
    model, folder, artifact = gpt2
    state, path = model.state_dict(), tmp_path / "tied.safetensors"
    for left_out in ("lm_head.weight", "transformer.wte.weight", None):
        kept = {name: tensor for name, tensor in state.items() if name != left_out}
        assert_binds(artifact, save_state(kept, path), folder)
    save_state(state | {"lm_head.weight": state["lm_head.weight"] + 1}, path)
    with pytest.raises(oarlock.Error, match=r"1 tied .*wte.weight and lm_head.weight"):
        oarlock.load(artifact, weights=path)


def test_a_deeper_models_checkpoint_is_refused(gpt2, tmp_path):
    save_tiny(Tiny(GPT2.architecture, GPT2.config | {"n_layer": 2}), tmp_path)
    with pytest.raises(oarlock.Error, match=r"layers that the model does not have: .*\.h\.1\."):
        oarlock.load(gpt2[2], weights=tmp_path)


def test_compile_takes_another_checkpoint_with_legacy_names_and_a_prefix(tmp_path):
    state = save_tiny(BERT, tmp_path / "bert").state_dict()
    legacy = {}
    for name, tensor in state.items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        legacy[f"bert.{name}"] = tensor.half()
    path = save_state(legacy, tmp_path / "old.safetensors")
    config = config_only(tmp_path / "bert", tmp_path / "config")
    weights = import_model(config, Examples(), Trust(), str(path)).program.weights
    for name, tensor in state.items():
        np.testing.assert_array_equal(weights[name], tensor.half().float())
    np.testing.assert_array_equal(weights["embeddings.position_ids"], [np.arange(72)])


def test_weights_that_a_checkpoint_rearranges_are_put_back(tmp_path):
    """No small architecture has these conversions, so a BERT is given them."""
    model = save_tiny(BERT, tmp_path / "plain")
    model._weight_conversions = [
        WeightConverter("pooler.dense.weight", "pooler.dense.weight", [Transpose()]),
        WeightConverter("woven.weight", "value.weight", [Interleave(dim=0)]),
        WeightConverter("fused.weight", ["query.weight", "key.weight"], [Chunk(dim=1)]),
        WeightConverter(["left", "right"], "intermediate.dense.weight", [Concatenate(dim=1)]),
    ]
    model.save_pretrained(tmp_path)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    examples = Examples((torch.ones(1, 3, dtype=torch.int64),))
    weights = import_model(fine_tune(model), examples, Trust(), str(tmp_path)).program.weights
    for name, tensor in expected.items():
        np.testing.assert_array_equal(weights[name], tensor)


def test_a_transformers_module_on_the_meta_device_keeps_its_constants(tmp_path):
    reference = save_tiny(Tiny(LLAMA.architecture, ONE_LAYER | {"use_cache": False}), tmp_path)
    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(reference.config).eval()
    ids = torch.arange(20).reshape(2, 10)
    artifact = compiled(tmp_path / "model.oar", module, (ids.to("meta"),), weights=False)
    assert all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    logits = oarlock.load(artifact, weights=tmp_path)(ids)["logits"]
    np.testing.assert_allclose(logits, reference(ids).logits.detach(), atol=1e-4)


def test_a_folder_without_weights_says_how_to_compile_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "hidden_size": "wide"}))
    with pytest.raises(oarlock.Error, match=r"(?s)has no weights.*--no-weights"):
        oarlock.compile(tmp_path)
    with pytest.raises(oarlock.Error, match=r"cannot load .*hidden_size"):
        oarlock.compile(tmp_path, weights=False)


def test_minilm_binds_its_real_folder(tmp_path, monkeypatch):
    name, download, fetched = (
        "sentence-transformers/all-MiniLM-L6-v2",
        huggingface_hub.hf_hub_download,
        [],
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            huggingface_hub,
            "hf_hub_download",
            lambda model, file, **options: fetched.append(file) or download(model, file, **options),
        )
        artifact = compiled(tmp_path / "model.oar", name, weights=False)
    assert not any(file.endswith((".safetensors", ".bin")) for file in fetched)
    assert artifact.stat().st_size < 2 << 20
    folder = download(name, "model.safetensors").removesuffix("model.safetensors")
    assert_binds(artifact, folder, name)
