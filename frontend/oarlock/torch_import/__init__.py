"""Imports PyTorch modules and exported programs. docs/ops.md describes what is supported."""

from oarlock.torch_import.exporting import import_module
from oarlock.torch_import.importing import import_exported

__all__ = ["import_exported", "import_module"]
