"""The one MLIR context. Sharing it lets types be compared and cached across programs."""

from mlir import ir

from oarlock_dialects import _native

CONTEXT = ir.Context()
# Passes hold the GIL, so threads of MLIR's own would only add cost.
CONTEXT.enable_multithreading(False)
_native.load_dialect(CONTEXT)
