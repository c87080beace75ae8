"""A simulated accelerator. This file imports nothing, so that running a model needs no MLIR."""
