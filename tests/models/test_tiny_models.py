"""Small random models, compiled from their folders."""

import pytest
from comparison import SIZES, check_model
from model_families import MODELS
from tiny_models import save_tiny

WITHOUT_ATTENTION = ("ConvNextForImageClassification", "MobileNetV2ForImageClassification")
# Mistral has queries that see only padding, where eager attention and SDPA differ.
EAGER_IN_CI = ("Gemma2ForCausalLM", "MistralForCausalLM")
BEYOND_CI = (
    "BartForConditionalGeneration",
    "BertForMultipleChoice",
    "BloomForCausalLM",
    "CLIPModel",
    "SwinForImageClassification",
    "DebertaV2Model",
    "GPTNeoForCausalLM",
    "Gemma2ForCausalLM",
    "MixtralForCausalLM",
    "MobileNetV2ForImageClassification",
    "MptForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "RobertaForSequenceClassification",
    "Wav2Vec2ForCTC",
)


def cases():
    for tiny in MODELS:
        name = tiny.architecture
        marks = pytest.mark.all_models if name in BEYOND_CI else ()
        yield pytest.param(tiny, None, id=name, marks=marks)
        if name not in WITHOUT_ATTENTION:
            marks = () if name in EAGER_IN_CI else pytest.mark.all_models
            yield pytest.param(tiny, "eager", id=f"{name}-eager", marks=marks)


@pytest.mark.parametrize(("tiny", "attention"), list(cases()))
def test_tiny_model(tiny, attention, tmp_path, record_property):
    save_tiny(tiny, tmp_path)
    record_property("relative_error", check_model(tmp_path, SIZES, attention, tmp_path))
