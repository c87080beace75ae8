"""Steps of whole models, against PyTorch's losses."""

import numpy as np
import pytest
import torch
import transformers
from steps import compiled, pytorch_step
from tiny_models import DECODER, ENCODER, SEQ2SEQ, VISION, Tiny, save_tiny

import oarlock
from oarlock.optim import AdamW

TOLERANCE = 1e-3
ONE_LAYER = {"num_hidden_layers": 1}
LLAMA = Tiny("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True})
BERT = Tiny("BertForMaskedLM", ENCODER)
RESNET = Tiny(
    "ResNetForImageClassification",
    {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    | {"num_labels": 5, "image_size": 32},
)
T5 = {"vocab_size": 101, "d_model": 32, "d_kv": 8, "d_ff": 56, "num_layers": 1, "num_heads": 4}
OTHERS = [
    Tiny("BertForSequenceClassification", ENCODER | ONE_LAYER | {"num_labels": 1}),
    Tiny("BertForQuestionAnswering", ENCODER | ONE_LAYER),
    Tiny("RobertaForTokenClassification", ENCODER | ONE_LAYER),
    Tiny("Gemma2ForCausalLM", DECODER | {"sliding_window": 8, "head_dim": 16}),
    Tiny("MixtralForCausalLM", DECODER | ONE_LAYER | {"num_local_experts": 4}),
    Tiny("BartForConditionalGeneration", SEQ2SEQ | {"max_position_embeddings": 72}),
    Tiny("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}),
    Tiny("ViTForImageClassification", VISION | ONE_LAYER),
]


def random_batch(step, generator):
    """Of new sizes each time, with padding and ignored labels."""
    sizes = {"batch": (2, 5), "sequence": (5, 24), "decoder_sequence": (3, 9)}
    sizes = {name: int(generator.integers(*ends)) for name, ends in sizes.items()}
    batch = {}
    for name, dtype, shape, _ in step.inputs:
        shape = [sizes.get(size, size) for size in shape]
        high = 101 if name == "input_ids" else 2
        is_float = dtype == "float32"
        data = generator.normal(size=shape) if is_float else generator.integers(high, size=shape)
        batch[name] = torch.tensor(data.astype(dtype))
    if "attention_mask" in batch:
        batch["attention_mask"].fill_(1)[0, -2:] = batch["input_ids"][0, -2:] = 0
    if "labels" in batch and batch["labels"].ndim == 2:
        batch["labels"][0, -2:] = -100
    return batch


def without_dropout(model):
    for module in model.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    return model


def check_steps(tiny, folder, count, target="cpu"):
    model = without_dropout(save_tiny(tiny, folder))
    step = compiled(folder, target=target, optimizer=AdamW(), dropout=False)
    optimizer, generator = torch.optim.AdamW(model.parameters()), np.random.default_rng(0)
    batches = [random_batch(step, generator) for _ in range(count)]
    ours = [step(**batch) for batch in batches]
    theirs = [pytorch_step(model, optimizer, **batch) for batch in batches]
    print(f"{tiny.architecture} on {target}: {np.abs(np.subtract(ours, theirs)).max():.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    "tiny",
    [LLAMA, BERT, RESNET, *(pytest.param(tiny, marks=pytest.mark.slow) for tiny in OTHERS)],
    ids=lambda tiny: tiny.architecture,
)
def test_twenty_steps_match_pytorch(tiny, tmp_path):
    check_steps(tiny, tmp_path, 20)


@pytest.mark.slow
def test_twenty_steps_match_pytorch_on_simt(tmp_path):
    check_steps(LLAMA._replace(config=LLAMA.config | ONE_LAYER), tmp_path, 20, "simt")


def test_a_users_own_module_trains_with_its_dropout():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(50, (2, 9))
    batch = {"input_ids": tokens, "labels": tokens}
    step = compiled(model, kwargs=batch, optimizer=AdamW(0))
    assert model.config.use_cache
    losses = {float(step(**batch)) for _ in range(3)}
    assert len(losses) == 3
    step.learning_rate = 0.02
    assert [step(**batch) for _ in range(40)][-1] < min(losses) / 4


def test_a_model_without_a_head_is_refused(tmp_path):
    save_tiny(Tiny("BertModel", ENCODER | ONE_LAYER), tmp_path)
    with pytest.raises(oarlock.Error, match="BertModel takes no labels"):
        oarlock.compile(tmp_path, optimizer=AdamW())


@pytest.mark.all_models
def test_five_steps_of_gpt2_match_pytorch():
    """In f64, since Adam magnifies the rounding of PyTorch's own f32 to 2e-3 by the third step."""
    name = "openai-community/gpt2"
    step = compiled(name, optimizer=AdamW(1e-4), dropout=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    text = transformers.AutoTokenizer.from_pretrained(name)(torch.nn.Module.__doc__ * 3)
    batches = torch.tensor(text["input_ids"][:640]).view(5, 2, 64)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def loss(tokens):
        # The model's own loss would narrow the logits to f32.
        return torch.nn.functional.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:])

    ours = [step(input_ids=tokens, labels=tokens) for tokens in batches]
    theirs = [pytorch_step(loss, optimizer, tokens) for tokens in batches]
    print(f"{name}: {np.abs(np.subtract(ours, theirs)).max():.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)
