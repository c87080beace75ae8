"""Compares what an artifact generates with what transformers does."""

import numpy as np
import torch
from numpy.testing import assert_array_equal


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
    for lengths in ((1,), (5,), (47, 1, 30)):
        check_tokens(model, reference, *prompts(reference.config.vocab_size, *lengths), count)
