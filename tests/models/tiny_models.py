"""Small random models of real architectures, saved as a user's model folder would be."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers


class Tiny(NamedTuple):
    architecture: str
    config: dict[str, Any]


ENCODER = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 72,
}
DECODER = {
    **ENCODER,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SEQ2SEQ = {
    "vocab_size": 101,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 56,
    "decoder_ffn_dim": 56,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 32,
    "patch_size": 8,
}

# The fewest kernels that still make a whole model, for the tests that are about something else.
SMALLEST_BERT = {**ENCODER, "num_hidden_layers": 1}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "an", "oar", "needs", "a", "lock"]


def save_vocabulary(folder: Path) -> None:
    """A BERT tokenizer in the old format, which has no tokenizer.json."""
    filler = [f"word{index}" for index in range(len(WORDS), ENCODER["vocab_size"])]
    (folder / "vocab.txt").write_text("\n".join(WORDS + filler) + "\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')


def save_tiny(tiny: Tiny, folder: Path, **options: Any) -> Any:
    """Returns the model, in evaluation mode. `options` go to `save_pretrained`."""
    torch.manual_seed(0)
    model_class = getattr(transformers, tiny.architecture)
    model = model_class(model_class.config_class(**tiny.config)).eval()
    _randomize(model)
    model.save_pretrained(folder, **options)
    return model


@torch.no_grad()
def _randomize(model: torch.nn.Module) -> None:
    """Fresh models have zero biases, unit scales and tiny weights, which would hide faults."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        else:
            parameter.add_(0.1 * torch.randn_like(parameter))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(std=0.1)
            module.running_var.uniform_(0.5, 1.5)
