"""Compiles and loads programs for this process alone."""
