"""transformers models without their weights, but with the constants that no checkpoint holds."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
import transformers
from transformers import initialization

from oarlock.torch_import.stand_ins import replacing
from oarlock_dialects.errors import CompileError


def build_skeleton(model_class: Any, config: Any, **options: Any) -> Any:
    """Only the constants, and the weights that a checkpoint may leave out, have data."""
    build = getattr(model_class, "from_config", None) or model_class._from_config
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        model = build(config, **options)
    constants = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    values: dict[int, torch.Tensor] = {}
    for tensor in (*constants.values(), *optional_weights(model).values()):
        values[id(tensor)] = _unset(tensor)
    # This is how `from_pretrained` gets them. On the meta device it does nothing.
    with replacing(model, values), torch.random.fork_rng(devices=[]):
        model.initialize_weights()
        made = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for name, tensor in made.items():
        if not tensor.is_meta and not (tensor.numel() and _is_unset(tensor)):
            _assign(model, name, tensor)
    return model


def optional_weights(model: Any) -> dict[str, torch.Tensor]:
    """Tables that are never trained, such as sines, and that transformers does not miss."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    # A subclass that never calls `post_init` has no such table.
    ties = getattr(model, "all_tied_weights_keys", {})
    tied = {*ties, *ties.values()}
    return {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if torch.is_tensor(tensor) and not tensor.requires_grad and name not in tied
        if any(re.search(pattern, name) for pattern in patterns)
    }


def twin_of(model: Any) -> Any:
    try:
        return build_skeleton(type(model), copy.deepcopy(model.config), dtype=model.dtype)
    except Exception as error:
        raise CompileError(f"cannot compute the constants of {type(model).__name__}") from error


def lost_constants(module: torch.nn.Module) -> dict[int, torch.Tensor]:
    """By identity, values for the constants that a transformers model has on the meta device."""
    found: dict[int, torch.Tensor] = {}
    for part in module.modules():
        if isinstance(part, transformers.PreTrainedModel):
            constants = dict(part.named_non_persistent_buffers()) | optional_weights(part)
            lost = {n: t for n, t in constants.items() if t.is_meta and id(t) not in found}
            twin = twin_of(part) if lost else part
            for name, tensor in lost.items():
                if not (value := twin.get_parameter_or_buffer(name)).is_meta:
                    value.data = value.data.to(tensor.dtype)
                    found[id(tensor)] = value
    return found


def _unset(tensor: torch.Tensor) -> torch.Tensor:
    """A mark by which to tell that the model never set it."""
    kind = tensor.dtype
    mark = (
        torch.nan if kind.is_floating_point else 0 if kind == torch.bool else torch.iinfo(kind).max
    )
    value = torch.full(tensor.shape, mark, dtype=kind)
    return torch.nn.Parameter(value, False) if isinstance(tensor, torch.nn.Parameter) else value


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.dtype.is_floating_point:
        return bool(tensor.isnan().all())
    return tensor.dtype != torch.bool and bool((tensor == torch.iinfo(tensor.dtype).max).all())


def _assign(model: Any, name: str, tensor: torch.Tensor) -> None:
    owner, _, key = name.rpartition(".")
    setattr(model.get_submodule(owner), key, tensor)
