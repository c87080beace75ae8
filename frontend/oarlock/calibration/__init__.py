"""Measures what a precision costs a model in accuracy, and which layers had better stay wide."""
