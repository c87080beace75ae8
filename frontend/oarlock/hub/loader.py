"""Builds the PyTorch model that a checkpoint describes, for stateless inference in f32."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Collection, Iterator, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple, NoReturn

import torch
import transformers

from oarlock.files.assets import CONFIG, GENERATION
from oarlock.hub import fp8_layout
from oarlock.hub.checkpoint import Checkpoint
from oarlock.hub.experts import GATHERING
from oarlock.hub.skeleton import build_skeleton
from oarlock.importing.request import ALLOW_REMOTE_CODE
from oarlock.refusals.causes import first_line
from oarlock_dialects.errors import CompileError

_NAMES_SHOWN = 4
_SETTINGS = {"dtype": torch.float32, "experts_implementation": GATHERING}


class Loaded(NamedTuple):
    model: Any
    # The names of the weights that the checkpoint lacks.
    missing: AbstractSet[str] = frozenset()
    # The checkpoint has layers that its configuration leaves out.
    has_more_layers: bool = False


def load_model(checkpoint: Checkpoint) -> Loaded:
    with _explaining_failure(checkpoint, f"its {CONFIG} and its weight files"):
        model, report = _model_class(checkpoint).from_pretrained(
            checkpoint.folder,
            **_SETTINGS,
            use_kernels=False,
            trust_remote_code=checkpoint.trust.remote_code,
            # The report names them, which the exception does not.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if report["mismatched_keys"]:
        refuse_misshapen_weight(checkpoint, *min(report["mismatched_keys"]))
    _make_stateless(model)
    return Loaded(
        model.eval(),
        _without_untrained_pooler(model, set(report["missing_keys"])),
        any(re.search(r"\.\d+\.", name) for name in report["unexpected_keys"]),
    )


def load_skeleton(checkpoint: Checkpoint, stored: Collection[str] | None = None) -> Loaded:
    """The weights are on the meta device. `stored` names the checkpoint's tensors, if known."""
    with _explaining_failure(checkpoint, f"its {CONFIG}"):
        model_class = _model_class(checkpoint)
        is_auto = not issubclass(model_class, transformers.PreTrainedModel)
        trust = {"trust_remote_code": checkpoint.trust.remote_code} if is_auto else {}
        config_class = transformers.AutoConfig if is_auto else model_class.config_class
        config = config_class.from_pretrained(checkpoint.folder, **trust)
        vars(config).pop(fp8_layout.SETTINGS, None)
        model = build_skeleton(model_class, config, **_SETTINGS, **trust)
        if model.can_generate() and (settings := checkpoint.settings(GENERATION)):
            model.generation_config = type(model.generation_config).from_dict(settings)
    _make_stateless(model)
    if stored is not None and not any("pooler." in name for name in stored):
        _without_untrained_pooler(model, set(model.state_dict()))
    return Loaded(model.eval())


@contextlib.contextmanager
def _explaining_failure(checkpoint: Checkpoint, suspects: str) -> Iterator[None]:
    try:
        yield
    except CompileError:
        raise
    except Exception as error:  # A bad value in config.json can raise anything.
        cause = checkpoint.in_users_terms(first_line(error))
        raise CompileError(
            f"transformers cannot load {checkpoint.name}: {cause}\nCheck {suspects}."
        ) from error


def refuse_misshapen_weight(
    checkpoint: Checkpoint, name: str, stored: Sequence[int], expected: Sequence[int]
) -> NoReturn:
    raise CompileError(
        f"the weights of {checkpoint.name} do not fit its {CONFIG}: "
        f"{name} has the shape {list(stored)}, not {list(expected)}"
    )


def refuse_missing_weights(checkpoint: Checkpoint, missing: Collection[str]) -> None:
    if missing:
        names = sorted(missing)
        rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise CompileError(
            f"{checkpoint.name} lacks weights that the model uses: "
            f"{', '.join(names[:_NAMES_SHOWN])}{rest}.\n"
            f"They would be random. Check the weight files, and `architectures` in {CONFIG}."
        )


def _model_class(checkpoint: Checkpoint) -> Any:
    config = checkpoint.settings(CONFIG)
    names = config.get("architectures") or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise CompileError(f"{checkpoint.name}: `architectures` must be a list of class names")
    name = names[0] if names else None

    own_class = _auto_class_of_own_code(config.get("auto_map") or {}, name)
    if own_class and checkpoint.trust.remote_code:
        return own_class
    if name is None and config.get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.AutoModel
    built_in = getattr(transformers, name or "", None)
    if isinstance(built_in, type) and issubclass(built_in, transformers.PreTrainedModel):
        return built_in
    if config.get("auto_map") and not checkpoint.trust.remote_code:
        raise CompileError(
            f"{checkpoint.name} is defined by Python code of its own, which has not been run.\n"
            + ALLOW_REMOTE_CODE
        )
    raise CompileError(
        f"transformers {transformers.__version__} has no model "
        f"{name or config.get('model_type')!r}, which {checkpoint.name} needs.\n"
        f"Check `architectures` and `model_type` in its {CONFIG}, or upgrade transformers."
    )


def _auto_class_of_own_code(auto_map: dict[str, Any], name: str | None) -> Any:
    for auto_class, reference in auto_map.items():
        if auto_class.startswith("AutoModel") and name in (None, reference.rpartition(".")[2]):
            return getattr(transformers, auto_class)
    return None


def _make_stateless(model: Any) -> None:
    """The parts of a model may each hold a copy of its configuration."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.config.use_cache = False
            module.config.return_dict = True


def _without_untrained_pooler(model: Any, missing: set[str]) -> set[str]:
    """A checkpoint saved with `add_pooling_layer=False` does not record that choice."""
    if "add_pooling_layer" not in inspect.signature(type(model)).parameters:
        return missing
    pooler = {name for name in model.state_dict() if name.startswith("pooler.")}
    if pooler and pooler <= missing:
        model.pooler = None
        return missing - pooler
    return missing
