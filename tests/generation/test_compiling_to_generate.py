"""What the compiler makes of a language model, and what it says of one that cannot generate."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from comparison import TOLERANCE, largest_error
from compiled import loaded
from continuations import check_generation, check_tokens, prompts
from tiny_models import DECODER, Tiny, save_tiny

import oarlock
from oarlock.cli.main import main
from oarlock_compiler.artifact import plan

GPT2 = {"vocab_size": 101, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 72}
SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}


def steps_of(artifact):
    plain, step = artifact._contents.plan.entry_points
    assert (plain.name, step.name) == ("forward", "step")
    return plain, step


def used(entry, space):
    launches = (step for step in entry.steps if isinstance(step, plan.Launch))
    return {buffer.index for step in launches for buffer in step.buffers if buffer.space == space}


def test_one_export_gives_both_entry_points_and_they_share_the_weights(tmp_path):
    reference = save_tiny(Tiny("GPT2LMHeadModel", GPT2 | SPECIAL_TOKENS), tmp_path)
    with mock.patch("torch.export.export", side_effect=torch.export.export) as export:
        # Wider vectors would pad so small a model's weights by more.
        artifact = oarlock.compile(tmp_path, target="cpu:x86-64-v3")
    assert export.call_count == 1
    plain, step = steps_of(artifact)
    assert used(plain, "weight") == used(step, "weight")
    stored = sum(weight.data.nbytes for weight in artifact._contents.weights)
    assert stored == artifact.summary()["weight_bytes"] < 1.1 * 4 * reference.num_parameters()
    assert artifact.summary()["max_length"] == 72
    assert list(artifact.summary()["dimensions"]) == ["batch", "sequence"]

    # Each cache has one launch that writes to it, and only from the first new token on.
    assert all(isinstance(each, plan.Launch) for each in step.steps)
    written = [each.buffers[-1] for each in step.steps if each.buffers[-1].space == "input"]
    assert [buffer.index for buffer in written] == [4, 5]
    assert all(buffer.offset != 0 for buffer in written)

    model = loaded(artifact)
    check_generation(model, reference)
    check_tokens(model, reference, *prompts(101, 60, 3), 12)
    assert largest_error(model, reference) <= TOLERANCE


@pytest.mark.slow
def test_a_model_that_counts_its_own_positions_with_rows_that_are_not_aligned(tmp_path):
    """OPT skips the padding even in a plain call. Its rows of 24 bytes are copied to the cache."""
    config = {"vocab_size": 101, "hidden_size": 6, "ffn_dim": 16, "word_embed_proj_dim": 6}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 72}
    reference = save_tiny(Tiny("OPTForCausalLM", config), tmp_path)
    artifact = oarlock.compile(tmp_path)
    assert sum(isinstance(each, plan.Copy) for each in steps_of(artifact)[1].steps) == 2
    model = loaded(artifact)
    check_generation(model, reference)
    tokens, mask = prompts(101, 9, 4)
    with torch.no_grad():
        expected = reference(torch.from_numpy(tokens), torch.from_numpy(mask)).logits
    np.testing.assert_allclose(model(tokens, mask)["logits"], expected, atol=1e-4)


@pytest.mark.slow
def test_without_weights_and_in_bf16(llama, tmp_path):
    for name in ("config.json", "generation_config.json"):
        shutil.copy(llama.folder / name, tmp_path)
    artifact = oarlock.compile(tmp_path, weights=False, precision="bf16", max_length=84)
    assert {cache.dtype for cache in steps_of(artifact)[1].inputs[4:]} == {"bfloat16"}
    model = loaded(artifact, weights=llama.folder)
    tokens, _ = prompts(259, *[4] * 96)
    result = model.generate(tokens, 80)
    with torch.no_grad():
        logits = llama.reference(torch.from_numpy(result)).logits.numpy()[:, 3:-1]
    new = result[:, 4:]
    is_end = np.isin(new, [2, 7])
    has_ended = is_end.cumsum(1) > is_end
    assert (new == 7).any() and not new[has_ended].any()
    # A rounding may tip a near tie, so each choice is judged by the logits in f32.
    regret = logits.max(-1) - np.take_along_axis(logits, new[..., None], -1)[..., 0]
    assert regret[~has_ended].max() < 0.2 and (regret[~has_ended] == 0).mean() > 0.9
    with pytest.raises(oarlock.Error, match="maximum length, 84"):
        model.generate(tokens, 81)


@pytest.mark.parametrize(
    ("max_length", "message"),
    [(0, "must be a positive integer"), (8.0, "must be a positive integer"), (1025, "own, 1024")],
)
def test_a_wrong_maximum_length(llama, max_length, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(llama.folder, max_length=max_length)


def test_a_function_cannot_generate():
    def double(x):
        return x * 2

    example = (np.ones((1, 2), np.int64),)
    with pytest.raises(oarlock.Error, match="cannot generate: only a causal language model"):
        loaded(oarlock.compile(double, example)).generate(*example)
    with pytest.raises(oarlock.Error, match="bounds the cache, but the model cannot generate"):
        oarlock.compile(double, example, max_length=8)


def test_a_model_with_another_kind_of_cache_compiles_and_says_why_it_cannot_generate(tmp_path):
    config = {**DECODER, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
    reference = save_tiny(Tiny("Lfm2ForCausalLM", config), tmp_path)
    artifact = oarlock.compile(tmp_path)
    assert artifact.summary()["max_length"] is None
    model = loaded(artifact)
    assert largest_error(model, reference) <= TOLERANCE
    with pytest.raises(oarlock.Error, match="cannot generate: it has layers of the type conv"):
        model.generate(prompts(101, 3)[0])


@pytest.mark.parametrize("target", ["cpu", pytest.param("simt", marks=pytest.mark.slow)])
def test_a_step_splits_a_long_cache(target, tmp_path):
    config = {**DECODER, "num_hidden_layers": 1, "max_position_embeddings": 1024}
    reference = save_tiny(Tiny("LlamaForCausalLM", config), tmp_path)
    paths = ["-o", str(tmp_path / "model.oar"), "--dump-dir", str(tmp_path / "stages")]
    assert main(["compile", str(tmp_path), "--target", target, *paths]) == 0
    assert (tmp_path / "stages/2-kernels.mlir").read_text().count(" parts [") == 1
    check_tokens(oarlock.load(tmp_path / "model.oar"), reference, *prompts(101, 780, 200), 6)
