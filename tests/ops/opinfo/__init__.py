"""Runs PyTorch's OpInfo samples through `oarlock.compile`. docs/ops.md says what is counted."""
