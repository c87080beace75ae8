"""What each recipe costs real language models in perplexity, and what it saves in size."""

import functools

import pytest
from perplexity import MODELS, Subject
from simulation import RECIPES

pytestmark = pytest.mark.all_models

# For SmolLM2, over the figures of f32.
MOST_PERPLEXITY = {"int8-weights": 1.01, "fp8-weights": 1.03, "fp8": 1.045, "nvfp4-weights": 1.23}
MOST_BYTES = {"int8-weights": 0.28, "fp8-weights": 0.28, "fp8": 0.45, "nvfp4-weights": 0.18}


@functools.lru_cache(maxsize=1)
def subject_and_f32(name):
    subject = Subject(MODELS[name])
    return subject, subject.measure("f32")


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODELS)
def test_a_recipe_costs_what_its_simulation_does(name, recipe):
    subject, wide = subject_and_f32(name)
    figures = subject.measure(recipe)
    assert figures.perplexity == pytest.approx(figures.simulated, rel=0.02)
    if name == "smollm2" and recipe in MOST_BYTES:
        assert figures.perplexity / wide.perplexity <= MOST_PERPLEXITY[recipe]
        assert figures.weight_bytes / wide.weight_bytes <= MOST_BYTES[recipe]
