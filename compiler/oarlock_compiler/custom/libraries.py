"""Finds the shared library of a custom kernel on this machine."""

from __future__ import annotations

import ctypes
import ctypes.util
import os

from oarlock_dialects.errors import CompileError


def library_name(library: str | os.PathLike[str]) -> str:
    """What `dlopen` is to be given: a whole path, or a file's name such as `libopenblas.so.0`."""
    name = os.fsdecode(library)
    if os.sep in name or not isinstance(library, str):
        return os.path.abspath(name)
    return name if ".so" in name else ctypes.util.find_library(name) or f"lib{name}.so"


def require_function(library: str, function: str) -> None:
    try:
        loaded = ctypes.CDLL(library)
    except OSError as error:
        raise CompileError(
            f"the custom kernel {function} needs the library {library}, which cannot be loaded: "
            f"{error}. Install it, or give its path."
        ) from None
    try:
        loaded[function]
    except AttributeError:
        raise CompileError(f"the library {library} lacks the custom kernel {function}") from None
