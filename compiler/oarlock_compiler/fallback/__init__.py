"""Runs on the CPU, in the same artifact, what a backend does not take."""
