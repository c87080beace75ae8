"""Gathers the tokenizer, processor and settings that travel in an artifact."""

from __future__ import annotations

import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import transformers

from oarlock.files import assets
from oarlock.hub import checkpoint as files
from oarlock.hub.checkpoint import Checkpoint
from oarlock.hub.quiet import quietly
from oarlock.refusals.causes import first_line


def processor_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    combined = checkpoint.settings(files.COMBINED_PROCESSOR)
    settings: dict[str, Any] = (
        combined.get("image_processor")
        or combined.get("feature_extractor")
        or checkpoint.settings(assets.PROCESSOR)
    )
    return settings


def collect_assets(checkpoint: Checkpoint) -> dict[str, bytes]:
    settings = {
        assets.CONFIG: checkpoint.settings(assets.CONFIG),
        assets.GENERATION: checkpoint.settings(assets.GENERATION),
        assets.PROCESSOR: processor_settings(checkpoint),
        assets.POOLING: _pooling_settings(checkpoint),
    }
    encoded = {name: json.dumps(content).encode() for name, content in settings.items() if content}
    return encoded | _tokenizer_files(checkpoint)


def _pooling_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """How a sentence-transformers model makes one vector of its tokens' vectors."""
    pooling = checkpoint.settings(files.POOLING_SETTINGS)
    modules = checkpoint.settings(files.SENTENCE_MODULES)
    steps = [str(m.get("type")).rpartition(".")[2] for m in modules if isinstance(m, dict)]
    return {**pooling, "steps": steps} if pooling else {}


def _tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Saving it anew gives a tokenizer.json that the light `tokenizers` package reads alone."""
    if not checkpoint.has(*files.VOCABULARIES):
        return {}
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        try:
            with quietly():
                transformers.AutoTokenizer.from_pretrained(
                    checkpoint.folder, trust_remote_code=checkpoint.trust.remote_code
                ).save_pretrained(folder)
        except Exception as error:  # The model itself is whole without it.
            cause = checkpoint.in_users_terms(first_line(error))
            warnings.warn(f"the artifact will have no tokenizer: {cause}", stacklevel=1)
            return {}
        saved = (path for path in sorted(Path(folder).iterdir()) if path.is_file())
        return {path.name: path.read_bytes() for path in saved if path.suffix != ".py"}
