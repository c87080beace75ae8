"""The `oar` dialect: its types, op builders and per-op rules."""

# MLIR's bindings load the libraries that the native module links against.
import mlir.ir  # noqa: F401
