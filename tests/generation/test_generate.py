"""`model.generate`, against transformers."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from comparison import TOLERANCE, largest_error
from continuations import check_tokens, expected_tokens, prompts
from numpy.testing import assert_array_equal

import oarlock
from oarlock_runtime._generation import Sampling

VOCABULARY = 259
PROMPT, _ = prompts(VOCABULARY, 6)


def test_rows_stop_and_pad_as_in_transformers(llama):
    tokens, mask = prompts(VOCABULARY, *range(1, 25))
    result = check_tokens(llama.model, llama.reference, tokens, mask, 60)
    new = result[:, tokens.shape[1] :]
    ended = np.isin(new[:, :-1], [2, 7]).any(1)
    assert (new == 2).any() and (new == 7).any() and not ended.all()
    assert (new[ended, -1] == 0).all()
    shorter = check_tokens(llama.model, llama.reference, tokens[ended], mask[ended], 60)
    assert shorter.shape[1] < result.shape[1]


def test_without_a_mask_the_padding_token_is_hidden(llama):
    check_tokens(llama.model, llama.reference, prompts(VOCABULARY, 9, 3)[0], None, 10)


def test_a_long_prompt_is_read_in_pieces_and_the_cache_grows(llama):
    check_tokens(llama.model, llama.reference, *prompts(VOCABULARY, 600, 70), 8)
    # A new context has no room yet.
    result = check_tokens(
        oarlock.load(llama.path), llama.reference, *prompts(VOCABULARY, *[4, 2] * 6), 300
    )
    assert result.shape[1] == 304


def test_a_plain_call_is_stateless_between_generations(llama):
    first = llama.model.generate(torch.from_numpy(PROMPT))
    assert largest_error(llama.model, llama.reference) <= TOLERANCE
    assert_array_equal(llama.model.generate(np.repeat(PROMPT, 2, 1)[:, ::2]), first)
    assert [tensor.name for tensor in llama.model.inputs] == ["input_ids", "attention_mask"]


def test_threads_have_caches_of_their_own(llama):
    calls = [prompts(VOCABULARY, length)[0] for length in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(llama.model.generate, calls))
    for tokens, result in zip(calls, together, strict=True):
        assert_array_equal(result, llama.model.generate(tokens))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.3},
        {"temperature": 1.7, "top_k": 40, "top_p": 0.6},
        {"top_k": 10**9, "top_p": 1},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(llama, options):
    with torch.no_grad():
        scores = llama.reference(torch.from_numpy(PROMPT[:, :1])).logits[:, -1]
    for warper in (
        transformers.TemperatureLogitsWarper(options.get("temperature", 1.0)),
        transformers.TopKLogitsWarper(options.get("top_k", VOCABULARY)),
        transformers.TopPLogitsWarper(options.get("top_p", 1.0)),
    ):
        scores = warper(None, scores)
    batch = np.repeat(PROMPT[:, :1], 4000, 0)
    drawn = [llama.model.generate(batch, 1, seed=seed, **options)[:, 1] for seed in range(5)]
    counts = np.bincount(np.concatenate(drawn), minlength=VOCABULARY)
    expected = scores.softmax(-1)[0].numpy() * counts.sum()
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 1).all()


def test_a_seed_repeats_the_draws(llama):
    def draw(**options):
        return llama.model.generate(np.repeat(PROMPT, 4, 0), 12, **options).tolist()

    first = draw(temperature=1, seed=2**64 - 1)
    assert first == draw(temperature=1, seed=2**64 - 1) != draw(temperature=1, seed=0)
    assert first[0] != first[1]
    assert draw(temperature=1) != draw(temperature=1)
    for narrowest in ({"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-300}, {"temperature": 0}):
        assert draw(**narrowest) == draw()


def test_the_maximum_length_can_be_filled(llama):
    tokens, mask = prompts(VOCABULARY, 897)
    assert check_tokens(llama.model, llama.reference, tokens, mask, 3).shape == (1, 900)
    assert_array_equal(llama.model.generate(tokens, 0), tokens, strict=True)
    # It bounds only the cache.
    assert llama.model(prompts(VOCABULARY, 1024)[0])["logits"].shape == (1, 1024, VOCABULARY)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": np.ones((1, 901), np.int64)}, "prompt does not fit: it has 901 .* is 900"),
        ({"input_ids": np.ones((1, 900), np.int64)}, "prompt does not fit"),
        ({"max_new_tokens": 895}, "6 tokens and 895 new ones do not fit .* at most 894"),
        ({"max_new_tokens": 2**63 - 1}, "do not fit"),
        ({"max_new_tokens": 2**63}, "max_new_tokens must be at most"),
        ({"max_new_tokens": -1}, "max_new_tokens must be an integer of 0 or more"),
        ({"max_new_tokens": 2.0}, "max_new_tokens must be an integer"),
        ({"input_ids": PROMPT[:, :0]}, "has no tokens"),
        ({"input_ids": PROMPT[:0]}, "batch of 0, but must have 1 to 4096"),
        ({"input_ids": PROMPT[0]}, "'input_ids' has rank 1"),
        ({"input_ids": PROMPT * 1.0}, "'input_ids' has dtype float64"),
        ({"input_ids": "an oar"}, "'input_ids' must be a NumPy array"),
        ({"input_ids": np.array([[3, 259]])}, "index 259 is out of range"),
        ({"attention_mask": PROMPT[:, 1:]}, r"'attention_mask' has the shape \[1, 5\]"),
        ({"attention_mask": PROMPT}, "may hold only 0 and 1"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"top_k": -1}, "top_k must be"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"top_p": 1.5}, "top_p must be above 0 and at most 1"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_refusals(llama, arguments, message):
    before = llama.model.generate(PROMPT, 4)
    with pytest.raises(oarlock.Error, match=message):
        llama.model.generate(**{"input_ids": PROMPT, **arguments})
    assert_array_equal(llama.model.generate(PROMPT, 4), before)


def test_an_interruption_ends_the_generation(llama):
    received = []

    def interrupt(tokens):
        received.append(tokens)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        llama.model._stream(PROMPT, None, 20, Sampling(0, 0, 0, 0), interrupt)
    assert received == [expected_tokens(llama.reference, PROMPT, None, 1)[:, -1].tolist()]


def test_logits_that_are_nan_are_an_error(llama, tmp_path):
    weights = safetensors.torch.load_file(llama.folder / "model.safetensors")
    weights["lm_head.weight"][200] = torch.nan
    safetensors.torch.save_file(weights, tmp_path / "nan.safetensors")
    with pytest.raises(oarlock.Error, match="logits for new token 0 of row 0 are not finite"):
        oarlock.load(llama.path, weights=tmp_path / "nan.safetensors").generate(PROMPT)


@pytest.mark.all_models
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_real_model_gives_the_same_64_tokens(name, tmp_path):
    oarlock.compile(name).save(tmp_path / "model.oar")
    model = oarlock.load(tmp_path / "model.oar")
    (tmp_path / "model.oar").unlink()
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The history of rowing begins", "An oar needs a lock, because without one it", "Once"]
    for batch in (texts[:1], texts):
        encoded = tokenizer(batch, padding=True, return_tensors="np")
        result = check_tokens(model, reference, encoded.input_ids, encoded.attention_mask, 64)
        assert result.shape[1] == encoded.input_ids.shape[1] + 64
