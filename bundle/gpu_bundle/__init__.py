"""Checks and times Oarlock's GPU code on a machine that has no MLIR. See docs/gpu-bundle.md."""
