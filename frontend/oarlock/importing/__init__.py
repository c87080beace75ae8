"""Turns what `compile` is given into a program. PyTorch's part is in `torch_import` and `hub`."""
