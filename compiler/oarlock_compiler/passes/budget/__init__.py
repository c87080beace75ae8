"""Fits a training step into a memory limit, by recomputing and by offloading to the host."""
