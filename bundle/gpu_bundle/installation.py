"""A bundle's files, and the runtime that has been built from them."""

from __future__ import annotations

import importlib
import importlib.machinery
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_MANIFEST_FILE, _MANIFEST_VERSION = "manifest.json", 1
_RUNTIME = "oarlock_runtime"


class Failure(Exception):
    """A check's verdict, which needs no traceback."""

    def __init__(self, message: str, figures: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        # Those that were measured all the same.
        self.figures = figures or {}


@dataclass(frozen=True)
class Manifest:
    # "cuda" or "simt".
    device: str
    is_small: bool
    commit: str
    # The kernels that each case launches. A case that is not here was left out.
    kernels: dict[str, list[str]]
    # For each check of a primitive, its artifact, and its place among that one's launches.
    primitives: dict[str, tuple[str, int]]

    def write(self, bundle: Path) -> None:
        text = json.dumps({"version": _MANIFEST_VERSION, **asdict(self)}, indent=1)
        (bundle / _MANIFEST_FILE).write_text(text + "\n")

    @staticmethod
    def read(bundle: Path) -> Manifest:
        try:
            fields = json.loads((bundle / _MANIFEST_FILE).read_text())
            if fields.pop("version") == _MANIFEST_VERSION:
                return Manifest(**fields)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            pass
        raise Failure(f"{bundle} is no bundle; `make gpu-bundle` writes one")


@dataclass(frozen=True)
class Installation:
    bundle: Path
    manifest: Manifest
    # CMake's build folder.
    build: Path
    # Where PyTorch keeps the tensors that a GPU's user would keep there.
    torch_device: str

    def artifact(self, name: str) -> Path:
        return self.bundle / "artifacts" / f"{name}.oar"

    def executable(self, name: str) -> Path:
        return self.build / "bin" / name

    def runtime(self) -> Any:
        """The package as built here, even if the machine has another installed."""
        if _RUNTIME not in sys.modules:
            sys.meta_path.insert(0, _RuntimeFinder(self.build / "python"))
        return importlib.import_module(_RUNTIME)


@dataclass(frozen=True)
class _RuntimeFinder:
    folder: Path

    def find_spec(
        self, name: str, path: Any, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != _RUNTIME:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path or [str(self.folder)])
        if spec is None:
            raise Failure(f"{name} was not built")
        return spec
