"""Hub models with their real weights."""

import pytest
from comparison import SIZES, check_model
from huggingface_hub import snapshot_download

TWO_BATCHES = [(1, 1, 1), (3, 9, 9)]


def beyond_ci(*values):
    return pytest.param(*values, marks=pytest.mark.all_models)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", [*SIZES, (1, 512, 0), (1024, 2, 0)]),
        beyond_ci("microsoft/resnet-50", TWO_BATCHES),
        beyond_ci("google-bert/bert-base-uncased", [*SIZES, (1, 512, 0)]),
        beyond_ci("openai-community/gpt2", [*SIZES, (1, 1024, 0)]),
        beyond_ci("HuggingFaceTB/SmolLM2-135M", [*SIZES, (1, 600, 0)]),
        beyond_ci("google/vit-base-patch16-224", TWO_BATCHES),
        beyond_ci("facebook/dinov2-small", TWO_BATCHES),
        beyond_ci("google-t5/t5-small", [*SIZES, (1, 300, 200)]),
        beyond_ci("openai/whisper-tiny", [*TWO_BATCHES, (1, 0, 448)]),
    ],
    ids=lambda value: value.rpartition("/")[2] if isinstance(value, str) else "f32",
)
@pytest.mark.parametrize("attention", [None, beyond_ci("eager")])
def test_real_model(name, sizes, attention, tmp_path, record_property):
    folder = (
        snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
        if attention
        else name
    )
    record_property(
        "relative_error",
        check_model(folder, sizes[: 2 if attention else None], attention, tmp_path),
    )
