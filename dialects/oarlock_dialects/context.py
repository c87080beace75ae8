"""The one MLIR context. Sharing it lets types be compared and cached across programs."""

from mlir import ir
from mlir.dialects._ods_common import _cext

from oarlock_dialects import _native

CONTEXT = ir.Context()
# Passes hold the GIL, so threads of MLIR's own would only add cost.
CONTEXT.enable_multithreading(False)
_native.load_dialect(CONTEXT)
# So that the bindings find oar.py, which says why they must.
_cext.globals.append_dialect_search_prefix(__package__)
