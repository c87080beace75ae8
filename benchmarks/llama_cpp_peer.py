"""Decodes with llama.cpp's Q8_0, from the weights of a transformers Llama model."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

_SILENT = llama_cpp.llama_log_callback(lambda level, text, user_data: None)


def write_gguf(model: Any, path: Path) -> None:
    """Every matrix in Q8_0 and the norms in f32. The prompt is token ids, so no vocabulary."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, weight in _weights(model):
        if weight.ndim == 2:
            writer.add_tensor(name, gguf.quantize(weight, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(model: Any) -> Iterator[tuple[str, np.ndarray]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves into each other, and llama.cpp neighbours.
            halves = weight.reshape(-1, 2, model.config.head_dim // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        yield names.get_name(name, try_suffixes=(".weight",)), weight


class Decoder:
    """Calls the C API itself, since the package's `Llama` class would add to each token's time."""

    def __init__(self, path: Path, threads: int, length: int, flash_attention: bool) -> None:
        llama_cpp.llama_log_set(_SILENT, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        weakref.finalize(self, llama_cpp.llama_model_free, model)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, settings)
        if not self._context:
            raise SystemExit(f"llama.cpp cannot make a context for {length} tokens")
        weakref.finalize(self, llama_cpp.llama_free, self._context)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.weight_bytes = llama_cpp.llama_model_size(model)

    def generate(self, prompt: np.ndarray, count: int) -> np.ndarray:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        tokens = prompt[0].tolist()
        new = list(tokens)
        for _ in range(count):
            ids = (llama_cpp.llama_token * len(new))(*new)
            batch = llama_cpp.llama_batch_get_one(ids, len(new))
            if status := llama_cpp.llama_decode(self._context, batch):
                raise SystemExit(f"llama_decode failed with the status {status}")
            logits = llama_cpp.llama_get_logits_ith(self._context, -1)
            new = [int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())]
            tokens += new
        return np.array([tokens])
