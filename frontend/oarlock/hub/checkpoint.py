"""Finds and checks a model's files, without importing torch."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.files.assets import CONFIG, GENERATION, PROCESSOR, TOKENIZER, TOKENIZER_CONFIG
from oarlock.hub import fp8_layout
from oarlock.hub.download import download
from oarlock.importing.request import ALLOW_PICKLE, WITHOUT_WEIGHTS, Trust
from oarlock_dialects.decoding import decode_text
from oarlock_dialects.errors import CompileError

VOCABULARIES = (TOKENIZER, "vocab*.json", "vocab.txt", "*.model", "*.spm")
COMBINED_PROCESSOR = "processor_config.json"
POOLING_SETTINGS = "1_Pooling/config.json"
SENTENCE_MODULES = "modules.json"

_SETTINGS = (
    CONFIG,
    GENERATION,
    PROCESSOR,
    COMBINED_PROCESSOR,
    POOLING_SETTINGS,
    SENTENCE_MODULES,
    TOKENIZER_CONFIG,
    "added_tokens.json",
    "special_tokens_map.json",
)
_TOKENIZER_DATA = (*VOCABULARIES, "merges.txt", "normalizer.json", "chat_template.jinja")
_TEXT_SUFFIXES = (".json", ".txt", ".jinja")
# One file, or else an index and its shards.
_SAFETENSORS = (("model.safetensors",), ("model.safetensors.index.json", "*.safetensors"))
_PICKLES = (("pytorch_model.bin",), ("pytorch_model.bin.index.json", "pytorch_model*.bin"))
# These may name a kernel repository, whose code transformers would fetch and run.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")
_BUILT_IN_CHOICES = [("attn_implementation", "eager"), ("attn_implementation", "sdpa")]


@dataclass(frozen=True)
class Checkpoint:
    # The Hub id, or the user's folder.
    name: str
    # Holds only the files that may be read, so transformers cannot come upon any other.
    folder: Path
    trust: Trust
    has_weights: bool

    def settings(self, file: str) -> Any:
        """The content of a JSON file, or an empty dict if the model has no such file."""
        path = self.folder / file
        return json.loads(path.read_bytes()) if path.exists() else {}

    @property
    def quantization(self) -> Any:
        """The settings of a checkpoint in blockwise FP8, or else None."""
        return self.settings(CONFIG).get(fp8_layout.SETTINGS) or None

    def has(self, *patterns: str) -> bool:
        return bool(_matching(os.listdir(self.folder), patterns))

    def in_users_terms(self, message: str) -> str:
        return message.replace(str(self.folder), self.name)


@contextlib.contextmanager
def open_checkpoint(name: str, trust: Trust, with_weights: bool) -> Iterator[Checkpoint]:
    """`name` is an absolute folder or a Hub id."""
    if os.path.isabs(name):
        source = Path(name)
    else:
        source = download(name, lambda files: _choose_files(name, files, trust, with_weights))
    with tempfile.TemporaryDirectory(prefix="oarlock-") as temporary:
        # transformers names the module of a model's own code after its folder.
        folder = Path(temporary, Path(name).name or "model")
        try:
            for file in _choose_files(name, _list_files(source), trust, with_weights):
                _stage(source / file, folder / file, is_settings=file in _SETTINGS)
        except OSError as error:
            raise CompileError(f"cannot read {error.filename}: {error.strerror}") from None
        checkpoint = Checkpoint(name, folder, trust, with_weights)
        _check_shards(checkpoint)
        if checkpoint.quantization:
            fp8_layout.check_settings(name, checkpoint.quantization)
        try:
            yield checkpoint
        except CompileError as error:
            raise CompileError(checkpoint.in_users_terms(str(error))) from error.__cause__


def _list_files(folder: Path) -> list[str]:
    return [name for name in (*os.listdir(folder), POOLING_SETTINGS) if (folder / name).is_file()]


def _choose_files(name: str, files: Collection[str], trust: Trust, with_weights: bool) -> list[str]:
    if CONFIG not in files:
        raise CompileError(
            f"{name} has no {CONFIG}, so it is not a transformers model.\n"
            "For any other PyTorch model, call oarlock.compile(module, example_inputs)."
        )
    code = ("*.py",) if trust.remote_code else ()
    weights = _weight_patterns(name, files, trust) if with_weights else ()
    patterns = (*_SETTINGS, *_TOKENIZER_DATA, *weights, *code)
    return _matching([file for file in files if "/" not in file or file in _SETTINGS], patterns)


def _weight_patterns(name: str, files: Collection[str], trust: Trust) -> tuple[str, ...]:
    for patterns in (*_SAFETENSORS, *_PICKLES):
        if patterns[0] not in files:
            continue
        if patterns in _PICKLES and not trust.pickles:
            raise CompileError(
                f"{name} has only pickled weights ({patterns[0]}) and no safetensors, "
                f"and reading a pickle can run code.\n{ALLOW_PICKLE}"
            )
        return patterns
    raise CompileError(
        f"{name} has no weights: neither {_SAFETENSORS[0][0]} nor {_SAFETENSORS[1][0]} is there.\n"
        + WITHOUT_WEIGHTS
    )


def _matching(files: Collection[str], patterns: Collection[str]) -> list[str]:
    return [file for file in files if any(fnmatch.fnmatchcase(file, p) for p in patterns)]


def _stage(source: Path, destination: Path, is_settings: bool) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if is_settings or source.name.endswith(".index.json"):
        destination.write_text(json.dumps(_read_settings(source)))
    elif source.suffix in _TEXT_SUFFIXES:
        # A byte order mark or a carriage return would become part of a token.
        destination.write_bytes(decode_text(source.read_bytes(), source).encode())
    else:
        destination.symlink_to(source)


def _read_settings(path: Path) -> Any:
    def without_kernels(entries: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in entries.items()
            if (key, value) in _BUILT_IN_CHOICES or not any(k in key for k in _KERNEL_KEYS)
        }

    try:
        settings = json.loads(decode_text(path.read_bytes(), path), object_hook=without_kernels)
    except (RecursionError, ValueError) as error:
        raise CompileError(f"{path} is not valid JSON: {error}") from None
    expected, kind = (list, "array") if path.name == SENTENCE_MODULES else (dict, "object")
    if not isinstance(settings, expected):
        raise CompileError(f"{path} must hold a JSON {kind}")
    return settings


def _check_shards(checkpoint: Checkpoint) -> None:
    """transformers follows an index to any path, and unpickles what is not safetensors."""
    present = os.listdir(checkpoint.folder)
    for index, shard_pattern in (_SAFETENSORS[1], _PICKLES[1]):
        if index not in present:
            continue
        shards = checkpoint.settings(index).get("weight_map")
        if not isinstance(shards, dict):
            raise CompileError(f"{checkpoint.name}: {index} has no weight_map")
        available = _matching(present, [shard_pattern])
        for shard in shards.values():
            if shard not in available:
                raise CompileError(
                    f"{checkpoint.name}: {index} names {shard!r}, "
                    f"which is not among the model's {shard_pattern} files"
                )
