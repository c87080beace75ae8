"""What all GPU-like targets share: kernels in the gpu dialect, and a C-family printer."""
