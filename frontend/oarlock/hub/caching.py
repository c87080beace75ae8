"""Runs a causal language model so that its export takes the keys and values of earlier tokens."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from typing import Any

import torch
from mlir import ir
from transformers import cache_utils

from oarlock.hub.positions import counts_positions_from_zero
from oarlock.op_builders import scope
from oarlock.torch_import.lowerings.table import lowers
from oarlock_compiler.features.generation import CACHE_PREFIX, PAST, Generation, is_for_step_only
from oarlock_dialects import ops, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program, input_names

_CACHE_PARAMETERS = ("cache", "past_key_values")
# A window needs no cache of its own kind, since the mask hides what lies outside it.
_PLAIN_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
_TOKENS = -2


@torch.library.custom_op("oarlock::after_past", mutates_args=())
def _after_past(new: torch.Tensor, past_mask: torch.Tensor, number: int) -> torch.Tensor:
    """Stands for `cat([cache, new])`. The cache's shape is thus learned from the export itself."""
    if past_mask.shape[1]:
        raise NotImplementedError("PyTorch can run this op only with no past")
    return new.clone()


@_after_past.register_fake
def _(new: torch.Tensor, past_mask: torch.Tensor, number: int) -> torch.Tensor:
    *outer, length, width = new.shape
    return new.new_empty([*outer, past_mask.shape[1] + length, width])


@lowers("oarlock::after_past")
def _take_cache(new: ir.Value, past_mask: ir.Value, number: int) -> ir.Value:
    batch, past = tensors.shape(past_mask)
    *outer, _, width = tensors.shape(new)
    if outer[:1] != [batch] or sizes.names_in([*outer[1:], width]):
        raise CompileError("keeps a tensor that does not have one fixed shape for each token")
    name = f"{CACHE_PREFIX}{number}"
    cache = scope.builder().input(name, [*outer, past, width], tensors.dtype(new))
    return ops.concat([cache, new], len(outer))


class _Layer(cache_utils.DynamicLayer):
    def __init__(self, past_mask: torch.Tensor, number: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._past_mask, self._number = past_mask, number

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.is_initialized:
            raise CompileError("it adds to one layer of its cache twice in a call")
        self.keys = _after_past(key_states, self._past_mask, 2 * self._number)
        self.values = _after_past(value_states, self._past_mask, 2 * self._number + 1)
        self.is_initialized = True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._past_mask.shape[1] if self.keys is None else self.keys.shape[_TOKENS]


def is_causal_language_model(model: Any) -> bool:
    return bool(model.can_generate()) and not model.config.is_encoder_decoder


def forward_with_past(model: Any) -> Callable[..., Any]:
    """Raises `CompileError` if the model remembers more than keys and values."""
    original = model.forward
    parameters = inspect.signature(original).parameters
    keyword = next((name for name in _CACHE_PARAMETERS if name in parameters), None)
    if keyword is None or not model._supports_default_dynamic_cache():
        raise CompileError("it has no cache of keys and values")
    config = model.config.get_text_config(decoder=True)
    if others := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise CompileError(f"it has layers of the type {min(others)}, with a cache of another kind")
    # The plain call will count them so. A model that does otherwise is left to work them out.
    takes_positions = "position_ids" in parameters and counts_positions_from_zero(model)

    def forward(
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past_mask: torch.Tensor,
    ) -> Any:
        cache = cache_utils.DynamicCache()
        cache.layer_class_to_replicate = None
        cache.layers = [_Layer(past_mask, number) for number in range(config.num_hidden_layers)]
        return original(
            input_ids=input_ids,
            attention_mask=torch.cat([past_mask, attention_mask], 1),
            use_cache=True,
            **{keyword: cache},
            **({"position_ids": position_ids} if takes_positions else {}),
        )

    return forward


def record_generation(model: Any, program: Program, max_length: int) -> None:
    """Raises `CompileError` if the export of `forward_with_past` cannot serve for generating."""
    if not any(name.startswith(CACHE_PREFIX) for name in input_names(program.main())):
        raise CompileError("it does not use its cache")
    for name, dimension in program.ranges().dimensions.items():
        if dimension.minimum > (name != PAST):
            raise CompileError(
                f"its export with a cache needs a {name} of {dimension.minimum} or more"
            )
    settings = model.generation_config
    ends, pad = settings.eos_token_id, settings.pad_token_id
    ends = [] if ends is None else list(ends) if isinstance(ends, list | tuple) else [ends]
    if not all(isinstance(token, int) for token in [*ends, pad or 0]):
        raise CompileError("the end or padding token of its generation settings is no integer")
    Generation(max_length, ends, -1 if pad is None else pad).record(program)

    signature = json.loads(program.get("oar.signature"))
    kept = [each for each in signature["parameters"] if not is_for_step_only(each["name"])]
    program.set("oar.signature", json.dumps({**signature, "parameters": kept}))
