"""CUDA: its spellings, its tensor-core kernels, and its builds for a GPU and for the host."""
