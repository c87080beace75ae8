"""Reads a compiled program into the contents of an artifact."""
