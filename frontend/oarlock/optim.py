"""The optimizers of `oarlock.compile(..., optimizer=...)`."""

from oarlock_compiler.features.optimizers import SGD, AdamW

__all__ = ["SGD", "AdamW"]
