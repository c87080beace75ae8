"""Arrays by name in `.npz` files. The format has no narrow floats, so they are raw bytes there."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.refusals.causes import first_line
from oarlock_compiler.artifact.atomic_file import replace_atomically
from oarlock_runtime import Error

Arrays = dict[str, NDArray[Any]]


def read_npz(path: Path, dtypes: Mapping[str, str]) -> Arrays:
    """`dtypes` says what each name should hold, which is how raw bytes are read."""
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {
                member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
                for member in archive.namelist()
            }
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(
            f"{path} is not a .npz file of plain arrays: {first_line(error)}\n"
            "Write it with numpy.savez(path, name=array, ...)."
        ) from None
    for name, array in arrays.items():
        if array.dtype.kind != "V":
            continue
        # It is slow to import, and every rank of a job would pay.
        import ml_dtypes

        narrow = getattr(ml_dtypes, dtypes.get(name, ""), None)
        if narrow and array.dtype == _raw(np.dtype(narrow)):
            arrays[name] = array.view(narrow)
    return arrays


def write_npz(path: Path, arrays: Arrays) -> None:
    try:
        with replace_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                is_narrow = array.dtype.type.__module__ == "ml_dtypes"
                stored = array.view(_raw(array.dtype)) if is_narrow else array
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, stored)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _raw(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"V{dtype.itemsize}")
