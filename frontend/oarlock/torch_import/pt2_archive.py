"""Loads a `.pt2` archive. PyTorch's loader unpickles whatever it finds, so this looks first."""

from __future__ import annotations

import io
import json
import pickle
import warnings
from pathlib import Path

import torch
from torch.export.pt2_archive import PT2ArchiveReader, constants
from torch.export.pt2_archive._package import load_pt2

from oarlock.importing.request import ALLOW_PICKLE, Trust
from oarlock.refusals.causes import first_line
from oarlock.torch_import import torch_ops  # noqa: F401  An archive may name them.
from oarlock_dialects.errors import CompileError

_RAW_PAYLOADS = (constants.WEIGHT_FILENAME_PREFIX, constants.TENSOR_CONSTANT_FILENAME_PREFIX)


def load_exported(path: Path, trust: Trust) -> torch.export.ExportedProgram:
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_contents(path, trust)
            programs = load_pt2(str(path)).exported_programs
    except CompileError:
        raise
    except Exception as error:  # PyTorch reports a damaged archive with errors of every class.
        raise CompileError(
            f"{path} is not an archive that torch.export.save of PyTorch {torch.__version__} "
            f"could have written: {first_line(error)}"
        ) from error
    if len(programs) != 1:
        raise CompileError(f"{path} holds {len(programs)} exported programs, not one")
    return next(iter(programs.values()))


def _check_contents(path: Path, trust: Trust) -> None:
    with PT2ArchiveReader(str(path)) as archive:
        for name in archive.get_file_names():
            if name.startswith(constants.AOTINDUCTOR_DIR):
                raise CompileError(
                    f"{path} holds AOTInductor's machine code; "
                    "save the exported program with torch.export.save"
                )
            if not trust.pickles and _needs_unpickling(archive, name):
                raise CompileError(
                    f"{path} holds pickled objects ({name}), and reading them can run code.\n"
                    + ALLOW_PICKLE
                )


def _needs_unpickling(archive: PT2ArchiveReader, name: str) -> bool:
    if name.startswith(constants.SAMPLE_INPUTS_DIR):
        return not _holds_only_tensors(archive.read_bytes(name))
    if not name.startswith((constants.WEIGHTS_DIR, constants.CONSTANTS_DIR)):
        return False
    if name.endswith(".pt"):
        return not _holds_only_tensors(archive.read_bytes(name))
    if not name.endswith("_config.json"):
        return False
    payloads = json.loads(archive.read_bytes(name))["config"].values()
    return any(
        payload["use_pickle"] or not payload["path_name"].startswith(_RAW_PAYLOADS)
        for payload in payloads
    )


def _holds_only_tensors(data: bytes) -> bool:
    """PyTorch tries this restricted loader first, and the unrestricted one only if it fails."""
    try:
        if data:
            torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
