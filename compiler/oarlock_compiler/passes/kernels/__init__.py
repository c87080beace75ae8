"""Passes that turn the graph into launches of linalg kernels."""
