"""What the pages take for granted: Hub models, and files and variables of the reader's own.

A model's name is a folder if one exists, so a tiny model in such a folder stands in for it.
"""

import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from manual_pages import CHECKOUT
from tiny_models import DECODER, SMALLEST_BERT, Tiny, save_tiny, save_vocabulary

import oarlock

# The pages' token ids must fit.
_BERT = {**SMALLEST_BERT, "vocab_size": 8192, "max_position_embeddings": 512}
_GPT2 = Tiny(
    "GPT2LMHeadModel",
    {
        "vocab_size": 8192,
        "n_embd": 16,
        "n_head": 2,
        "n_layer": 1,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
)
_LLAMA = {**DECODER, "vocab_size": 2048, "num_hidden_layers": 1, "max_position_embeddings": 512}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": Tiny("BertModel", _BERT),
    "google-bert/bert-base-uncased": Tiny("BertForMaskedLM", _BERT),
    "openai-community/gpt2": _GPT2,
    "distilbert/distilgpt2": _GPT2,
    "./my-gpt2": _GPT2,
    "HuggingFaceTB/SmolLM2-135M": Tiny("LlamaForCausalLM", _LLAMA),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Tiny("LlamaForCausalLM", _LLAMA),
    "microsoft/resnet-50": Tiny("ResNetForImageClassification", _RESNET),
    # Deep enough for four stages.
    "MODEL": Tiny("LlamaForCausalLM", {**_LLAMA, "num_hidden_layers": 2}),
}


def save_stand_ins(text):
    """Of the models that `text` names, in the working directory."""
    for name, tiny in STAND_INS.items():
        if name in text:
            save_tiny(tiny, Path(name))
            save_vocabulary(Path(name))


def _tokens(*shape):
    return np.random.default_rng(0).integers(3, 100, shape)


def _token_batches(steps, batch):
    tokens = _tokens(steps, batch, 4)
    safetensors.numpy.save_file({"input_ids": tokens, "labels": tokens}, "batches.safetensors")


def _training_run():
    slope = np.zeros(3, np.float32)
    x = np.random.default_rng(0).standard_normal((1000, 2, 3), np.float32)

    def loss(x):
        return ((x * slope - x) ** 2).mean()

    oarlock.compile(loss, (x[0],), optimizer=oarlock.optim.SGD()).save("step.oar")
    safetensors.numpy.save_file({"x": x}, "batches.safetensors")
    # Fewer than the file has, so that the page's command has steps left to make.
    return {"batches": [{"x": each} for each in x[:600]]}


def _artifact():
    weight = np.ones((64, 64), np.float32)
    oarlock.compile(lambda x: oarlock.relu(x @ weight), (weight[:8],)).save("model.oar")


def _exported_program():
    x = torch.ones(4, 64)
    torch.export.save(torch.export.export(torch.nn.LayerNorm(64), (x,)), "model.pt2")


def _c_sources():
    shutil.copy(CHECKOUT / "examples/c/run_on_zeros.c", "app.c")
    Path("runtime").symlink_to(CHECKOUT / "runtime")


def _device_source():
    template = next(CHECKOUT.glob("frontend/oarlock/**/backend_template/device/device.c*"))
    shutil.copytree(template.parent, ".", dirs_exist_ok=True)
    for path in Path().glob("*.in"):
        path.rename(path.stem)


def _prose():
    Path("prose.txt").write_text("An oar needs a lock. " * 20)


# Each makes a page's files in the working directory, and may return its Python variables.
GIVENS = {
    "docs/c-api.md": _c_sources,
    "docs/checkpoints.md": _training_run,
    "docs/corruption.md": lambda: _token_batches(1000, batch=1),
    "docs/device-abi.md": _device_source,
    "docs/inspecting.md": _artifact,
    "docs/pipelines.md": lambda: _token_batches(100, batch=8),
    "docs/processes.md": lambda: np.savez("in.npz", input_ids=_tokens(1, 4)),
    "docs/quantization.md": _prose,
    "docs/simt.md": _exported_program,
}
