"""Compares what an artifact generates with what transformers does."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import oarlock

# MPT slices a table by the whole length, and no range can bound the sum of two dimensions.
CANNOT_GENERATE = {"MptForCausalLM": "was traced assuming"}


def prompts(vocabulary, *lengths, seed=0):
    """Tokens and their mask, padded on the left. The lowest tokens are special, and left out."""
    random, longest = np.random.default_rng(seed), max(lengths)
    mask = (np.arange(longest) >= longest - np.array(lengths)[:, None]).astype(np.int64)
    return random.integers(3, vocabulary, mask.shape) * mask, mask


def expected_tokens(reference, tokens, mask, count):
    given = {} if mask is None else {"attention_mask": torch.from_numpy(mask)}
    return reference.generate(
        torch.from_numpy(tokens), max_new_tokens=count, do_sample=False, **given
    ).numpy()


def check_tokens(model, reference, tokens, mask, count):
    actual = model.generate(tokens, count, attention_mask=mask)
    assert_array_equal(actual, expected_tokens(reference, tokens, mask, count), strict=True)
    return actual


def check_generation(model, reference, count=20):
    """From one token, from a short prompt, and for a padded batch that crosses a tile of keys."""
    if (name := type(reference).__name__) in CANNOT_GENERATE:
        with pytest.raises(oarlock.Error, match=f"cannot generate: .*{CANNOT_GENERATE[name]}"):
            model.generate(prompts(reference.config.vocab_size, 1)[0])
        return
    for lengths in ((1,), (5,), (47, 1, 30)):
        check_tokens(model, reference, *prompts(reference.config.vocab_size, *lengths), count)
