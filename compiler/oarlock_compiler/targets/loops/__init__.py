"""Builds loops over scalars and vectors from linalg kernels, for any target."""
