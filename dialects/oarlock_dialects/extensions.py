"""Loads a vendor's C++ dialects and passes beside `oar`, into the one context."""

from __future__ import annotations

import ctypes
import functools
import importlib
from pathlib import Path

from oarlock_dialects.context import CONTEXT
from oarlock_dialects.errors import CompileError


@functools.cache
def load_extension(package: str, target: str) -> None:
    """Loads what `oarlock_add_extension(target ...)` has built, from a package's folder."""
    name = f"lib{target}.so"
    # An editable install has two folders.
    paths = (Path(folder, name) for folder in importlib.import_module(package).__path__)
    if (path := next((path for path in paths if path.is_file()), None)) is None:
        raise CompileError(f"the package {package} holds no {name}; build it with pip install")
    try:
        extend = ctypes.PyDLL(str(path)).oar_extend
    except OSError as error:
        raise CompileError(
            f"cannot load {name} of {package}: {error}; build it again, against this Oarlock"
        ) from None
    except AttributeError:
        raise CompileError(f"no source of {name} says OAR_EXTENSION(...)") from None
    extend.argtypes, extend.restype = [ctypes.c_void_p], ctypes.c_char_p
    if conflict := extend(_context_address()):
        raise CompileError(
            f"{name} of {package} cannot add {conflict.decode()}: each needs a name of its own"
        )


def _context_address() -> int:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    unwrap = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return int(unwrap(CONTEXT._CAPIPtr, b"mlir.ir.Context._CAPIPtr"))
