"""Fetches a model's files from the Hub into Hugging Face's cache."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from oarlock.files.assets import CONFIG
from oarlock.refusals.causes import first_line
from oarlock_dialects.errors import CompileError

_TIMEOUT_SECONDS = 30
_DENIED = (401, 403, 404)


def download(model_id: str, choose: Callable[[Collection[str]], Collection[str]]) -> Path:
    """The folder with those of the model's files that `choose` picks from their names."""
    try:
        info = huggingface_hub.model_info(model_id, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # Network errors have no base class that the Hub's client exports.
        cached = _cached_folder(model_id)
        if cached is None:
            raise _refusal(model_id, error) from error
        return cached

    wanted = choose([sibling.rfilename for sibling in info.siblings or ()])
    try:
        # Asking by branch records the commit for use offline; the other files are of that commit.
        folder = Path(huggingface_hub.hf_hub_download(model_id, CONFIG)).parent
        for name in wanted:
            huggingface_hub.hf_hub_download(model_id, name, revision=folder.name)
    except Exception as error:
        raise _refusal(model_id, error) from error
    return folder


def _cached_folder(model_id: str) -> Path | None:
    try:
        config = huggingface_hub.try_to_load_from_cache(model_id, CONFIG)
    except errors.HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _refusal(model_id: str, error: Exception) -> CompileError:
    if isinstance(error, errors.HFValidationError):
        return CompileError(f"there is no model {model_id!r}: it is no folder, and no valid Hub id")
    if isinstance(error, errors.GatedRepoError):
        return CompileError(
            f"the model {model_id} is gated.\n"
            f"Ask for access at https://huggingface.co/{model_id}, then run `hf auth login`."
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _DENIED:
        return CompileError(
            f"the model {model_id} was not found: it is no folder here, and the Hub has no such "
            f"model for you (HTTP {error.response.status_code}).\n"
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return CompileError(
            f"the model {model_id} was not found in the cache, and HF_HUB_OFFLINE is set.\n"
            "Unset it, or give the folder of a local copy."
        )
    return CompileError(
        f"cannot download {model_id} from the Hub: {first_line(error)}\n"
        "Check the network and the disk, or give the folder of a local copy."
    )
