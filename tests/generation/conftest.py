from pathlib import Path
from typing import Any, NamedTuple

import pytest
import tokenizers
import torch
import transformers
from tiny_models import DECODER, Tiny, save_tiny

import oarlock
from oarlock.cli.main import main

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.content == 'no' %}{{ raise_exception('that is rude') }}{% endif %}"
    "<{{ message.role }}>{% generation %}{{ message.content }}{% endgeneration %}"
    "{% endfor %}{% if add_generation_prompt %}<reply>{% endif %}"
)


class Compiled(NamedTuple):
    folder: Path
    path: Path
    model: Any
    reference: Any


def save_tokenizer(folder):
    """A token for each byte, so that a character may take several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = {word: number for number, word in enumerate(["<pad>", "<s>", "</s>", *alphabet])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE, **special
    ).save_pretrained(folder)


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """For models this small, its other threads only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Its maximum length is 900 of the model's 1024, and it has two end tokens."""
    folder = tmp_path_factory.mktemp("llama")
    config = {**DECODER, "vocab_size": 259, "max_position_embeddings": 1024}
    reference = save_tiny(Tiny("LlamaForCausalLM", config), folder)
    reference.generation_config.eos_token_id = [2, 7]
    reference.generation_config.save_pretrained(folder)
    save_tokenizer(folder)
    path = folder / "model.oar"
    assert main(["compile", str(folder), "-o", str(path), "--max-length", "900"]) == 0
    return Compiled(folder, path, oarlock.load(path), reference)
