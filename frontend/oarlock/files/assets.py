"""The files that an artifact carries beside its model: configuration, tokenizer and processor."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from oarlock_runtime import Error
from oarlock_runtime._sections import ASSETS, assets_of, checked_file_name

CHAT_TEMPLATE = "chat_template.jinja"
CONFIG = "config.json"
GENERATION = "generation_config.json"
POOLING = "pooling_config.json"
PROCESSOR = "preprocessor_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"


def to_sections(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {ASSETS + name: data for name, data in files.items()}


class Assets:
    def __init__(self, sections: Mapping[str, bytes]) -> None:
        self.files = assets_of(sections)

    def settings(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if the artifact has no such file."""
        try:
            settings = json.loads(self.files.get(name, b"{}"))
        except ValueError:
            settings = None
        if not isinstance(settings, dict):
            raise Error(f"the artifact's {name} is not a JSON object")
        return settings

    @contextlib.contextmanager
    def extracted(self) -> Iterator[Path]:
        """A temporary folder of the files, for the libraries that read only folders."""
        with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
            for name, data in self.files.items():
                Path(folder, checked_file_name(name)).write_bytes(data)
            yield Path(folder)
