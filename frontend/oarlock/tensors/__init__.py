"""The `Tensor` class, and its two modes: computing at once, and recording into a trace."""
